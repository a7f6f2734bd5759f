//! Code memory: where generated code and the VM's own code go. It deals in addresses and bytes, and
//! leaves the making of instructions to `link`.
//!
//! An engine's memory is a few *arenas*. Each is one mapping, small enough for a branch to cross,
//! and placed within branch range of the calls that use it. Memory is taken from an arena in
//! *blocks*. A page counts against the engine's *budget* while it is *resident*, and free bytes in
//! such a page hold traps.
//!
//! | file | its job |
//! |---|---|
//! | `code_memory` | [`CodeMemory`], the way in: it chooses an arena or maps one, under the code heap's lock |
//! | `arena` | what any thread may know of an arena with no lock |
//! | `arena_size` | how large a new arena is, and where it goes |
//! | `arena_space` | taking and freeing blocks in one arena |
//! | `free_list`, `page_set`, `budget` | the accounts of what is free, and of what is resident |
//! | `run` | free memory that a shard fills with no lock |
//! | `vm_code`, `prefixes` | the VM's blocks, and the room for a guard in front of each |
//! | `granules` | the bytes that tell a signal handler where generated code is |
//! | `scope` | the write scope, through which all code is changed |
//! | `writer`, `protection` | changing code in the VM's own memory; a ready way to do so |

mod arena;
mod arena_size;
mod arena_space;
mod budget;
mod code_memory;
mod free_list;
mod granules;
mod page_set;
mod prefixes;
#[cfg(machine_code)]
mod protection;
mod run;
mod scope;
mod vm_code;
mod writer;

use std::ops::Range;

pub use arena::{Arena, Arenas};
pub use code_memory::CodeMemory;
pub use prefixes::{BlockPrefix, PrefixState};
pub use run::{HALF_LINE, Run, routine_footprint};
pub use scope::WriteScope;
pub use vm_code::Spacing;
pub use writer::{CodeWriter, Patch};

use crate::address::ExecAddr;
use crate::id::ArenaId;

/// The longest block that the VM may ask for. An arena that holds one is still small enough for a
/// branch to cross, on every ISA.
pub const MAX_CODE_BYTES: u64 = 64 << 20;
/// The unit of allocation: blocks start and end on multiples of this.
pub const GRANULE: u64 = 16;
/// The length of a cache line.
const LINE: u64 = 64;

/// A piece of memory that has been taken from an arena.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub start: ExecAddr,
    pub len: u32,
    pub arena: ArenaId,
}

impl Block {
    pub fn range(self) -> Range<ExecAddr> {
        self.start..self.start + self.len.into()
    }

    /// Keeps the first `len` bytes, which are whole granules, and returns the rest.
    pub fn split_off(&mut self, len: u32) -> Block {
        let rest = Block { start: self.start + len.into(), len: self.len - len, arena: self.arena };
        self.len = len;
        rest
    }
}
