//! One shard's inline slots (rule 11).
//!
//! ```text
//! vacant ──write, open──▶ armed ──close──▶ closed ──barrier, grace period──▶ vacant
//!                           ▲────same case────┘
//! ```

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::codegen::Codegen;
use super::{Gate, Linkage, LockLinker};
use crate::arch::host::lower::Lowering;
use crate::arch::host::site;
use crate::stubs::plan::{Inline, Routine};
use crate::sync::Tick;
use crate::types::address::ExecAddr;
use crate::types::id::SiteSlot;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Body {
    /// No thread can be in it.
    Vacant,
    Armed(Inline),
    /// A thread may be in it until the epoch of the tick is reclaimed.
    Closed(Inline, Tick),
}

struct Slot {
    gate: Gate,
    end: ExecAddr,
    serial: u64,
    body: Body,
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
    /// The length of the body for `case`, if a slot can hold its handler at all.
    pub fn body_len(&self, case: Inline) -> Option<usize> {
        self.layout.handlers.find(case.exit.handler).filter(|it| it.0.target.is_none())?;
        let routine = Routine::Slot { case, fallback: 0 };
        Some(Lowering::new(Arc::clone(&self.layout)).assemble(&routine, 0))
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
            is_armed: matches!(it.body, Body::Armed(_)),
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
        slots.push(Slot { gate, end, serial, body: Body::Vacant });
    }

    /// Closes the slot for good, unless that has been done. Its writer must be dropped under no lock.
    pub fn remove(&mut self, site: SiteSlot, serial: u64, linker: impl LockLinker) -> Option<Gate> {
        let slots = self.by_site.get_mut(&site)?;
        let Slot { gate, body, .. } =
            slots.remove(slots.iter().position(|it| it.serial == serial)?);
        if slots.is_empty() {
            self.by_site.remove(&site);
            self.waiting.remove(&site);
        }
        if let Body::Armed(_) = body {
            gate.set_open(&mut linker().memory, false);
        }
        Some(gate)
    }

    /// Brings the site's slots into line with its only case, or with its having no such.
    pub fn follow(
        &mut self,
        family: &Linkage,
        codegen: &mut Codegen,
        (site, case): (SiteSlot, Option<Inline>),
        linker: impl LockLinker,
    ) {
        for slot in self.by_site.get_mut(&site).into_iter().flatten() {
            slot.body = match (slot.body, case) {
                (Body::Armed(own), _) if Some(own) != case => {
                    let mut linker = linker();
                    slot.gate.set_open(&mut linker.memory, false);
                    self.waiting.insert(site);
                    Body::Closed(own, linker.garbage.clock.now())
                }
                (Body::Closed(own, _), Some(case)) if own == case => slot.open(case, linker),
                (Body::Vacant, Some(case)) if slot.write(family, codegen, case, linker) => {
                    slot.open(case, linker)
                }
                _ => continue,
            };
            self.patches += 1;
        }
    }

    /// Returns the sites with a slot that has become vacant, and could now be armed.
    pub fn reclaim(&mut self, epoch: Tick) -> Vec<SiteSlot> {
        let mut vacated = Vec::new();
        self.waiting.retain(|site| {
            let mut still_waits = false;
            for slot in self.by_site.get_mut(site).into_iter().flatten() {
                match slot.body {
                    Body::Closed(_, closed) if closed <= epoch => {
                        slot.body = Body::Vacant;
                        vacated.push(*site);
                    }
                    Body::Closed(..) => still_waits = true,
                    Body::Vacant | Body::Armed(_) => {}
                }
            }
            still_waits
        });
        vacated
    }
}

impl Slot {
    /// Writes and flushes a vacant slot's body. Returns whether `case` fits.
    fn write(
        &self,
        family: &Linkage,
        codegen: &mut Codegen,
        case: Inline,
        linker: impl LockLinker,
    ) -> bool {
        // A jump from here would need a return address that the VM does not know.
        if family.layout.handlers.get(case.exit.handler).0.target.is_some() {
            return false;
        }
        let (at, lowering) = (self.gate.end(), &mut codegen.lowering);
        let routine = Routine::Slot { case, fallback: self.gate.target().get() };
        let spare = ((self.end - at) as usize).checked_sub(lowering.assemble(&routine, at.get()));
        let Some(spare) = spare.filter(|_| lowering.link(at.get())) else { return false };
        let bytes = [lowering.bytes(), &site::filler(spare)].concat();
        // SAFETY: `add` was promised the bytes, and no thread can be in a vacant slot.
        unsafe {
            match (self.gate.writer(), family.arenas.containing(at)) {
                (Some(writer), _) => linker().memory.write_foreign(writer, at, &bytes),
                (None, arena) => {
                    arena.expect("a slot in our memory").install_body(at, &bytes, &routine)
                }
            }
        }
        true
    }

    fn open(&self, case: Inline, linker: impl LockLinker) -> Body {
        self.gate.set_open(&mut linker().memory, true);
        Body::Armed(case)
    }
}
