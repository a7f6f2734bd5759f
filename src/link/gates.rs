//! Gates, and the record of where all of them are (rule `gates`).
//!
//! A *gate* is a jump in the VM's code that the engine can replace with one store. While it is
//! *closed* it jumps to an address of the VM's, and while it is *open* a thread goes on into the
//! code behind it. An inline slot starts with a gate, and a watchpoint is nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::attach::{Attached, SlotRef};
use super::attach_place::AttachPlace;
use super::slots::SlotMap;
use super::watch_state::WatchState;
use crate::address::ExecAddr;
use crate::arch::host::site;
use crate::arch::host::site::{BRANCH_BYTES, OPEN_WATCHPOINT};
use crate::error::Error;
use crate::id::{InlineSlotId, ShardId};
use crate::memory::{CodeMemory, CodeWriter};
use crate::stubs::slot::{Fallback, OpenedSlot, SlotPlace, SlotStep};
use crate::sync::{Garbage, Retired, Tick};

/// How a gate is changed. It has four bytes on aarch64, and five on x86-64.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GateStore {
    /// One store changes the first four bytes, and any fifth stays as it is.
    FirstFour,
    /// One store changes all of it, so it can open onto any instruction.
    Whole,
    /// All of it changes, but by two stores. The engine has only one thread.
    InTwoParts,
}

impl GateStore {
    /// The freest way for the inline slot at `start`. `is_shared` if other threads may run it.
    pub fn for_slot(start: ExecAddr, is_shared: bool) -> GateStore {
        if start.get() % 8 + BRANCH_BYTES as u64 <= 8 {
            GateStore::Whole
        } else if is_shared {
            GateStore::FirstFour
        } else {
            GateStore::InTwoParts
        }
    }
}

/// The right to write one gate, and for an inline slot the body behind it.
pub struct Gate {
    /// The gate's bytes, and then those of any body.
    range: Range<ExecAddr>,
    /// Where the gate jumps while it is closed.
    target: ExecAddr,
    /// That jump.
    closed: [u8; BRANCH_BYTES],
    store: GateStore,
    /// The VM's way to write it, if it is in the VM's own memory.
    writer: Option<CodeWriter>,
}

impl Gate {
    /// Makes a closed gate of the jump that `place` starts with. Nothing else is attached there.
    pub(super) fn new(
        memory: &mut CodeMemory,
        place: &AttachPlace,
        target: ExecAddr,
        store: GateStore,
    ) -> Result<Gate, Error> {
        let range = place.range();
        if range.contains(&target) {
            return Err(Error::InvalidGate { why: "it jumps to itself" });
        }
        let why = "its target is out of branch range, or is not the start of an instruction";
        let closed =
            site::closed_gate(range.start.get(), target.get()).ok_or(Error::InvalidGate { why })?;
        let gate = Gate { range, target, closed, store, writer: place.writer().cloned() };
        if store == GateStore::FirstFour {
            // SAFETY: the VM has handed over the place, and no thread runs it before it is
            // attached.
            unsafe {
                memory.write(gate.writer(), gate.range.start + 4, &gate.closed.as_slice()[4..])
            };
        }
        gate.close(memory);
        Ok(gate)
    }

    pub(super) fn range(&self) -> Range<ExecAddr> {
        self.range.clone()
    }

    /// What a backend must know of the slot that starts with this gate.
    pub(super) fn place(&self) -> SlotPlace {
        let is_next = self.target == self.range.end;
        SlotPlace {
            start: self.range.start.get(),
            len: (self.range.end - self.range.start) as usize,
            fallback: if is_next { Fallback::Next } else { Fallback::At(self.target.get()) },
            can_change_whole_gate: self.store != GateStore::FirstFour,
        }
    }

    pub(super) fn writer(&self) -> Option<&CodeWriter> {
        self.writer.as_ref()
    }

    /// Opens a slot's gate, by storing the first `bytes` of a `body` whose rest has been flushed.
    pub(super) fn open_onto_body(
        &self,
        memory: &mut CodeMemory,
        bytes: [u8; BRANCH_BYTES],
        body: &[SlotStep],
    ) {
        self.store(memory, &bytes, Some(OpenedSlot { body, len: self.place().len }));
    }

    pub(super) fn close(&self, memory: &mut CodeMemory) {
        self.store(memory, &self.closed, None);
    }

    fn store(&self, memory: &mut CodeMemory, bytes: &[u8], opened: Option<OpenedSlot<'_>>) {
        let start = self.range.start;
        let at_once = if self.store == GateStore::Whole { bytes } else { &bytes[..4] };
        // SAFETY: the VM has handed over these bytes, and `&mut` on the memory keeps writers apart.
        // No thread runs a gate while it is stored in two parts.
        unsafe {
            if self.store == GateStore::InTwoParts {
                return memory.write(self.writer(), start, bytes);
            }
            memory.store_gate(self.writer(), start, at_once, opened);
        }
    }
}

