//! One shard's inline slots (rule `slot-bodies`).
//!
//! ```text
//! vacant ──write, open──▶ open ───close──▶ closed ──barrier, grace period──▶ vacant
//!                           ▲────same body────┘
//! ```

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::gates::Gate;
use super::generator::Generator;
use super::slot_map::MAX_SLOT_BYTES;
use super::{FamilyCode, LockLinker};
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::{self, BRANCH_BYTES};
use crate::id::{InlineSlotId, SiteIndex};
use crate::stubs::plan::{Admits, Fallback, InlineCase, Plan, Routine};
use crate::sync::{Tick, Waiting};
use crate::util::shrink::shrink_map;
use crate::util::slab::{Listed, Node, Slab};
use crate::words::Words;

/// A case, or with none a run of no-ops that leads into the call. That is right for any site.
type Body = Option<InlineCase>;

#[derive(Clone, Copy)]
enum State {
    /// No thread can be in it.
    Vacant,
    Open(Body),
    /// A thread may be in it until an epoch that follows the closing is reclaimed.
    Closed(Body),
}

/// The machine code of a body, for one slot.
struct Encoded {
    routine: Routine<'static>,
    bytes: Vec<u8>,
}

struct Slot {
    gate: Gate,
    end: ExecAddr,
    /// Tells the slot from a later one with the same id or address.
    serial: u64,
    state: State,
    site: SiteIndex,
    /// Its place among the slots of the same site.
    node: Node<InlineSlotId>,
}

impl Listed<InlineSlotId> for Slot {
    fn node(&self) -> Node<InlineSlotId> {
        self.node
    }

    fn node_mut(&mut self) -> &mut Node<InlineSlotId> {
        &mut self.node
    }
}

/// What others may know of a slot.
pub struct SlotView {
    pub site: SiteIndex,
    pub serial: u64,
    /// From its gate on.
    pub range: Range<ExecAddr>,
    pub is_armed: bool,
}

#[derive(Default)]
pub struct InlineSlots {
    all: Slab<InlineSlotId, Slot>,
    /// The first slot of each site that has any.
    firsts: FxHashMap<SiteIndex, InlineSlotId>,
    /// The slots that are closed.
    waiting: Waiting<InlineSlotId, ()>,
    patches: u64,
}

impl FamilyCode {
    /// A jump from a slot would need a return address that the VM does not know.
    fn can_inline(&self, case: InlineCase) -> bool {
        self.layout.handlers.find(case.action.handler).is_some_and(|it| it.0.target.is_none())
    }

    /// The length of a slot that holds `case`, and those like it whose numbers have no more bits. If
    /// those may need more than any slot has, or cannot be measured, it is the longest slot. `None` if
    /// not even `case` fits that.
    pub fn slot_len(&self, case: InlineCase) -> Option<usize> {
        self.check_arguments().ok()?;
        if !self.can_inline(case) {
            return None;
        }
        let most_room = MAX_SLOT_BYTES as usize - BRANCH_BYTES;
        let mut lowering = Lowering::new(Arc::clone(&self.layout));
        if let Some(room) = lowering.longest_slot(case).filter(|&room| room <= most_room) {
            return Some(BRANCH_BYTES + room);
        }
        let fits = [Fallback::At(0), Fallback::Next].into_iter().all(|fallback| {
            let body = Routine::Slot { case: Some(case), admits: Admits::OnlyImmediates, fallback };
            lowering.assemble(&body, 0) <= most_room
        });
        fits.then_some(MAX_SLOT_BYTES as usize)
    }
}

impl InlineSlots {
    #[inline]
    pub fn has_any(&self, site: SiteIndex) -> bool {
        !self.firsts.is_empty() && self.firsts.contains_key(&site)
    }

    /// The slots of `site`, the latest first.
    pub fn of(&self, site: SiteIndex) -> impl Iterator<Item = InlineSlotId> {
        self.all.list(self.firsts.get(&site).copied())
    }

    /// The slots of every site.
    pub fn ids(&self) -> impl Iterator<Item = InlineSlotId> {
        self.firsts.values().flat_map(|&first| self.all.list(Some(first)))
    }

    pub fn view(&self, id: InlineSlotId) -> SlotView {
        let slot = &self.all[id];
        SlotView {
            site: slot.site,
            serial: slot.serial,
            range: slot.gate.at()..slot.end,
            is_armed: matches!(slot.state, State::Open(Some(_))),
        }
    }

    /// Whether the slot with this serial number still has this id. It may have been removed along
    /// with its block of code.
    pub fn has(&self, id: InlineSlotId, serial: u64) -> bool {
        self.all.get(id).is_some_and(|slot| slot.serial == serial)
    }

    pub fn patches(&self) -> u64 {
        self.patches
    }

    /// The id that the next slot will get.
    pub fn next_id(&self) -> InlineSlotId {
        self.all.next_id()
    }

    /// Adds a vacant slot.
    ///
    /// # Safety
    /// The bytes from the gate to `end` are as `Gate::new` requires of the gate's own.
    pub unsafe fn add(&mut self, site: SiteIndex, gate: Gate, end: ExecAddr, serial: u64) {
        let slot = Slot { gate, end, serial, state: State::Vacant, site, node: Node::ALONE };
        let id = self.all.insert(slot);
        let mut first = self.firsts.insert(site, id);
        self.all.push_front(&mut first, id);
    }

