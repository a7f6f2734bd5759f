//! One shard's inline slots (rule `slot-bodies`).
//!
//! An inline slot is a gate in the VM's code, followed by room for a *body*: the site's only case,
//! carried out in line. While the gate is closed it jumps to the slot's *fallback*, an ordinary
//! call. A body is many bytes, so it can be rewritten only when no thread can be in it:
//!
//! ```text
//! vacant ──write the body, open──▶ open ──close──▶ closed ──barrier, grace period──▶ vacant
//!                                    ▲──the same body──┘
//! ```

use std::ops::{Index, Range};

use rustc_hash::FxHashMap;

use super::attach::SlotRef;
use super::family_code::FamilyCode;
use super::gates::Gate;
use super::machine_code::MachineCode;
use super::routines;
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site;
use crate::arch::host::site::LONGEST_NO_OP_BODY;
use crate::id::{InlineSlotId, SiteIndex};
use crate::memory::CodeMemory;
use crate::observe::Stats;
use crate::stubs::plan::{Admits, Fallback, InlineCase, Plan, Routine};
use crate::sync::{Tick, Waiting};
use crate::util::shrink::shrink_map;
use crate::util::slab::{ListNode, Listed, Slab};
use crate::words::WordMapper;

/// What is behind a slot's gate.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Body {
    /// A guard and an action.
    Case(InlineCase),
    /// No-ops that lead into the fallback, which comes next. They are right for any site, and a few
    /// of them are quicker than the jump of a closed gate.
    NoOps,
}

#[derive(Clone, Copy)]
enum SlotState {
    /// The gate is closed, and no thread can be in the body.
    Vacant,
    Open(Body),
    /// The gate is closed, but a thread may be in the body until an epoch that follows the closing
    /// is reclaimed.
    Closed(Body),
}

/// A body, with its machine code for one slot.
struct EncodedBody {
    body: Body,
    routine: Routine<'static>,
    /// All the bytes after the gate.
    bytes: Vec<u8>,
}

/// The record of one inline slot.
pub struct Slot {
    pub site: SiteIndex,
    /// The number that tells this slot from a later one with the same id or address.
    pub(super) serial: u64,
    gate: Gate,
    state: SlotState,
    /// Its place among the slots of the same site.
    node: ListNode<InlineSlotId>,
}

impl Slot {
    /// The slot's bytes, from its gate on.
    pub(super) fn range(&self) -> Range<ExecAddr> {
        self.gate.range()
    }

    /// Whether a thread that comes to the slot runs its site's case there.
    pub fn is_armed(&self) -> bool {
        matches!(self.state, SlotState::Open(Body::Case(_)))
    }

    /// Whether a relocation can leave the slot as it is. `plan` is its site's, with the new words.
    pub(super) fn is_open_and_current(
        &self,
        family: &FamilyCode,
        plan: Plan<'_>,
        mapper: &mut WordMapper<'_>,
    ) -> bool {
        match self.state {
            SlotState::Open(Body::Case(case)) => mapper.inline_case(case) == case,
            // The site's case was too long for the slot, and with its new words it may fit.
            SlotState::Open(Body::NoOps) => {
                !plan.sole_case().is_some_and(|case| family.can_inline(case))
            }
            SlotState::Vacant | SlotState::Closed(_) => false,
        }
    }

    /// The best body that fits the slot, for a site with this plan. `None` if the gate should be
    /// closed.
    fn choose_body(
        &self,
        family: &FamilyCode,
        lowering: &mut Lowering,
        plan: Plan<'_>,
    ) -> Option<EncodedBody> {
        if let Some(case) = plan.sole_case()
            && family.can_inline(case)
            && let Some(encoded) = self.encode(lowering, Body::Case(case))
        {
            return Some(encoded);
        }
        // A site that is unlinked or counting may soon have a case, so the slot is kept vacant for
        // that.
        let is_settled = !plan.always_misses() && !plan.counts();
        if is_settled && self.are_no_ops_quicker() {
            self.encode(lowering, Body::NoOps)
        } else {
            None
        }
    }

