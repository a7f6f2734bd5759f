//! One shard's inline slots (rule 11).
//!
//! ```text
//! vacant ──write, open──▶ open ───close──▶ closed ──barrier, grace period──▶ vacant
//!                           ▲────same body────┘
//! ```

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::codegen::Codegen;
use super::{Gate, Linkage, LockLinker};
use crate::arch::host::lower::Lowering;
use crate::arch::host::site;
use crate::stubs::plan::{Fallback, Inline, Plan, Routine};
use crate::sync::Tick;
use crate::types::address::ExecAddr;
use crate::types::id::SiteSlot;
use crate::types::shrink::shrink_map;
use crate::types::words::Words;

/// A case, or with none a run of no-ops that leads into the call. That is right for any site.
type Body = Option<Inline>;

#[derive(Clone, Copy)]
enum State {
    /// No thread can be in it.
    Vacant,
    Open(Body),
    /// A thread may be in it until the epoch of the tick is reclaimed.
    Closed(Body, Tick),
}

struct Slot {
    gate: Gate,
    end: ExecAddr,
    serial: u64,
    state: State,
}

/// What others may know of a slot.
pub struct SlotView {
    pub serial: u64,
    /// From its gate on.
    pub range: Range<ExecAddr>,
    pub is_armed: bool,
}

#[derive(Default)]
pub struct InlineSlots {
    by_site: FxHashMap<SiteSlot, Vec<Slot>>,
    /// The sites that may have a closed slot.
    waiting: BTreeSet<SiteSlot>,
    patches: u64,
}

impl Linkage {
    /// A jump from a slot would need a return address that the VM does not know.
    fn can_inline(&self, case: Inline) -> bool {
        self.layout.handlers.find(case.exit.handler).is_some_and(|it| it.0.target.is_none())
    }

    /// The length of the longest body for `case`, or for one like it whose numbers have no more bits,
    /// if a slot can hold its handler at all.
    pub fn body_len(&self, case: Inline) -> Option<usize> {
        self.check_arguments().ok()?;
        if !self.can_inline(case) {
            return None;
        }
        Lowering::new(Arc::clone(&self.layout)).longest_slot(case)
    }
}

impl InlineSlots {
    #[inline]
    pub fn has_any(&self, site: SiteSlot) -> bool {
        !self.by_site.is_empty() && self.by_site.contains_key(&site)
    }

    pub fn of(&self, site: SiteSlot) -> impl Iterator<Item = SlotView> {
        let all = self.by_site.get(&site).into_iter().flatten();
        all.map(|it| SlotView {
            serial: it.serial,
            range: it.gate.at()..it.end,
            is_armed: matches!(it.state, State::Open(Some(_))),
        })
    }

    pub fn patches(&self) -> u64 {
        self.patches
    }

    /// # Safety
    /// The bytes from the gate to `end` are as `Gate::new` requires of the gate's own.
    pub unsafe fn add(&mut self, site: SiteSlot, gate: Gate, end: ExecAddr, serial: u64) {
        let slots = self.by_site.entry(site).or_default();
        slots.reserve_exact(1);
        slots.push(Slot { gate, end, serial, state: State::Vacant });
    }

    /// Closes the slot for good, unless that has been done. Its writer must be dropped under no lock.
    pub fn remove(&mut self, site: SiteSlot, serial: u64, linker: impl LockLinker) -> Option<Gate> {
        let slots = self.by_site.get_mut(&site)?;
        let Slot { gate, state, .. } =
            slots.remove(slots.iter().position(|it| it.serial == serial)?);
        if slots.is_empty() {
            self.by_site.remove(&site);
            self.waiting.remove(&site);
        }
        if let State::Open(_) = state {
            gate.close(&mut linker().memory);
        }
        Some(gate)
    }