    /// Closes the slot for good. The gate's writer must be dropped under no lock.
    pub fn remove(&mut self, id: InlineSlotId, linker: impl LockLinker) -> Gate {
        let site = self.all[id].site;
        let mut first = self.firsts.remove(&site);
        self.all.unlist(&mut first, id);
        if let Some(first) = first {
            self.firsts.insert(site, first);
        }
        self.waiting.remove(id);
        let Slot { gate, state, .. } = self.all.remove(id);
        if let State::Open(_) = state {
            gate.close(&mut linker().memory);
        }
        gate
    }

    /// Brings the slot into line with its site's plan.
    pub fn follow(
        &mut self,
        family: &FamilyCode,
        generator: &mut Generator,
        id: InlineSlotId,
        plan: Plan<'_>,
        linker: impl LockLinker,
    ) {
        let slot = &mut self.all[id];
        let case = plan.sole_case().filter(|&it| family.can_inline(it));
        let with_case = case.and_then(|it| Some((case, slot.encode(generator, Some(it))?)));
        // A site that is unlinked or counting may soon have a case, so the slot is kept for that.
        let is_settled = !plan.always_misses() && !plan.counts() && slot.can_glide();
        let wanted = with_case
            .or_else(|| Some((None, slot.encode(generator, None)?)).filter(|_| is_settled));
        slot.state = match (slot.state, wanted) {
            (State::Open(own), wanted) if own != wanted.as_ref().and_then(|it| it.0) => {
                let mut linker = linker();
                if !mutant!("gate-left-open") {
                    slot.gate.close(&mut linker.memory);
                }
                let closed = if mutant!("slot-closed-long-ago") {
                    Tick::default()
                } else {
                    linker.garbage.clock.now()
                };
                self.waiting.insert(id, closed, ());
                State::Closed(own)
            }
            (State::Closed(own), Some((body, _))) if own == body => {
                self.waiting.remove(id);
                slot.open(body, linker)
            }
            (state, Some((body, encoded)))
                if matches!(state, State::Vacant)
                    || (mutant!("slot-rewritten-at-once") && matches!(state, State::Closed(_))) =>
            {
                if mutant!("gate-opened-before-body") {
                    slot.open(body, linker);
                }
                slot.write(family, &encoded, linker);
                slot.open(body, linker)
            }
            _ => return,
        };
        self.patches += 1;
    }

    /// Empties the slot if it is closed, has words that moved, or was too short for its site's case
    /// before that moved. Returns whether it is vacant.
    ///
    /// # Safety
    /// No thread is in it, or enters it before the next barrier.
    pub unsafe fn vacate(
        &mut self,
        family: &FamilyCode,
        id: InlineSlotId,
        plan: Plan<'_>,
        words: &mut Words,
        linker: impl LockLinker,
    ) -> bool {
        let slot = &mut self.all[id];
        if let State::Open(body) = slot.state {
            let is_stale = match body {
                Some(case) => words.inline(case) != case,
                None => plan.sole_case().is_some_and(|it| family.can_inline(it)),
            };
            if !is_stale {
                return false;
            }
            slot.gate.close(&mut linker().memory);
        }
        self.waiting.remove(id);
        slot.state = State::Vacant;
        true
    }

    /// Returns the slots that have become vacant, and could now be armed.
    pub fn reclaim(&mut self, epoch: Tick) -> Vec<InlineSlotId> {
        let mut vacated = Vec::new();
        self.waiting.take_due(epoch, |id, ()| {
            self.all[id].state = State::Vacant;
            vacated.push(id);
        });
        self.all.shrink();
        shrink_map(&mut self.firsts);
        vacated
    }

    /// Whether a slot waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl Slot {
    fn room(&self) -> usize {
        (self.end - self.gate.end()) as usize
    }

    fn routine(&self, case: Body, admits: Admits) -> Routine<'static> {
        let call = self.gate.target();
        Routine::Slot {
            case,
            admits,
            fallback: if call == self.end { Fallback::Next } else { Fallback::At(call.get()) },
        }
    }

    #[allow(clippy::reversed_empty_ranges, reason = "on some ISAs nothing glides")]
    fn can_glide(&self) -> bool {
        self.gate.target() == self.end && (1..=site::LONGEST_NO_OP_BODY).contains(&self.room())
    }

    /// All the bytes after the gate, unless `body` is too long even with the shorter kind of guard.
    fn encode(&self, generator: &mut Generator, body: Body) -> Option<Encoded> {
        let lowering = &mut generator.lowering;
        let start = self.gate.end().get();
        for admits in [Admits::WholeKey, Admits::OnlyImmediates] {
            let routine = self.routine(body, admits);
            let len = lowering.assemble(&routine, start);
            // The body ends where the slot does, so the spare bytes come first.
            if let Some(spare) = self.room().checked_sub(len)
                && lowering.fix_up(start + spare as u64)
            {
                let bytes = [&site::filler(spare), lowering.bytes()].concat();
                return Some(Encoded { routine, bytes });
            }
        }
        None
    }

    /// Writes and flushes the body of a vacant slot.
    fn write(&self, family: &FamilyCode, encoded: &Encoded, linker: impl LockLinker) {
        let Encoded { routine, bytes } = encoded;
        let at = self.gate.end();
        // SAFETY: `add` was promised the bytes, and no thread can be in a vacant slot.
        unsafe {
            match self.gate.writer() {
                Some(writer) => linker().memory.write_foreign(writer, at, bytes),
                None => {
                    let arena =
                        family.arenas.containing(self.gate.at()).expect("a slot in our memory");
                    arena.install_body(at, bytes, routine);
                }
            }
        }
    }

    fn open(&self, body: Body, linker: impl LockLinker) -> State {
        self.gate.open(&mut linker().memory);
        State::Open(body)
    }
}
