//! A *shard*: some of a family's sites, with their machine code, under one lock.
//!
//! A family has several, so that threads which miss at different sites seldom wait for each other.
//! This file joins the two halves of a site: what it knows, in `cache`, and how it is linked, in
//! `link`.

use super::core::FamilyCore;
use crate::cache::{Cases, Change, ChangedBy, Decision, Input, SiteCache, TableUse};
use crate::id::{InlineSlotId, PatchPointId, SiteIndex};
use crate::link::{Relink, ShardCode, SiteToLink};
use crate::observe::{Event, Stats};

/// What a shard's lock guards. Its methods take later locks as they need them, and hold none on
/// return.
pub struct Shard {
    pub cache: SiteCache,
    pub code: ShardCode,
    /// The number of questions that its sites have put to the resolver.
    pub misses: u64,
    /// The number of answers to those that an invalidation overtook.
    pub overtaken: u64,
}

impl Shard {
    pub(super) fn new(cache: SiteCache, code: ShardCode) -> Shard {
        Shard { cache, code, misses: 0, overtaken: 0 }
    }

    /// Changes a site as the policy says, and relinks it. Returns an event if the VM can see the
    /// change, which the caller gives to the hook once it holds no lock. No answer is added to a
    /// hashed table.
    pub fn change(
        &mut self,
        family: &FamilyCore,
        site: SiteIndex,
        input: Input<'_>,
    ) -> Option<Event> {
        let is_bound = |cache: &SiteCache| cache.case_set(site).cases().binding().is_some();
        let has_shown_binding = self.cache.has_shown_profile(site) && is_bound(&self.cache);
        let decision = self.cache.decide(site, input);
        let change = self.commit(family, site, decision, ChangedBy::Other)?;
        // The cases that a bound site has forgotten are copies of its binding, but lack that answer's
        // key and tokens. So they end with it, and this change's report stands for them.
        if has_shown_binding && !is_bound(&self.cache) {
            family.lock().conditions.remove_forgotten(self.cache.reference(site).id);
        }
        self.relink(family, site, Relink::after(change.reason));
        change.event
    }

    /// Gives the site the cases that the policy has decided on, and counts it among the users of
    /// its selector's table for as long as it probes the table. If it changes, the caller must
    /// relink it before it lets go of the shard.
    #[inline]
    pub fn commit(
        &mut self,
        family: &FamilyCore,
        site: SiteIndex,
        decision: Decision,
        changed_by: ChangedBy,
    ) -> Option<Change> {
        let table_use = decision.table_use;
        let mut new_table = None;
        if table_use == TableUse::Starts {
            new_table = Some(family.lock().tables.acquire(self.cache.rules(site).selector));
        }
        let may_forget_shown_case = decision.may_forget() && self.cache.has_shown_profile(site);
        let old_set = may_forget_shown_case.then(|| self.cache.case_set(site).clone());

        let change = self.cache.commit(site, decision, new_table, changed_by);
        if table_use == TableUse::Stops {
            family.lock().tables.release(self.cache.rules(site).selector);
        }
        if let Some(old_set) = old_set {
            safeguard!(
                "forgotten-case-not-reported",
                self.keep_reporting(family, site, old_set.cases())
            );
        }
        change
    }

    /// Has invalidations go on reporting the site for each of its `old` cases that it has just
    /// forgotten, since the VM may have built upon that (rule `trials`).
    fn keep_reporting(&self, family: &FamilyCore, site: SiteIndex, old: Cases<'_>) {
        let kept = self.cache.case_set(site).cases().list;
        let reference = self.cache.reference(site);
        for case in old.list {
            if !kept.iter().any(|own| (own.key, own.action) == (case.key, case.action)) {
                let subject = family.subject(old.selector, case.key);
                let tokens = old.tokens_of(case.key).collect();
                family.lock().conditions.add_forgotten(reference, subject, case.action, tokens);
            }
        }
    }

    /// Reviews the sites whose time has come, and adds to `events`.
    pub fn review(&mut self, family: &FamilyCore, events: &mut Vec<Event>) {
        for site in self.cache.due_for_review() {
            events.extend(self.change(family, site, Input::Review));
        }
    }

    /// Brings the site's machine code, if it has any, into line with its cases.
    pub fn relink(&mut self, family: &FamilyCore, site: SiteIndex, why: Relink) {
        if !self.code.has_any(site) {
            return;
        }
        let cases = self.cache.case_set(site);
        let selector = cases.cases().selector;
        // New code for a megamorphic site probes the newest generation of its selector's table.
        let needs_table = cases.cases().table().is_some() && why != Relink::Shrink;
        let table = if needs_table { family.lock().tables.stub_table(selector) } else { None };
        let hottest = if self.code.slots.has_any(site) { self.cache.hottest(site) } else { None };

        let site = SiteToLink { index: site, cases, table: table.as_ref(), hottest };
        let has_made_stub = family.linker().relink(&mut self.code, site, why);
        if has_made_stub && let Some(table) = &table {
            family.lock().tables.note_stub_for(selector, table);
        }
    }

    /// Writes the best bodies into these vacant inline slots.
    pub fn arm_slots(&mut self, family: &FamilyCore, slots: Vec<InlineSlotId>) {
        for slot in slots {
            self.relink(family, self.code.slots[slot].site, Relink::ArmSlot(slot));
        }
    }

    /// Closes the inline slots for which there is a better body. Reclaiming the epoch that is about
    /// to be taken then writes it.
    pub fn improve_slots(&mut self, family: &FamilyCore) {
        for site in self.code.slots.take_changed() {
            self.relink(family, site, Relink::ImproveSlots);
        }
    }

    /// Detaches a patch point from its site, unless that has been done.
    pub fn detach(&mut self, family: &FamilyCore, point: PatchPointId) {
        if let Some(site) = self.code.patch_points[point].site {
            family.linker().detach(&mut self.code, point, self.cache.miss_site(site));
            self.free_site_if_unused(family, site);
        }
    }

    /// Frees the site if it has no handle, no attachment and no slot.
    pub fn free_site_if_unused(&mut self, family: &FamilyCore, site: SiteIndex) {
        if self.cache.has_handle(site) || self.code.has_any(site) {
            return;
        }
        let selector = self.cache.rules(site).selector;
        let probes_table = self.cache.case_set(site).cases().table().is_some();
        if self.cache.has_shown_profile(site) {
            family.lock().conditions.remove_forgotten(self.cache.reference(site).id);
        }
        self.cache.free(site);
        if probes_table {
            family.lock().tables.release(selector);
        }
    }

    /// Whether anything waits for a later reclaim.
    pub(super) fn has_garbage(&self) -> bool {
        self.cache.has_garbage() || self.code.has_garbage()
    }

    pub(super) fn add_stats(&self, stats: &mut Stats) {
        self.cache.add_stats(stats);
        self.code.add_stats(stats);
        stats.misses += self.misses;
        stats.overtaken += self.overtaken;
    }
}
