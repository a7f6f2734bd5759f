//! One shard's sites, and the carrying out of what the policy decides for them.
//!
//! A change has two halves. [`decide`](SiteCache::decide) asks the policy, and changes nothing. The
//! caller then does what the decision asks of the hashed tables, which are under another lock.
//! [`commit`](SiteCache::commit) then moves the site to its next case set.

mod relocation;
mod search;

use std::num::NonZeroU64;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::case_set::{CaseSet, SetKind};
use super::case_sets::CaseSets;
use super::counters::{CallCounts, Counters, Sample};
use super::draft::Draft;
use super::policy;
use super::policy::{Decision, FamilyRules, Input, NextReview, SiteInPolicy, SiteRules};
use super::profile::{self, Hottest, differ_only_in_trial, state_of};
use super::site_cell::{SiteCell, SiteCells};
use super::site_record::{SiteRecord, SiteSpec};
use crate::id::{CaseSetId, MissSite, ShardId, SiteIndex, SiteRef};
use crate::observe::{Event, Profile, Reason, STATES, SiteState};
use crate::os::{Host, Os};
use crate::stubs::action::Action;
use crate::stubs::key::Keys;
use crate::sync::{Agenda, Garbage, Retired, Round, Tick};
use crate::table::Refusals;
use crate::util::shrink::shrink_map;
use crate::util::slab::Slab;
use crate::words::YoungWords;

/// Sites that are made together are usually run together, by one thread. So a shard takes this many
/// new sites before the next has its turn, and two threads seldom want the same lock or cache
/// lines.
const SITES_PER_TURN: usize = if Host::IS_MODEL { 1 } else { 256 };
/// The most of a shard's sites that one epoch reviews. Each takes about a microsecond, for which
/// the shard is locked.
const REVIEWS_PER_EPOCH: usize = 256;

/// What a site knows about a key that has just missed.
pub enum SiteKnows {
    /// The site has the answer. Its patch point was behind its cases or has become hot, another
    /// thread has just cached the answer, or the site made the call miss only to learn of the
    /// receiver, as it does on trial and when counting.
    Answer(Action),
    /// The site is megamorphic, so the selector's hashed table may have the answer.
    TableMay,
    Nothing,
}

/// What has brought about a change of a site.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChangedBy {
    /// A call in machine code, which has missed.
    Call,
    /// A lookup, or an operation of the VM's.
    Other,
}

/// A site has moved to another case set, and must be relinked.
#[derive(Clone, Copy)]
pub struct Change {
    pub reason: Reason,
    /// What the VM's hook is told. `None` if the site has changed only in its trial.
    pub event: Option<Event>,
}

/// The records, cells, case sets and counters of one shard's sites.
pub struct SiteCache {
    sites: Slab<SiteIndex, SiteRecord>,
    cells: SiteCells,
    sets: CaseSets,
    /// The counters of the sites that count, or once did.
    counters: FxHashMap<SiteIndex, Counters>,
    /// The counters of freed sites, which a stub may still be adding to.
    dropped_counters: Retired<Counters>,
    /// When each site is next to be reviewed, if it is to be.
    reviews: Agenda<SiteIndex>,
    young: YoungWords<SiteIndex>,
    /// The next cases of the site that is being changed.
    draft: Draft,
    /// The number of sites in each [`SiteState`].
    by_state: [u64; STATES],
    /// The number of times that a site went megamorphic at its relink limit.
    storms: u64,
    /// The number of trials that have begun.
    trials: u64,
    shard: ShardId,
    family: FamilyRules,
    garbage: Arc<Garbage>,
}

/// Making and freeing sites.
impl SiteCache {
    pub fn new(shard: ShardId, family: FamilyRules, garbage: Arc<Garbage>) -> SiteCache {
        SiteCache {
            sites: Slab::default(),
            cells: SiteCells::default(),
            sets: CaseSets::new(family.second_word),
            counters: FxHashMap::default(),
            dropped_counters: Retired::default(),
            reviews: Agenda::default(),
            young: YoungWords::default(),
            draft: Draft::default(),
            by_state: [0; STATES],
            storms: 0,
            trials: 0,
            shard,
            family,
            garbage,
        }
    }