/// The bytes that one slot or watchpoint has, which nothing else may be attached to.
struct Claim {
    end: ExecAddr,
    owner: Attached,
}

/// A gate that a watch closes.
struct WatchpointRecord {
    gate: Gate,
    serial: u64,
    /// The watch, as [`WatchState::identity`] names it.
    watch: usize,
}

/// All of an engine's gates. A slot's [`Gate`] is kept by its shard, and a watchpoint's is kept
/// here.
#[derive(Default)]
pub struct Gates {
    /// Every slot and watchpoint, by the address of its gate.
    claims: BTreeMap<ExecAddr, Claim>,
    /// The watchpoints, by the address of their gates.
    watchpoints: BTreeMap<ExecAddr, WatchpointRecord>,
    /// The watch and the address of each watchpoint that is open, so that a watch finds its own.
    open_by_watch: BTreeSet<(usize, ExecAddr)>,
    /// The serial number of the latest gate. It tells a gate from an earlier one at the same
    /// address.
    last_serial: u64,
    /// The start and serial number of each slot that has been dropped. A thread may still fault in
    /// one, so it stays in the [`SlotMap`] for a grace period.
    dropped_slots: Retired<(ExecAddr, u64)>,
}

impl Gates {
    /// The start and the owner of each slot and watchpoint with a byte in `range`, the highest
    /// first.
    pub fn overlapping(
        &self,
        range: Range<ExecAddr>,
    ) -> impl Iterator<Item = (ExecAddr, Attached)> {
        let before_end = self.claims.range(..range.end).rev();
        let found =
            before_end.take_while(move |(_, claim)| claim.end > range.start && !range.is_empty());
        found.map(|(&start, claim)| (start, claim.owner))
    }

    /// Claims the bytes of a new inline slot, and gives it its serial number.
    pub fn add_slot(
        &mut self,
        range: Range<ExecAddr>,
        shard: ShardId,
        id: InlineSlotId,
    ) -> SlotRef {
        self.last_serial += 1;
        let slot = SlotRef { shard, id, serial: self.last_serial };
        self.claims.insert(range.start, Claim { end: range.end, owner: Attached::Slot(slot) });
        slot
    }

    /// Gives up the bytes of the slot at `start`, which has been closed for good.
    pub fn remove_slot(&mut self, start: ExecAddr, garbage: &Garbage) {
        if let Some(Claim { owner: Attached::Slot(slot), .. }) = self.claims.remove(&start) {
            self.dropped_slots.push((start, slot.serial), 0, garbage);
        }
    }

    /// Makes `gate` a watchpoint, and opens it unless the watch has fired. Returns its serial
    /// number.
    pub fn add_watchpoint(
        &mut self,
        memory: &mut CodeMemory,
        gate: Gate,
        watch: &WatchState,
    ) -> u64 {
        self.last_serial += 1;
        let serial = self.last_serial;
        let at = gate.range.start;
        if !safeguard!("fired-watchpoint-opened", watch.has_fired()) {
            gate.store(memory, &OPEN_WATCHPOINT.to_le_bytes(), None);
            self.open_by_watch.insert((watch.identity(), at));
        }
        self.claims
            .insert(at, Claim { end: gate.range.end, owner: Attached::Watchpoint { at, serial } });
        self.watchpoints.insert(at, WatchpointRecord { gate, serial, watch: watch.identity() });
        serial
    }

    /// Closes a watchpoint for good, and returns its gate. `None` if that has been done already.
    pub fn remove_watchpoint(
        &mut self,
        memory: &mut CodeMemory,
        at: ExecAddr,
        serial: u64,
    ) -> Option<Gate> {
        if self.watchpoints.get(&at)?.serial != serial {
            return None;
        }
        self.claims.remove(&at);
        let WatchpointRecord { gate, watch, .. } = self.watchpoints.remove(&at)?;
        if self.open_by_watch.remove(&(watch, at)) {
            gate.close(memory);
        }
        Some(gate)
    }

    /// Closes each open watchpoint of `watch`.
    pub fn close_watchpoints(&mut self, memory: &mut CodeMemory, watch: &WatchState) {
        let own =
            (watch.identity(), ExecAddr::new(0))..=(watch.identity(), ExecAddr::new(u64::MAX));
        for (_, at) in self.open_by_watch.extract_if(own, |_| true) {
            self.watchpoints[&at].gate.close(memory);
        }
    }

    /// Takes the slots that were dropped before `epoch` was taken out of `map`.
    pub fn reclaim(&mut self, epoch: Tick, map: &SlotMap, garbage: &Garbage) {
        for (start, serial) in self.dropped_slots.reclaim(epoch, garbage) {
            map.remove(start, serial);
        }
    }
}
