//! Code memory as instruction fetch sees it.
//!
//! Every version of every address is kept, outside loom's atomics, which would give a fetch the
//! ordering of a load. A fetch may find any version at or above a floor.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::rc::Rc;

use super::FIRST_MAPPING;
use crate::stubs::plan::{
    CachedCase, Counter, InlineCase, OperandSource, Origin, Otherwise, Plan, Routine,
};
use crate::stubs::table::Probe;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// Never used, or freed.
    Trap,
    VmCode,
    /// The mutable word of a branch.
    Word(u32),
    Routine {
        entry: u64,
        program: Rc<Program>,
    },
}

/// A [`Routine`] that owns its plan.
#[derive(Debug, PartialEq, Eq)]
pub enum Program {
    Stub(Stub),
    MissEntry { origin: Origin, context: u64 },
    Handler(OperandSource),
    Slot(Option<InlineCase>),
    Thunk,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Stub {
    pub cases: Vec<CachedCase>,
    pub tables: Vec<Probe>,
    pub otherwise: Otherwise,
    pub remainder: Option<Counter>,
    pub miss: u64,
    /// That of its miss entry, which leads to the family's layout.
    pub context: u64,
}

impl Program {
    pub fn new(routine: Routine<'_>, memory: &Memory) -> Program {
        match routine {
            Routine::Stub { plan: Plan { cases, otherwise, remainder }, tables, miss, .. } => {
                let Some(&Program::MissEntry { context, .. }) = memory.newest(miss).program(miss)
                else {
                    panic!("a stub misses to {miss:#x}, which is no miss entry")
                };
                Program::Stub(Stub {
                    cases: cases.into(),
                    tables: tables.into(),
                    otherwise,
                    remainder,
                    miss,
                    context,
                })
            }
            Routine::MissEntry { origin, context, .. } => Program::MissEntry { origin, context },
            Routine::Handler { source, .. } => Program::Handler(source),
            Routine::Slot { case, .. } => Program::Slot(case),
            Routine::Thunk { .. } => Program::Thunk,
        }
    }
}

impl Content {
    /// The routine that a jump to `address` starts, if this is one.
    pub fn program(&self, address: u64) -> Option<&Program> {
        match self {
            Content::Routine { entry, program } if *entry == address => Some(program),
            _ => None,
        }
    }
}

/// How far a write has got towards other cores. Each stage is the floor for some kind of fetch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Written,
    /// Enough for code that is reached through a patched branch (rule `barrier-before-pointer`).
    Flushed,
    /// A barrier followed the flush. Words need this, and so does code reached through a pointer.
    Settled,
}

struct Version {
    range: Range<u64>,
    bytes: Vec<u8>,
    content: Content,
    stage: Stage,
}

pub struct Memory {
    pub mapped: Range<u64>,
    /// Oldest first.
    history: Vec<Version>,
}

impl Memory {
    pub fn new() -> Memory {
        Memory { mapped: FIRST_MAPPING..FIRST_MAPPING, history: Vec::new() }
    }

    pub fn write(&mut self, address: u64, bytes: &[u8], content: Content) {
        let range = address..address + bytes.len() as u64;
        self.history.push(Version { range, bytes: bytes.into(), content, stage: Stage::Written });
    }

    pub fn store_patch(&mut self, address: u64, word: u32) {
        self.write(address, &word.to_le_bytes(), Content::Word(word));
    }

    /// A write counts as flushed only if all of it is.
    pub fn flush(&mut self, range: Range<u64>) {
        for version in &mut self.history {
            if range.start <= version.range.start && version.range.end <= range.end {
                version.stage = version.stage.max(Stage::Flushed);
            }
        }
    }

    pub fn barrier(&mut self) {
        for version in self.history.iter_mut().filter(|version| version.stage == Stage::Flushed) {
            version.stage = Stage::Settled;
        }
    }

    /// Reads as a load does, which is never stale.
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        for (byte, at) in bytes.iter_mut().zip(address..) {
            let newest = self.versions(at).next();
            *byte = newest.map_or(0, |it| it.bytes[(at - it.range.start) as usize]);
        }
    }

    /// What a fetch may find at `address`, newest first, down to the newest that reached `floor`.
    pub fn fetchable(&self, address: u64, floor: Stage) -> Vec<Content> {
        let mut found = Vec::new();
        for version in self.versions(address) {
            found.push(version.content.clone());
            if version.stage >= floor {
                return found;
            }
        }
        found.push(Content::Trap);
        found
    }

    pub fn newest(&self, address: u64) -> Content {
        self.fetchable(address, Stage::Written).swap_remove(0)
    }

    fn versions(&self, address: u64) -> impl Iterator<Item = &Version> {
        self.history.iter().rev().filter(move |version| version.range.contains(&address))
    }
}