    #[allow(clippy::reversed_empty_ranges, reason = "on some ISAs no-ops are never quicker")]
    fn are_no_ops_quicker(&self) -> bool {
        self.fallback() == Fallback::Next && (1..=LONGEST_NO_OP_BODY).contains(&self.room())
    }

    fn room(&self) -> usize {
        let body = self.gate.body();
        (body.end - body.start) as usize
    }

    fn fallback(&self) -> Fallback {
        let call = self.gate.target();
        if call == self.range().end { Fallback::Next } else { Fallback::At(call.get()) }
    }

    /// `None` if the body is too long, even with the shorter kind of guard.
    fn encode(&self, lowering: &mut Lowering, body: Body) -> Option<EncodedBody> {
        let case = if let Body::Case(case) = body { Some(case) } else { None };
        let start = self.gate.body().start.get();
        for admits in [Admits::WholeKey, Admits::OnlyImmediates] {
            let routine = Routine::Slot { case, admits, fallback: self.fallback() };
            let len = lowering.assemble(&routine, start);
            // The body ends where the slot does, so the spare bytes come first.
            if let Some(spare) = self.room().checked_sub(len)
                && lowering.fix_up(start + spare as u64)
            {
                let bytes = [&site::filler(spare), lowering.bytes()].concat();
                return Some(EncodedBody { body, routine, bytes });
            }
        }
        None
    }

    /// Writes and flushes the body of a vacant slot, and then opens its gate.
    fn arm(&mut self, code: &MachineCode, encoded: &EncodedBody) {
        mutant!("gate-opened-before-body", { self.open(code, encoded.body) });
        let at = self.gate.body().start;
        match self.gate.writer() {
            // SAFETY: the gate holds the right to these bytes, and no thread is in a vacant slot.
            Some(writer) => unsafe {
                code.heap.lock().memory.write(Some(writer), at, &encoded.bytes)
            },
            None => {
                let arena =
                    code.arenas.containing(self.range().start).expect("a slot in our memory");
                // SAFETY: as above.
                unsafe { routines::install_slot_body(arena, at, &encoded.bytes, &encoded.routine) }
            }
        }
        self.open(code, encoded.body);
    }

    fn open(&mut self, code: &MachineCode, body: Body) {
        self.gate.open_onto_body(&mut code.heap.lock().memory);
        self.state = SlotState::Open(body);
    }
}

impl Listed<InlineSlotId> for Slot {
    fn node(&self) -> ListNode<InlineSlotId> {
        self.node
    }

    fn node_mut(&mut self) -> &mut ListNode<InlineSlotId> {
        &mut self.node
    }
}

