//! Steps 6 and 7 of a miss: find or make the stub for a site's cases, and patch the site's calls to
//! go there. Every other change of a site ends here too.
//!
//! The invariant is that a patch point may lead to a stub which *lacks* some of its site's cases,
//! but never to one with a case that the site lacks. So a site that loses a case is at once pointed
//! at its miss entry, which always exists, and gets a new stub only at its next miss. A site that
//! gains a case keeps its old stub if code memory is full.
//!
//! A site's first case gets a stub at once, which is quick to make. After that, a growing site goes
//! to the cold stub, and gets its *best code* only when a miss shows that it is hot:
//!
//! ```text
//! miss entry ──a case──▶ its stub ──another──▶ cold stub ──many calls──▶ its stub
//!                                                  ▲                        │
//!                                                  └────────another─────────┘
//! ```

use std::sync::Arc;

use super::machine_code::MachineCode;
use super::patch_points::{Destination, Target};
use super::shaped_stub::ShapedStub;
use super::shard_code::{ShardCode, generator_of};
use super::slots::{InlineSlots, SiteNews, SlotTools};
use super::stubs::{StubPlace, WantedStub};
use crate::address::ExecAddr;
use crate::cache::{CaseSet, Hottest};
use crate::debug::stub_kind;
use crate::id::{InlineSlotId, PatchPointId, SiteIndex};
use crate::observe::Reason;
use crate::stubs::plan::Plan;
use crate::table::StubTable;

/// A site, as much of it as linking needs.
#[derive(Clone, Copy)]
pub struct SiteToLink<'a> {
    pub index: SiteIndex,
    pub cases: &'a CaseSet,
    /// For a megamorphic site, the newest generation of its selector's table (see `table/mod.rs`),
    /// unless that is empty.
    pub table: Option<&'a Arc<StubTable>>,
    /// Its hottest case, if it has counted its calls and has an inline slot.
    pub hottest: Option<Hottest>,
}

/// Why a site is relinked, which decides what happens to its old stub.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relink {
    /// The site has gained a case. The old stub is still correct, so it stays if memory is full.
    Grow,
    /// The site has lost or changed a case. The old stub must go at once, and no new one is made
    /// until the next call misses. So an invalidation is quick, and needs no code memory.
    Shrink,
    /// The site counts, orders or chooses its cases differently. The old stub must go, even if
    /// memory is full.
    Replace,
    /// This patch point is new, and goes wherever the VM's compiler left it.
    Start(PatchPointId),
    /// A call through this patch point missed, and yet the site did not change. The patch point may
    /// be at its miss entry after a [`Shrink`](Self::Shrink), at a stub for an outgrown table, or
    /// at the cold stub and now hot.
    CatchUp(PatchPointId),
    /// The selector's table has a smaller generation. A patch point that never missed again would
    /// keep the large one allocated for good.
    FollowTable,
    /// This inline slot is vacant: it is new, or a reclaim or a relocation has emptied it.
    ArmSlot(InlineSlotId),
    /// An epoch is about to be taken, so this is the time to close the site's inline slots for
    /// which there is a better body.
    ImproveSlots,
}

impl Relink {
    /// The relinking that a change of a site calls for.
    #[inline]
    pub fn after(reason: Reason) -> Relink {
        match reason {
            Reason::Miss => Relink::Grow,
            Reason::Counting | Reason::Reorder | Reason::Relearn => Relink::Replace,
            Reason::Invalidated(_) | Reason::Storm | Reason::Retarget | Reason::Reset => {
                Relink::Shrink
            }
        }
    }

    #[inline]
    fn is_old_stub_correct(self) -> bool {
        matches!(self, Relink::Grow | Relink::CatchUp(_) | Relink::FollowTable)
    }
}

