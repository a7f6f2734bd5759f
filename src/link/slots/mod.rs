//! One shard's inline slots (rules `slot-bodies` and `slot-tables`).
//!
//! An inline slot is room in the VM's code for a *body*, which serves most of a site's calls in
//! line. It starts with a gate. While that is closed it jumps to the slot's *fallback*, an ordinary
//! call.
//!
//! A slot follows its site in three stages:
//!
//! 1. When the site changes, a vacant slot is armed, and a body that has become wrong is closed. A
//!    body that is still right stays open, and the site is noted as having *changed*.
//! 2. An epoch closes each slot of a changed site for which a better body fits.
//! 3. Reclaiming that epoch makes the closed slots vacant, and arms them.
//!
//! An engine with one thread needs no grace period. It goes through all three stages as soon as the
//! site's calls get their best code (rule `one-thread`).
//!
//! ```text
//! slot       one slot's state, and the writing of its body
//! content    what a slot holds, and whether that is still right
//! choice     what it should hold
//! lengths    how long it should be
//! tables     the tables that polymorphic sites' slots probe, in the memory of `pool`
//! map        from an address to its slot, for a signal handler
//! ```

mod choice;
mod content;
mod lengths;
mod map;
mod pool;
mod slot;
mod tables;

pub use lengths::Ruler;
pub use map::{MAX_SLOT_BYTES, SlotFault, SlotMap, check_slot_len};
pub use tables::SlotTables;

use std::ops::Index;

use rustc_hash::{FxHashMap, FxHashSet};

use self::content::Content;
use self::slot::{Choice, Slot, SlotState};
use super::attach::SlotRef;
use super::family_code::FamilyCode;
use super::gates::Gate;
use super::machine_code::MachineCode;
use super::relink::SiteToLink;
use crate::arch::host::lower::Lowering;
use crate::id::{InlineSlotId, SiteIndex};
use crate::memory::CodeMemory;
use crate::observe::Stats;
use crate::stubs::plan::Plan;
use crate::stubs::slot::SlotForm;
use crate::sync::{Garbage, Retired, Tick, Waiting};
use crate::util::shrink::shrink_map;
use crate::util::slab::{Listed, Slab};
use crate::words::WordMapper;

/// What a slot is written with.
pub(super) struct SlotTools<'a> {
    pub code: &'a MachineCode,
    pub family: &'a FamilyCode,
    /// The backend for the family's registers.
    pub lowering: &'a mut Lowering,
}

/// What has just happened to a site that has slots.
#[derive(Clone, Copy)]
pub(super) struct SiteNews {
    /// Its plan may have changed.
    pub has_other_cases: bool,
    /// A patch point has been pointed at the best code for it. So it is not likely to change again
    /// soon, or else it is hot.
    pub has_new_best_code: bool,
}

/// All of one shard's inline slots, in a list for each site.
#[derive(Default)]
pub struct InlineSlots {
    all: Slab<InlineSlotId, Slot>,
    /// The head of the list of each site that has any.
    firsts: FxHashMap<SiteIndex, InlineSlotId>,
    /// The sites that have changed since the last epoch, and so may have a better body.
    changed: FxHashSet<SiteIndex>,
    /// Those of them whose slots have been [hurried](Self::hurry) since, each with the address of
    /// the table that it then had. A site's calls get their best code one by one, and a look at all
    /// of its slots for each would take quadratic time.
    hurried: FxHashMap<SiteIndex, Option<u64>>,
    /// The slots that are closed or outdone, and wait for a grace period to become vacant.
    closed: Waiting<InlineSlotId, ()>,
    /// The contents of slots that have been removed, whose tables a thread may still be reading.
    dropped: Retired<Content>,
    /// The number of times that a gate was opened or closed to follow its site.
    patches: u64,
    /// The number of slots that are too small for their sites.
    too_small: u64,
}

/// Finding, adding and removing slots.
impl InlineSlots {
    #[inline]
    pub fn has_any(&self, site: SiteIndex) -> bool {
        self.firsts.contains_key(&site)
    }

    /// `None` if the slot has gone. Dropping its block of code removes it while its handle lives
    /// on.
    pub fn find(&self, slot: SlotRef) -> Option<&Slot> {
        self.all.get(slot.id).filter(|found| found.serial == slot.serial)
    }

    /// The slots of `site`, the latest first.
    pub fn of(&self, site: SiteIndex) -> impl Iterator<Item = InlineSlotId> {
        self.all.list(self.firsts.get(&site).copied())
    }

    /// The id that the next slot will get.
    pub(super) fn next_id(&self) -> InlineSlotId {
        self.all.next_id()
    }