/// All of one shard's inline slots, in a list for each site.
#[derive(Default)]
pub struct InlineSlots {
    all: Slab<InlineSlotId, Slot>,
    /// The head of the list of each site that has any.
    firsts: FxHashMap<SiteIndex, InlineSlotId>,
    /// The slots that are closed, and wait for a grace period to become vacant.
    closed: Waiting<InlineSlotId, ()>,
    /// The number of times that a gate was opened or closed to follow its site.
    patches: u64,
}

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

    pub(super) fn site_of(&self, id: InlineSlotId) -> SiteIndex {
        self.all[id].site
    }

    /// The slots of `site`, the latest first.
    pub(super) fn of(&self, site: SiteIndex) -> impl Iterator<Item = InlineSlotId> {
        self.all.list(self.firsts.get(&site).copied())
    }

    /// The slots of every site.
    pub(super) fn ids(&self) -> impl Iterator<Item = InlineSlotId> {
        self.firsts.values().flat_map(|&first| self.all.list(Some(first)))
    }

    /// The id that the next slot will get.
    pub(super) fn next_id(&self) -> InlineSlotId {
        self.all.next_id()
    }

    /// Adds a vacant slot.
    pub(super) fn add(&mut self, site: SiteIndex, gate: Gate, serial: u64) {
        let id = self.all.insert(Slot {
            site,
            serial,
            gate,
            state: SlotState::Vacant,
            node: ListNode::ALONE,
        });
        let mut first = self.firsts.insert(site, id);
        self.all.push_front(&mut first, id);
    }

    /// Closes the slot for good, and returns its gate.
    pub(super) fn remove(&mut self, memory: &mut CodeMemory, id: InlineSlotId) -> Gate {
        let site = self.all[id].site;
        let mut first = self.firsts.remove(&site);
        self.all.unlist(&mut first, id);
        if let Some(first) = first {
            self.firsts.insert(site, first);
        }
        self.closed.remove(id);
        let Slot { gate, state, .. } = self.all.remove(id);
        if let SlotState::Open(_) = state {
            gate.close(memory);
        }
        gate
    }

    /// Takes the slot one step towards holding what its site's plan calls for.
    pub(super) fn follow(
        &mut self,
        code: &MachineCode,
        family: &FamilyCode,
        lowering: &mut Lowering,
        id: InlineSlotId,
        plan: Plan<'_>,
    ) {
        let slot = &mut self.all[id];
        let wanted = slot.choose_body(family, lowering, plan);
        // No-ops are right for any site, so they are closed only to make room for a case.
        let best = wanted.as_ref().map_or(Body::NoOps, |wanted| wanted.body);
        match (slot.state, wanted) {
            (SlotState::Vacant, Some(wanted)) => slot.arm(code, &wanted),
            (SlotState::Open(body), _) if body != best => {
                safeguard!("gate-left-open", slot.gate.close(&mut code.heap.lock().memory));
                slot.state = SlotState::Closed(body);
                let now = safeguard!("slot-closed-long-ago", code.garbage.clock.now());
                self.closed.insert(id, now, ());
            }
            (SlotState::Closed(body), Some(wanted)) if body == wanted.body => {
                self.closed.remove(id);
                slot.open(code, body);
            }
            // A thread may still be in the old body, so the slot waits for a reclaim to make it
            // vacant.
            (SlotState::Closed(_), Some(wanted)) => {
                safeguard!("slot-rewritten-at-once", return, mutant = slot.arm(code, &wanted))
            }
            // The slot is right already.
            _ => return,
        }
        self.patches += 1;
    }

    /// Makes the slot vacant without waiting for a grace period.
    ///
    /// # Safety
    /// No thread is in the slot, or enters it before the next barrier.
    pub(super) unsafe fn vacate(&mut self, code: &MachineCode, id: InlineSlotId) {
        let slot = &mut self.all[id];
        if let SlotState::Open(_) = slot.state {
            slot.gate.close(&mut code.heap.lock().memory);
        }
        self.closed.remove(id);
        slot.state = SlotState::Vacant;
    }

    /// Makes vacant the slots that were closed before `epoch` was taken, and returns them to be
    /// armed.
    pub(super) fn reclaim(&mut self, epoch: Tick) -> Vec<InlineSlotId> {
        let mut vacated = Vec::new();
        self.closed.take_due(epoch, |id, ()| {
            self.all[id].state = SlotState::Vacant;
            vacated.push(id);
        });
        self.all.shrink();
        shrink_map(&mut self.firsts);
        vacated
    }

    /// Whether a slot waits for a later reclaim.
    pub(super) fn has_garbage(&self) -> bool {
        !self.closed.is_empty()
    }

    pub(super) fn add_stats(&self, stats: &mut Stats) {
        stats.patches += self.patches;
    }
}

impl Index<InlineSlotId> for InlineSlots {
    type Output = Slot;

    fn index(&self, id: InlineSlotId) -> &Slot {
        &self.all[id]
    }
}