/// Relinks the site. Returns whether that made a new stub.
#[inline]
pub(super) fn relink_site(
    code: &MachineCode,
    shard: &mut ShardCode,
    site: SiteToLink<'_>,
    why: Relink,
) -> bool {
    let mut relinking =
        Relinking { code, shard, site, why, has_made_stub: false, has_new_best_code: false };
    match why {
        Relink::Start(point) | Relink::CatchUp(point) => {
            relinking.patch_point(point);
            relinking.tell_slots(false);
        }
        Relink::FollowTable => {
            relinking.all_patch_points();
            relinking.tell_slots(false);
        }
        Relink::Grow | Relink::Shrink | Relink::Replace => {
            relinking.all_patch_points();
            relinking.tell_slots(true);
        }
        Relink::ArmSlot(slot) => {
            relinking.with_slots(|slots, tools| slots.improve(tools, slot, site))
        }
        Relink::ImproveSlots => relinking.with_slots(|slots, tools| slots.improve_all(tools, site)),
    }
    relinking.has_made_stub
}

/// The relinking of one site.
struct Relinking<'a> {
    code: &'a MachineCode,
    shard: &'a mut ShardCode,
    site: SiteToLink<'a>,
    why: Relink,
    has_made_stub: bool,
    /// A patch point has just been pointed at the best code for the site.
    has_new_best_code: bool,
}

impl Relinking<'_> {
    fn all_patch_points(&mut self) {
        let mut next = self.shard.patch_points.first_of(self.site.index);
        while let Some(point) = next {
            self.patch_point(point);
            next = self.shard.patch_points.next_after(point);
        }
    }

    fn with_slots(&mut self, update: impl FnOnce(&mut InlineSlots, &mut SlotTools<'_>)) {
        let ShardCode { family, slots, generator, .. } = &mut *self.shard;
        let lowering = &mut generator_of(generator, family).lowering;
        update(slots, &mut SlotTools { code: self.code, family, lowering });
    }

    /// Lets the site's inline slots follow it, now that its patch points have.
    #[inline]
    fn tell_slots(&mut self, has_other_cases: bool) {
        let site = self.site;
        if self.shard.slots.has_any(site.index) {
            let news = SiteNews { has_other_cases, has_new_best_code: self.has_new_best_code };
            self.with_slots(|slots, tools| slots.follow(tools, site, news));
        }
    }

    fn patch_point(&mut self, id: PatchPointId) {
        let Some(target) = self.choose_target(id) else { return };
        let point = &self.shard.patch_points[id];
        let is_best = matches!(target.destination, Destination::Stub(_) | Destination::Callee(_));
        // A new patch point shows nothing of how hot its site is, and must not cost a look at each
        // of the site's slots.
        let is_new = matches!(self.why, Relink::Start(_));
        self.has_new_best_code |= is_best && !is_new && point.destination != target.destination;

        // The statistics tell a patch that only follows a table from one that follows a site.
        let is_site_unchanged = matches!(self.why, Relink::CatchUp(_) | Relink::FollowTable);
        let follows_table = point.stub().is_some()
            && is_site_unchanged
            && self.site.cases.cases().table().is_some();
        patch(self.code, self.shard, id, target, follows_table);
    }

    /// Where the patch point should go. `None` if it is to stay as it is.
    fn choose_target(&mut self, id: PatchPointId) -> Option<Target> {
        let plan = self.site.cases.cases().plan();
        let point = &self.shard.patch_points[id];
        if plan.always_misses() {
            return Some(miss_entry(self.shard, id));
        }
        // A bound site needs no stub, if the branch can reach its callee.
        if let Some(callee) = plan.sole_callee().map(ExecAddr::new)
            && point.reaches(callee)
        {
            return Some(Target { destination: Destination::Callee(callee), address: callee });
        }
        if self.why == Relink::Shrink {
            // The site may have lost only a case that its stub does not compare.
            let is_unaffected = point
                .stub()
                .is_some_and(|stub| self.shard.family.stubs.lock()[stub].plan() == plan);
            return if is_unaffected { None } else { Some(miss_entry(self.shard, id)) };
        }

        let place = point.stub_place();
        let is_growing = self.why == Relink::Grow && self.site.cases.cases().are_growing();
        if is_growing && let Some(cold) = self.use_cold_stub(id, plan) {
            return Some(cold);
        }
        if let Some(stub) = self.find_or_make_stub(place) {
            return Some(stub);
        }
        // Code memory is full. The cold stub needs no more, if it has been made.
        match self.use_cold_stub(id, plan) {
            Some(cold) => Some(cold),
            None if self.why.is_old_stub_correct() => None,
            None => Some(miss_entry(self.shard, id)),
        }
    }

    /// Puts the patch point's cases in a cold table. `None` if the plan does more than compare them,
    /// or if there is no room for a cold stub.
    fn use_cold_stub(&mut self, id: PatchPointId, plan: Plan<'_>) -> Option<Target> {
        if !plan.only_compares() {
            return None;
        }
        let ShardCode { family, patch_points, generator, cold_tables, .. } = &mut *self.shard;
        let point = &patch_points[id];
        let table = point.cold_table().unwrap_or_else(|| cold_tables.next());
        let generator = generator_of(generator, family);
        let probe = cold_tables.probe(table);
        let address = generator.cold_stub(self.code, family, probe, point.stub_place())?;
        cold_tables.serve(table, point.origin, plan.cases, &family.layout.handlers);
        Some(Target { destination: Destination::Cold(table), address })
    }

    /// Step 6. The stub is counted as having one more user. `None` if code memory is full.
    fn find_or_make_stub(&mut self, place: StubPlace) -> Option<Target> {
        let code = self.code;
        let family = &*self.shard.family;
        let wanted = WantedStub::new(self.site.cases, self.site.table, place);
        let mut stubs = family.stubs.lock();
        if let Some(existing) = stubs.share(&wanted, code) {
            return Some(existing);
        }

        // A stub with one guard is quick to make, so the stubs stay locked. Then no two shards make
        // it, and the copy that is kept is the one that got its callee's prefix. Any other stub
        // takes microseconds, which other shards must not wait for.
        let is_quick = wanted.plan.cases.len() <= 1 && self.site.table.is_none();
        let still_locked = if is_quick {
            Some(stubs)
        } else {
            drop(stubs);
            None
        };
        let shaped = ShapedStub::new(&family.layout, wanted.plan, self.site.table);
        let generator = generator_of(&mut self.shard.generator, family);
        let generated = generator.generate(code, family, &shaped, place)?;

        let mut stubs = still_locked.unwrap_or_else(|| family.stubs.lock());
        if !is_quick
            && let Some(made_meanwhile) =
                safeguard!("no-second-look-for-stub", stubs.share(&wanted, code))
        {
            // SAFETY: no patch point has led to our copy, and no other thread knows of it.
            unsafe { generated.free(&mut code.heap.lock().memory) };
            return Some(made_meanwhile);
        }
        if code.is_profiled {
            let selector = self.site.cases.cases().selector;
            let subject = family.lock_names().of_stub(selector, &wanted.plan, family.second_word);
            let name = format!("{}{subject}", stub_kind(&wanted.plan));
            code.heap.lock().memory.name(generated.range(), &name);
        }
        self.has_made_stub = true;
        Some(stubs.insert(self.site.cases.clone(), shaped.into_tables(), place.origin, generated))
    }
}

