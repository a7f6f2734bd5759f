//! Gates (rule `gates`): where all of them are, and the watchpoints among them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::CodeHeap;
use super::slot_map::SlotMap;
use super::watch_state::WatchState;
use crate::address::ExecAddr;
use crate::arch::host::site::{self, BRANCH_BYTES, OPEN_GATE, OPEN_WATCHPOINT};
use crate::error::Error;
use crate::id::{InlineSlotId, ShardId};
use crate::memory::{CodeMemory, CodeWriter};
use crate::sync::{Garbage, Retired, Tick};

/// The right to write one gate.
pub struct Gate {
    at: ExecAddr,
    /// Where it goes while it is closed.
    target: ExecAddr,
    closed: u32,
    /// Writes it, unless it is in our memory.
    writer: Option<CodeWriter>,
}

impl Gate {
    /// Takes over the jump at `at`, and makes it a closed gate.
    ///
    /// # Safety
    /// No thread is running it. Until the gate is dropped it stays mapped and readable, and nothing
    /// else writes it. It is in an arena, or else has a writer.
    pub unsafe fn new(
        memory: &mut CodeMemory,
        at: ExecAddr,
        target: ExecAddr,
        writer: Option<CodeWriter>,
    ) -> Result<Gate, Error> {
        let why = "its target is out of branch range, or is not the start of an instruction";
        let bytes = site::closed_gate(at.get(), target.get()).ok_or(Error::InvalidGate { why })?;
        let (word, rest) = bytes.split_first_chunk().expect("a whole word");
        let gate = Gate { at, target, closed: u32::from_le_bytes(*word), writer };
        // SAFETY: the caller's promise is the same.
        unsafe { memory.write_idle(gate.writer(), at + 4, rest) };
        gate.close(memory);
        Ok(gate)
    }

    pub fn at(&self) -> ExecAddr {
        self.at
    }

    pub fn target(&self) -> ExecAddr {
        self.target
    }

    pub fn end(&self) -> ExecAddr {
        self.at + BRANCH_BYTES as u64
    }

    pub fn writer(&self) -> Option<&CodeWriter> {
        self.writer.as_ref()
    }

    /// On a slot's body.
    pub fn open(&self, memory: &mut CodeMemory) {
        self.store(memory, OPEN_GATE);
    }

    pub fn close(&self, memory: &mut CodeMemory) {
        self.store(memory, self.closed);
    }

    fn store(&self, memory: &mut CodeMemory, word: u32) {
        // SAFETY: `new` was promised the word, and the linker's lock keeps writers apart.
        unsafe { memory.patch(self.writer(), self.at, word) }
    }
}

#[derive(Clone, Copy)]
pub enum GateOwner {
    Slot(ShardId, InlineSlotId),
    Watch,
}

struct Claim {
    end: ExecAddr,
    /// Tells it from a later gate at the same address.
    serial: u64,
    owner: GateOwner,
    /// With its watch's address. A slot's is its shard's.
    watchpoint: Option<(Gate, usize)>,
}

#[derive(Default)]
pub struct Gates {
    claims: BTreeMap<ExecAddr, Claim>,
    /// The gates that are open, after the address of their watch.
    by_watch: BTreeSet<(usize, ExecAddr)>,
    made: u64,
    /// The start and serial number of slots that a thread may still fault in.
    dropped_slots: Retired<(ExecAddr, u64)>,
}

fn address_of(watch: &WatchState) -> usize {
    std::ptr::from_ref(watch).addr()
}

impl Gates {
    /// The start, serial number and owner of each slot and watchpoint with a byte in `range`.
    pub fn overlapping(
        &self,
        range: Range<ExecAddr>,
    ) -> impl Iterator<Item = (ExecAddr, u64, GateOwner)> {
        let before_end = self.claims.range(..range.end).rev();
        let found = before_end.take_while(move |(_, it)| it.end > range.start && !range.is_empty());
        found.map(|(&at, claim)| (at, claim.serial, claim.owner))
    }

    /// Returns its serial number.
    pub fn claim(&mut self, Range { start, end }: Range<ExecAddr>, owner: GateOwner) -> u64 {
        self.made += 1;
        self.claims.insert(start, Claim { end, serial: self.made, owner, watchpoint: None });
        self.made
    }

    /// The slot has been closed for good.
    pub fn release_slot(&mut self, at: ExecAddr, garbage: &Garbage) {
        if let Some(claim) = self.claims.remove(&at) {
            self.dropped_slots.push((at, claim.serial), 0, garbage);
        }
    }

    pub fn reclaim(&mut self, epoch: Tick, map: &SlotMap, garbage: &Garbage) {
        self.dropped_slots
            .reclaim(epoch, garbage)
            .into_iter()
            .for_each(|(at, it)| map.remove(at, it));
    }
}

impl CodeHeap {
    /// Opens the gate unless the watch has fired, and returns its serial number. The watch outlives
    /// the watchpoint.
    pub fn add_watchpoint(&mut self, gate: Gate, watch: &WatchState) -> u64 {
        let (at, serial) = (gate.at, self.gates.claim(gate.at..gate.end(), GateOwner::Watch));
        if !watch.has_fired() || mutant!("fired-watchpoint-opened") {
            gate.store(&mut self.memory, OPEN_WATCHPOINT);
            self.gates.by_watch.insert((address_of(watch), at));
        }
        self.gates
            .claims
            .entry(at)
            .and_modify(|it| it.watchpoint = Some((gate, address_of(watch))));
        serial
    }

    /// Closes it for good, unless that has been done. Its writer must be dropped under no lock.
    pub fn remove_watchpoint(&mut self, at: ExecAddr, serial: u64) -> Option<Gate> {
        self.gates.claims.get(&at).filter(|claim| claim.serial == serial)?;
        let (gate, watch) = self.gates.claims.remove(&at)?.watchpoint?;
        if self.gates.by_watch.remove(&(watch, at)) {
            gate.close(&mut self.memory);
        }
        Some(gate)
    }

    /// Returns whether it had not fired before.
    pub fn fire(&mut self, watch: &WatchState) -> bool {
        let [low, high] = [0, u64::MAX].map(|at| (address_of(watch), ExecAddr::new(at)));
        for (_, at) in self.gates.by_watch.extract_if(low..=high, |_| true) {
            let (gate, _) = self.gates.claims[&at].watchpoint.as_ref().expect("a watchpoint");
            gate.close(&mut self.memory);
        }
        watch.fire()
    }
}