    /// Brings the site's slots into line with its plan.
    pub fn follow(
        &mut self,
        family: &Linkage,
        codegen: &mut Codegen,
        (site, plan): (SiteSlot, Plan<'_>),
        linker: impl LockLinker,
    ) {
        for slot in self.by_site.get_mut(&site).into_iter().flatten() {
            let case = plan.sole_case().filter(|&it| family.can_inline(it));
            let with_case = case.and_then(|it| Some((case, slot.encode(codegen, Some(it))?)));
            // A site that is unlinked or counting may soon have a case, so the slot is kept for that.
            let is_settled = !plan.always_misses() && !plan.counts() && slot.can_glide();
            let wanted = with_case
                .or_else(|| Some((None, slot.encode(codegen, None)?)).filter(|_| is_settled));
            slot.state = match (slot.state, wanted) {
                (State::Open(own), wanted) if own != wanted.as_ref().and_then(|it| it.0) => {
                    let mut linker = linker();
                    slot.gate.close(&mut linker.memory);
                    self.waiting.insert(site);
                    State::Closed(own, linker.garbage.clock.now())
                }
                (State::Closed(own, _), Some((body, _))) if own == body => slot.open(body, linker),
                (State::Vacant, Some((body, bytes))) => {
                    slot.write(family, body, &bytes, linker);
                    slot.open(body, linker)
                }
                _ => continue,
            };
            self.patches += 1;
        }
    }

    pub fn sites(&self) -> impl Iterator<Item = SiteSlot> {
        self.by_site.keys().copied()
    }

    /// Empties the site's slots that are closed, have words that moved, or were too short for its case
    /// before that moved. Returns whether any is vacant.
    ///
    /// # Safety
    /// No thread is in one, or enters one before the next barrier.
    pub unsafe fn vacate(
        &mut self,
        family: &Linkage,
        (site, plan): (SiteSlot, Plan<'_>),
        words: &mut Words,
        linker: impl LockLinker,
    ) -> bool {
        let is_stale = |body: Body, words: &mut Words| match body {
            Some(case) => words.inline(case) != case,
            None => plan.sole_case().is_some_and(|it| family.can_inline(it)),
        };
        let mut has_vacated = false;
        for slot in self.by_site.get_mut(&site).into_iter().flatten() {
            match slot.state {
                State::Open(body) if is_stale(body, words) => slot.gate.close(&mut linker().memory),
                State::Closed(..) | State::Vacant => {}
                State::Open(_) => continue,
            }
            (slot.state, has_vacated) = (State::Vacant, true);
        }
        has_vacated
    }

    /// Returns the sites with a slot that has become vacant, and could now be armed.
    pub fn reclaim(&mut self, epoch: Tick) -> Vec<SiteSlot> {
        let mut vacated = Vec::new();
        self.waiting.retain(|site| {
            let mut still_waits = false;
            for slot in self.by_site.get_mut(site).into_iter().flatten() {
                match slot.state {
                    State::Closed(_, closed) if closed <= epoch => {
                        slot.state = State::Vacant;
                        vacated.push(*site);
                    }
                    State::Closed(..) => still_waits = true,
                    State::Vacant | State::Open(_) => {}
                }
            }
            still_waits
        });
        shrink_map(&mut self.by_site);
        vacated
    }
}

impl Slot {
    fn room(&self) -> usize {
        (self.end - self.gate.end()) as usize
    }

    fn routine(&self, case: Body) -> Routine<'static> {
        let call = self.gate.target();
        Routine::Slot {
            case,
            fallback: if call == self.end { Fallback::Next } else { Fallback::At(call.get()) },
        }
    }

    #[allow(clippy::reversed_empty_ranges, reason = "on some ISAs nothing glides")]
    fn can_glide(&self) -> bool {
        self.gate.target() == self.end && (1..=site::LONGEST_GLIDE).contains(&self.room())
    }

    /// All the bytes after the gate, unless `body` is too long. It ends where the slot does.
    fn encode(&self, codegen: &mut Codegen, body: Body) -> Option<Vec<u8>> {
        let (lowering, start) = (&mut codegen.lowering, self.gate.end().get());
        let spare = self.room().checked_sub(lowering.assemble(&self.routine(body), start))?;
        lowering
            .link(start + spare as u64)
            .then(|| [&site::filler(spare), lowering.bytes()].concat())
    }

    /// Writes and flushes the body of a vacant slot.
    fn write(&self, family: &Linkage, body: Body, bytes: &[u8], linker: impl LockLinker) {
        let at = self.gate.end();
        // SAFETY: `add` was promised the bytes, and no thread can be in a vacant slot.
        unsafe {
            match self.gate.writer() {
                Some(writer) => linker().memory.write_foreign(writer, at, bytes),
                None => {
                    let arena =
                        family.arenas.containing(self.gate.at()).expect("a slot in our memory");
                    arena.install_body(at, bytes, &self.routine(body));
                }
            }
        }
    }

    fn open(&self, body: Body, linker: impl LockLinker) -> State {
        self.gate.open(&mut linker().memory);
        State::Open(body)
    }
}