/// The target for a patch point that is to miss on every call.
pub(super) fn miss_entry(shard: &ShardCode, id: PatchPointId) -> Target {
    let place = shard.patch_points[id].stub_place();
    let generator = shard.generator.as_ref().expect("made with the first patch point");
    Target { destination: Destination::MissEntry, address: generator.own_miss_entry(place) }
}

/// Step 7. Patches the branch, and then lets go of the stub or the cold cases that it led to.
#[inline]
pub(super) fn patch(
    code: &MachineCode,
    shard: &mut ShardCode,
    id: PatchPointId,
    target: Target,
    follows_table: bool,
) {
    let point = &shard.patch_points[id];
    let origin = point.origin;
    let old_cold_table = point.cold_table().filter(|_| point.destination != target.destination);
    let mut old_stub = point.stub();
    mutant!("stub-released-before-patch", {
        if let Some(stub) = old_stub.take() {
            shard.family.stubs.lock().release(stub, &code.garbage);
        }
    });
    shard.patch_points.point_at(code, id, target, follows_table);
    // A stub's grace period starts when it loses its last user, so that must come after the last
    // way into it has been cut (rule `grace-period`).
    if let Some(stub) = old_stub {
        shard.family.stubs.lock().release(stub, &code.garbage);
    }
    if let Some(table) = old_cold_table {
        mutant!("cold-cases-left-in-table", { return });
        shard.cold_tables.remove(table, origin, &code.garbage);
    }
}
