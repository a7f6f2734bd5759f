//! Code memory as instruction fetch sees it.
//!
//! Every version of every address is kept, outside loom's atomics, which would give a fetch the
//! ordering of a load. Each kind of fetch has a *floor*, which is a [`Stage`]. It may find the
//! newest version that has reached that stage, or any later one.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::rc::Rc;

use super::FIRST_MAPPING;
use crate::stubs::cold::ColdProbe;
use crate::stubs::plan::{
    CachedCase, Counter, OperandSource, OriginSource, Otherwise, Plan, Routine,
};
use crate::stubs::slot::SlotStep;
use crate::stubs::table::Probe;

/// What an instruction fetch finds at an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fetched {
    /// Memory that was never used, or has been freed.
    Trap,
    /// Code that the VM wrote.
    VmCode,
    /// The patch in a patch point, a watchpoint or a closed gate.
    Patch(u32),
    /// The open gate of an inline slot, which is the start of its body.
    OpenSlot { body: Vec<SlotStep>, len: usize },
    /// A part of a generated routine, which may be entered only at `entry`.
    Routine { entry: u64, routine: Rc<OwnedRoutine> },
}

/// What the model keeps of a [`Routine`] in order to evaluate it. It borrows nothing.
#[derive(Debug, PartialEq, Eq)]
pub enum OwnedRoutine {
    Stub(OwnedStub),
    ColdStub(OwnedColdStub),
    MissEntry { origin: OriginSource, context: u64 },
    Handler(OperandSource),
    Slot(Vec<SlotStep>),
    Thunk,
}

/// A stub's plan and tables.
#[derive(Debug, PartialEq, Eq)]
pub struct OwnedStub {
    pub cases: Vec<CachedCase>,
    pub tables: Vec<Probe>,
    pub otherwise: Otherwise,
    pub remainder: Option<Counter>,
    /// The address of the miss entry.
    pub miss: u64,
    /// The context of that miss entry, which leads to the family's layout.
    pub context: u64,
}

/// A cold stub's table, and what it knows of its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnedColdStub {
    pub table: ColdProbe,
    pub origin: OriginSource,
    /// The address of the miss entry.
    pub miss: u64,
    /// The context of that miss entry, which leads to the family's layout.
    pub context: u64,
}

impl OwnedRoutine {
    /// Copies `routine`. If it is a stub, its miss entry must be in `memory` already.
    pub fn new(routine: Routine<'_>, memory: &CodeHistory) -> OwnedRoutine {
        let context_of = |miss| match memory.newest(miss).routine_at(miss) {
            Some(&OwnedRoutine::MissEntry { context, .. }) => context,
            _ => panic!("a stub misses to {miss:#x}, which is no miss entry"),
        };
        match routine {
            Routine::Stub { plan: Plan { cases, otherwise, remainder }, tables, miss, .. } => {
                OwnedRoutine::Stub(OwnedStub {
                    cases: cases.into(),
                    tables: tables.into(),
                    otherwise,
                    remainder,
                    miss,
                    context: context_of(miss),
                })
            }
            Routine::ColdStub { table, origin, miss } => {
                let context = context_of(miss);
                OwnedRoutine::ColdStub(OwnedColdStub { table, origin, miss, context })
            }
            Routine::MissEntry { origin, context, .. } => {
                OwnedRoutine::MissEntry { origin, context }
            }
            Routine::Handler { source, .. } => OwnedRoutine::Handler(source),
            Routine::Slot { body, .. } => OwnedRoutine::Slot(body.into()),
            Routine::Thunk { .. } => OwnedRoutine::Thunk,
        }
    }
}

impl Fetched {
    /// The routine that a jump to `address` starts, if this is one.
    pub fn routine_at(&self, address: u64) -> Option<&OwnedRoutine> {
        match self {
            Fetched::Routine { entry, routine } if *entry == address => Some(routine),
            _ => None,
        }
    }
}

/// How far a write has got towards other cores. Each stage is the floor for some kind of fetch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The write has been made, and no fetch need see it yet.
    Written,
    /// The write has been flushed. That is enough for code that is reached through a patch point
    /// (rule `barrier-before-pointer`).
    Flushed,
    /// A barrier followed the flush. A patch needs this, and so does code reached through a
    /// pointer.
    Settled,
}

/// One write to code memory.
struct Version {
    range: Range<u64>,
    bytes: Vec<u8>,
    content: Fetched,
    stage: Stage,
}

/// Everything that has been written to code memory in one execution of a model.
pub struct CodeHistory {
    /// The addresses of all the mappings, which lie end to end.
    pub mapped: Range<u64>,
    /// The writes, oldest first.
    history: Vec<Version>,
}

impl CodeHistory {
    pub fn new() -> CodeHistory {
        CodeHistory { mapped: FIRST_MAPPING..FIRST_MAPPING, history: Vec::new() }
    }

    pub fn write(&mut self, address: u64, bytes: &[u8], content: Fetched) {
        let range = address..address + bytes.len() as u64;
        self.history.push(Version { range, bytes: bytes.into(), content, stage: Stage::Written });
    }

    pub fn store_patch(&mut self, address: u64, patch: u32) {
        self.write(address, &patch.to_le_bytes(), Fetched::Patch(patch));
    }

    /// Flushes the writes that lie wholly inside `range`.
    pub fn flush(&mut self, range: Range<u64>) {
        for version in &mut self.history {
            if range.start <= version.range.start && version.range.end <= range.end {
                version.stage = version.stage.max(Stage::Flushed);
            }
        }
    }

    /// Settles every write that has been flushed.
    pub fn barrier(&mut self) {
        for version in self.history.iter_mut().filter(|version| version.stage == Stage::Flushed) {
            version.stage = Stage::Settled;
        }
    }

    /// Reads as a load does, which is never stale.
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        for (byte, at) in bytes.iter_mut().zip(address..) {
            let newest = self.versions(at).next();
            *byte = newest.map_or(0, |version| version.bytes[(at - version.range.start) as usize]);
        }
    }

    /// What a fetch may find at `address`, newest first, down to the newest that reached `floor`.
    pub fn fetchable(&self, address: u64, floor: Stage) -> Vec<Fetched> {
        let mut found = Vec::new();
        for version in self.versions(address) {
            found.push(version.content.clone());
            if version.stage >= floor {
                return found;
            }
        }
        found.push(Fetched::Trap);
        found
    }

    /// What was last written at `address`.
    pub fn newest(&self, address: u64) -> Fetched {
        self.fetchable(address, Stage::Written).swap_remove(0)
    }

    /// The writes that cover `address`, newest first.
    fn versions(&self, address: u64) -> impl Iterator<Item = &Version> {
        self.history.iter().rev().filter(move |version| version.range.contains(&address))
    }
}