    /// Makes an unlinked site. `serial` is the engine's count of sites.
    pub fn create(&mut self, spec: &SiteSpec, serial: u64) -> &SiteCell {
        let site = self.sites.insert(SiteRecord::new(spec));
        self.by_state[SiteState::Unlinked as usize] += 1;
        let words = self.words_of(site);
        self.young.add(site, || words);
        let cell = self.cells.get_or_make(site, self.sets.get(None));
        cell.occupy(serial, self.shard.number);
        cell
    }

    /// Whether the family's next site should go to another shard.
    pub fn has_had_its_turn(&self) -> bool {
        self.sites.has_no_gaps() && self.sites.len().is_multiple_of(SITES_PER_TURN)
    }

    /// Whether the VM still has its `Site`.
    pub fn has_handle(&self, site: SiteIndex) -> bool {
        self.sites[site].has_handle
    }

    pub fn drop_handle(&mut self, site: SiteIndex) {
        self.sites[site].has_handle = false;
    }

    /// Frees a site that has no handle and no machine code. Its record and cell need no grace
    /// period: a lookup needs a handle, machine code reads neither, and a miss finds its site again
    /// by id.
    pub fn free(&mut self, site: SiteIndex) {
        self.by_state[self.state(site) as usize] -= 1;
        self.cells.get(site).publish(self.sets.get(None));
        self.move_site(site, None, false);
        if let Some(counters) = self.counters.remove(&site)
            && counters.is_shared()
        {
            let bytes = counters.heap_bytes();
            self.dropped_counters.push(counters, bytes, &self.garbage);
        }
        self.reviews.cancel(site);
        self.young.remove(site);
        self.cells.get(site).vacate();
        self.sites.remove(site);
    }

    /// Frees the case sets and counters that were dropped before `epoch` was taken. Returns whether
    /// the records of sites have shrunk, which is when other lists by site are worth shrinking too.
    pub fn reclaim(&mut self, epoch: Tick) -> bool {
        self.sets.reclaim(epoch, &self.garbage);
        self.dropped_counters.reclaim(epoch, &self.garbage);
        shrink_map(&mut self.counters);
        let has_shrunk = self.sites.shrink();
        if has_shrunk {
            self.cells.shrink();
        }
        has_shrunk
    }

    /// Whether anything waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        self.sets.has_garbage() || !self.dropped_counters.is_empty()
    }
}

/// Changing a site.
impl SiteCache {
    /// Asks the policy what `input` does to the site. The next change in this shard must be the
    /// [`commit`](Self::commit) of the result, since the two share the draft.
    #[inline]
    pub fn decide(&mut self, site: SiteIndex, input: Input<'_>) -> Decision {
        let site = in_policy(&self.sites[site], &self.sets, self.family, self.garbage.round());
        policy::decide(site, input, &mut self.draft)
    }

    /// Moves the site to the cases that were decided on, and shows them to lookups. `new_table` is
    /// its selector's table, if it starts to probe that. Returns `None` if the site has not changed.
    pub fn commit(
        &mut self,
        site: SiteIndex,
        decision: Decision,
        new_table: Option<NonZeroU64>,
        changed_by: ChangedBy,
    ) -> Option<Change> {
        match decision.next_review {
            NextReview::Unchanged => {}
            NextReview::Never => _ = self.reviews.cancel(site),
            NextReview::After(rounds) => {
                self.reviews.set(site, self.garbage.round().plus(rounds), ());
            }
        }
        let record = &mut self.sites[site];
        record.policy_state = decision.state;
        let reason = decision.reason?;

        let draft = &mut self.draft;
        if new_table.is_some() {
            draft.extras.table = new_table;
        }
        if decision.state.counting {
            self.counters.entry(site).or_default().put_in(draft);
        } else if let Some(paused) = self.counters.get_mut(&site) {
            paused.follow(draft.cases());
        }

        let old = self.sets.get(record.set).cases();
        let new = draft.cases();
        // Two unlinked sets do not compare equal, since a draft has a selector and the shared set
        // has none.
        if old == new || (old.is_unlinked() && new.is_unlinked()) {
            return None;
        }
        if old.plan() != new.plan() {
            record.patches = record.patches.saturating_add(1);
        }
        let event = Event {
            site: self.cells.get(site).id(),
            user_word: record.user_word,
            selector: record.rules.selector,
            from: state_of(old, record.rules.route),
            to: state_of(new, record.rules.route),
            reason,
        };
        self.by_state[event.from as usize] -= 1;
        self.by_state[event.to as usize] += 1;
        if reason == Reason::Storm {
            self.storms += 1;
        }
        if new.is_on_trial() && !old.is_on_trial() {
            self.trials += 1;
        }
        let event = if differ_only_in_trial(old, new) { None } else { Some(event) };

        // A set that lookups have seen becomes garbage. So while calls are making a site grow, its
        // cell shows no cases, until a lookup wants them or the site is hot.
        let is_withheld = changed_by == ChangedBy::Call && new.are_growing();
        let set = if new.is_unlinked() { None } else { Some(self.sets.intern(new, &self.garbage)) };
        // The cell comes first, since the old set's grace period starts when its last site leaves
        // it.
        self.cells.get(site).publish(self.sets.get_to_publish(set.filter(|_| !is_withheld)));
        let words_before = self.words_of(site);
        self.move_site(site, set, reason == Reason::Miss);
        if self.young.is_started() {
            let words = self.words_of(site);
            safeguard!("young-case-not-noted", self.young.update(site, &words_before, &words));
        }
        Some(Change { reason, event })
    }