    /// Adds a vacant slot.
    pub(super) fn add(&mut self, site: SiteIndex, serial: u64, gate: Gate, form: SlotForm) {
        let id = self.all.insert(Slot::new(site, serial, gate, form));
        let mut first = self.firsts.insert(site, id);
        self.all.push_front(&mut first, id);
    }

    /// Closes the slot for good, and returns its gate.
    pub(super) fn remove(
        &mut self,
        memory: &mut CodeMemory,
        id: InlineSlotId,
        garbage: &Garbage,
    ) -> Gate {
        let site = self.all[id].site;
        let mut first = self.firsts.remove(&site);
        self.all.unlist(&mut first, id);
        if let Some(first) = first {
            self.firsts.insert(site, first);
        } else {
            self.changed.remove(&site);
            self.hurried.remove(&site);
        }
        self.closed.remove(id);
        let Slot { gate, state, content, is_too_small, .. } = self.all.remove(id);
        self.too_small -= u64::from(is_too_small);
        if state == SlotState::Open {
            gate.close(memory);
        }
        if let Some(content) = content
            && let Some(bytes) = content.table_bytes()
        {
            self.dropped.push(content, bytes, garbage);
        }
        gate
    }
}

/// The three stages by which slots follow their sites.
impl InlineSlots {
    /// Stage 1, for each slot of a site whose patch points have just been relinked.
    pub(super) fn follow(
        &mut self,
        tools: &mut SlotTools<'_>,
        site: SiteToLink<'_>,
        news: SiteNews,
    ) {
        // A megamorphic site's table may have a newer generation than its slots probe.
        if news.has_other_cases || news.has_new_best_code || site.table.is_some() {
            self.changed.insert(site.index);
            tools.code.note_changed_slots();
        }
        if news.has_other_cases {
            self.hurried.remove(&site.index);
        }
        let table = site.table.map(|table| table.probe().buckets);
        let is_urgent =
            news.has_new_best_code && self.hurried.insert(site.index, table) != Some(table);
        if !news.has_other_cases && !is_urgent {
            return;
        }
        // A site on trial that is not hot yet will probably see more receivers.
        let wants_body = is_urgent || !site.cases.cases().is_on_trial();
        let mut next = self.firsts.get(&site.index).copied();
        while let Some(id) = next {
            next = self.all[id].node().next();
            if self.all[id].state == SlotState::Vacant {
                if wants_body {
                    self.improve(tools, id, site);
                }
                continue;
            }
            if news.has_other_cases {
                self.keep_right(tools, id, site);
            }
            if is_urgent && !self.all[id].has_best_body(tools.family, site) {
                self.hurry(tools, id, site);
            }
        }
    }

    /// Closes a slot whose body has become wrong, and opens one whose body is right again.
    fn keep_right(&mut self, tools: &mut SlotTools<'_>, id: InlineSlotId, site: SiteToLink<'_>) {
        let slot = &mut self.all[id];
        let cases = site.cases.cases();
        let plan = safeguard!(
            "slot-keeps-profile-only-case",
            cases.plan(),
            mutant = Plan { cases: cases.list, ..cases.plan() }
        );
        let is_right = slot.content.as_ref().is_some_and(|content| content.is_right_for(plan));
        match slot.state {
            SlotState::Open if !is_right => {
                safeguard!("gate-left-open", self.close(tools.code, id, SlotState::Closed));
            }
            SlotState::Closed if is_right => {
                self.closed.remove(id);
                slot.open(tools.code);
                self.patches += 1;
            }
            // A thread may still be in the old body, so the slot waits for a reclaim.
            SlotState::Closed => {
                mutant!("slot-rewritten-at-once", {
                    slot.vacate(tools.family);
                    self.improve(tools, id, site);
                });
            }
            SlotState::Vacant | SlotState::Open | SlotState::Outdone => {}
        }
    }

    /// Gets a better body into a slot as soon as can be: at once if the engine has one thread, and
    /// otherwise by asking the VM for a reclaim.
    fn hurry(&mut self, tools: &mut SlotTools<'_>, id: InlineSlotId, site: SiteToLink<'_>) {
        let code = tools.code;
        if safeguard!("every-engine-rewrites-slots-at-once", code.host.barriers) {
            return code.note_waiting_slot();
        }
        self.improve(tools, id, site);
        if self.all[id].state != SlotState::Open {
            // The only thread is here, and so not in the slot. But it may have fetched the old gate.
            safeguard!("own-thread-keeps-old-gate", code.resynchronise());
            self.closed.remove(id);
            self.all[id].vacate(tools.family);
            self.improve(tools, id, site);
        }
    }

    /// Forgets which sites have changed, and returns them for stage 2.
    pub fn take_changed(&mut self) -> FxHashSet<SiteIndex> {
        self.hurried = FxHashMap::default();
        std::mem::take(&mut self.changed)
    }

    /// Stage 2, for each of a site's slots.
    pub(super) fn improve_all(&mut self, tools: &mut SlotTools<'_>, site: SiteToLink<'_>) {
        for id in Vec::from_iter(self.of(site.index)) {
            self.improve(tools, id, site);
        }
    }

    /// Arms the slot if it is vacant, and closes it if it is open and a better body fits.
    pub(super) fn improve(
        &mut self,
        tools: &mut SlotTools<'_>,
        id: InlineSlotId,
        site: SiteToLink<'_>,
    ) {
        let slot = &mut self.all[id];
        if let SlotState::Closed | SlotState::Outdone = slot.state {
            return;
        }
        let Choice { better, is_too_small } = slot.choose(tools.family, tools.lowering, site);
        let is_too_small = is_too_small && slot.is_shorter_than_asked(tools.family, site);
        self.too_small -= u64::from(slot.is_too_small);
        self.too_small += u64::from(is_too_small);
        slot.is_too_small = is_too_small;

        match better {
            Some(encoded) if slot.state == SlotState::Vacant => {
                slot.arm(tools.code, encoded);
                self.patches += 1;
            }
            // The site may change again before the reclaim, which therefore chooses afresh.
            Some(encoded) => {
                mutant!("open-slot-rewritten", {
                    slot.vacate(tools.family);
                    return slot.arm(tools.code, encoded);
                });
                encoded.content.release(tools.family);
                self.close(tools.code, id, SlotState::Outdone);
            }
            // An old generation of a table is soon emptied, and then only takes up memory.
            None if slot.probes_other_generation_than(site) => {
                self.close(tools.code, id, SlotState::Outdone);
            }
            None => {}
        }
    }

    fn close(&mut self, code: &MachineCode, id: InlineSlotId, state: SlotState) {
        let slot = &mut self.all[id];
        slot.gate.close(&mut code.heap.lock().memory);
        slot.state = state;
        let now = safeguard!("slot-closed-long-ago", code.garbage.clock.now());
        self.closed.insert(id, now, ());
        self.patches += 1;
    }

    /// Stage 3. Makes vacant the slots that were closed before `epoch` was taken, and returns them
    /// to be armed.
    pub(super) fn reclaim(
        &mut self,
        family: &FamilyCode,
        epoch: Tick,
        garbage: &Garbage,
    ) -> Vec<InlineSlotId> {
        let due = safeguard!("newer-slot-tables-freed", epoch, mutant = garbage.clock.last_edit());
        for content in self.dropped.reclaim(due, garbage) {
            content.release(family);
        }
        let mut vacated = Vec::new();
        self.closed.take_due(epoch, |id, ()| {
            self.all[id].vacate(family);
            vacated.push(id);
        });
        self.all.shrink();
        shrink_map(&mut self.firsts);
        vacated
    }

    /// Makes the slot vacant, with no grace period, unless a relocation with `mapper` can leave it
    /// as it is. Returns whether it is then to be armed.
    ///
    /// # Safety
    /// No thread is in the slot, or enters it before the next barrier.
    pub(super) unsafe fn relocate(
        &mut self,
        code: &MachineCode,
        family: &FamilyCode,
        id: InlineSlotId,
        mapper: &mut WordMapper<'_>,
    ) -> bool {
        let slot = &mut self.all[id];
        slot.held_key = slot.held_key.map(|key| mapper.keys(key));
        if slot.state == SlotState::Open {
            if slot.content.as_ref().is_some_and(|content| content.survives(mapper)) {
                return false;
            }
            slot.gate.close(&mut code.heap.lock().memory);
        }
        self.closed.remove(id);
        slot.vacate(family);
        true
    }

    /// Whether anything waits for a later epoch or reclaim.
    pub(super) fn has_garbage(&self) -> bool {
        !self.closed.is_empty() || !self.dropped.is_empty() || !self.changed.is_empty()
    }

    pub(super) fn add_stats(&self, stats: &mut Stats) {
        stats.patches += self.patches;
        stats.small_slots += self.too_small;
    }
}

impl Index<InlineSlotId> for InlineSlots {
    type Output = Slot;

    fn index(&self, id: InlineSlotId) -> &Slot {
        &self.all[id]
    }
}