    /// Shows the site's cases to lookups, in case they have been withheld.
    #[inline]
    pub fn publish(&mut self, site: SiteIndex) {
        let set = self.sets.get_to_publish(self.sites[site].set);
        let cell = self.cells.get(site);
        // A store would take the cell's cache line from the threads that are peeking.
        if !cell.shows(set) {
            cell.publish(set);
        }
    }

    /// Gives the site another case set, once its cell no longer points to the old one. `may_return`
    /// is as for [`CaseSets::leave`].
    fn move_site(&mut self, site: SiteIndex, new: Option<CaseSetId>, may_return: bool) {
        let old = std::mem::replace(&mut self.sites[site].set, new);
        if let Some(old) = old {
            self.sets.leave(old, &mut self.sites, site, may_return, &self.garbage);
        }
        if let Some(new) = new {
            self.sets.join(new, &mut self.sites, site);
        }
    }

    /// Counts, for the site's profile, a miss that is about to ask the resolver.
    #[inline]
    pub fn count_miss(&self, site: SiteIndex) {
        self.cells.get(site).count_miss();
    }

    /// How often the hashed tables have just turned the site away.
    #[inline]
    pub fn refusals(&mut self, site: SiteIndex) -> &mut Refusals {
        &mut self.sites[site].refusals
    }

    /// Counts a call that missed, if the site is counting. Its stub counts only the hits.
    #[inline]
    pub fn count_call(&mut self, site: SiteIndex, key: Keys) {
        if self.sites[site].policy_state.counting {
            self.counters.entry(site).or_default().count(key);
        }
    }

    pub fn clear_counts(&mut self, site: SiteIndex) {
        if let Some(counters) = self.counters.get_mut(&site) {
            counters.clear();
        }
    }

    /// Adds a call that missed to the site's sample, if it is counting: see `counters.rs`.
    #[inline]
    pub fn sample_call(&mut self, site: SiteIndex, key: Keys) -> Option<Sample> {
        let record = &self.sites[site];
        if !record.policy_state.counting {
            return None;
        }
        self.counters.get_mut(&site)?.sample(key, self.sets.get(record.set).cases())
    }

    /// The sites whose review is due, up to as many as one epoch takes on.
    pub fn due_for_review(&self) -> Vec<SiteIndex> {
        self.reviews.due_by(self.garbage.round()).take(REVIEWS_PER_EPOCH).collect()
    }

    /// The round in which a site is next due for review.
    pub fn next_review(&self) -> Option<Round> {
        self.reviews.next_round()
    }
}

/// Reading one site.
impl SiteCache {
    /// Whether some site has this index now. It may be a later one than the caller knew.
    pub fn is_live(&self, site: SiteIndex) -> bool {
        self.sites.get(site).is_some()
    }

    /// The index of this very site, unless it has been freed.
    #[inline]
    pub fn find(&self, site: SiteRef) -> Option<SiteIndex> {
        (self.cells.find(site.index)?.id() == site.id).then_some(site.index)
    }

    #[inline]
    pub fn rules(&self, site: SiteIndex) -> &SiteRules {
        &self.sites[site].rules
    }

    #[inline]
    pub fn case_set(&self, site: SiteIndex) -> &CaseSet {
        self.sets.get(self.sites[site].set)
    }

    pub fn has_been_bound(&self, site: SiteIndex) -> bool {
        self.sites[site].policy_state.has_been_bound
    }

    /// What finds the site again, once the shard has been let go.
    #[inline]
    pub fn reference(&self, site: SiteIndex) -> SiteRef {
        SiteRef { shard: self.shard.number, index: site, id: self.cells.get(site).id() }
    }

    /// What the resolver is told of the site.
    #[inline]
    pub fn miss_site(&self, site: SiteIndex) -> MissSite {
        let record = &self.sites[site];
        MissSite {
            reference: Some(self.reference(site)),
            selector: record.rules.selector,
            user_word: record.user_word,
            fixed_key: record.rules.fixed_key(),
        }
    }

    /// What the site knows about `key`, for step 3 of a miss.
    #[inline]
    pub fn knows(&self, site: SiteIndex, key: Keys) -> SiteKnows {
        let cases = self.case_set(site).cases();
        match cases.kind() {
            SetKind::Bound { action, .. } => SiteKnows::Answer(action),
            SetKind::Chain => cases.action_for(key).map_or(SiteKnows::Nothing, SiteKnows::Answer),
            // A megamorphic site also keeps the cases that it had before, but only for its profile:
            // calls find those answers in the table. Invalidating one site (`Scope::site`) empties
            // its selector's table, and leaves other sites alone. A profile-only case may therefore
            // be an answer that has been removed, and must not be used.
            SetKind::Megamorphic => {
                cases.guarded_action(key).map_or(SiteKnows::TableMay, SiteKnows::Answer)
            }
        }
    }

    /// Whether the site is megamorphic and does not count, so that no answer would change it.
    #[inline]
    pub fn only_probes_table(&self, site: SiteIndex) -> bool {
        self.case_set(site).cases().table().is_some() && !self.sites[site].policy_state.counting
    }

    /// The site's counts, if it has ever counted.
    pub fn call_counts(&self, site: SiteIndex) -> Option<CallCounts> {
        Some(self.counters.get(&site)?.counts(self.case_set(site).cases()))
    }

    /// The case that has had the most calls, if the site has counted any.
    pub fn hottest(&self, site: SiteIndex) -> Option<Hottest> {
        profile::hottest(self.case_set(site).cases(), &self.call_counts(site)?)
    }

    /// The set that the site would have if it were not on trial, but for the address of its table.
    pub fn case_set_without_trial(&self, site: SiteIndex) -> CaseSet {
        let set = self.case_set(site);
        if !set.cases().is_on_trial() {
            return set.clone();
        }
        let mut draft = Draft::default();
        let site = in_policy(&self.sites[site], &self.sets, self.family, self.garbage.round());
        policy::without_trial(site, &mut draft);
        CaseSet::new(draft.cases(), draft.cases().digests())
    }

    fn state(&self, site: SiteIndex) -> SiteState {
        state_of(self.case_set(site).cases(), self.rules(site).route)
    }

    /// The site's profile. `stamp` is the family's count of invalidations, by which a watch can
    /// tell whether one of these cases has gone stale.
    pub fn profile(&self, site: SiteIndex, stamp: u64) -> Profile {
        let record = &self.sites[site];
        let cases = self.case_set(site).cases();
        // A site that was made counting has no counters until its first call.
        let no_calls_yet = || CallCounts { by_case: vec![0; cases.list.len()], others: 0 };
        let counts =
            self.call_counts(site).or_else(|| record.policy_state.counting.then(no_calls_yet));
        Profile {
            state: self.state(site),
            cases: profile::shown_cases(cases, counts.as_ref(), stamp),
            other_calls: counts.map(|counts| counts.others),
            misses: self.cells.get(site).misses().into(),
            patches: record.patches.into(),
        }
    }

    /// Whether the VM has ever read the site's profile.
    pub fn has_shown_profile(&self, site: SiteIndex) -> bool {
        self.sites[site].has_shown_profile
    }

    pub fn note_shown_profile(&mut self, site: SiteIndex) {
        self.sites[site].has_shown_profile = true;
    }
}

/// A site, as the policy sees it. It borrows only these fields, and not the shard's draft.
#[inline]
fn in_policy<'a>(
    record: &'a SiteRecord,
    sets: &'a CaseSets,
    family: FamilyRules,
    now: Round,
) -> SiteInPolicy<'a> {
    let cases = sets.get(record.set).cases();
    SiteInPolicy { family, rules: &record.rules, state: record.policy_state, cases, now }
}
