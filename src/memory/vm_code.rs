//! Blocks for the VM's own code.

use super::free_list::GRANULE;
use super::prefixes::{PREFIX, Prefix};
use super::{Block, CodeMemory};
use crate::types::address::ExecAddr;
use crate::types::error::Error;
use crate::types::id::ArenaId;

/// The end of each arena, which the VM's own code leaves to stubs. With only ±128 MiB of reach, its
/// next blocks may take all the address space that another arena could have had.
const STUB_RESERVE: u64 = 8 << 20;

/// The bytes that a block of `len` takes in an arena.
pub fn footprint(len: u64) -> u64 {
    (PREFIX + len).next_multiple_of(GRANULE)
}

impl CodeMemory {
    /// Takes a block with an empty prefix in front of it.
    pub fn allocate(&mut self, len: u64) -> Result<Block, Error> {
        let len = footprint(len);
        let whole = self.with_room(None, len, STUB_RESERVE, |memory, arena| {
            let end = memory.heap(arena).free.find(len)? + len + STUB_RESERVE;
            (end <= memory.arenas.get(arena).range().end.get()).then(|| memory.take(arena, len))?
        })?;
        let block = Block { start: whole.start + PREFIX, len: whole.len - PREFIX as u32, ..whole };
        let arena = self.arenas.get(block.arena);
        arena.prefixes.change(block.start, Prefix::Absent, Prefix::Empty);
        arena.mark_vm_code(block.range(), true);
        self.vm_bytes += len;
        Ok(block)
    }

    /// # Safety
    /// The bytes are in a block that the caller owns, and no attached call is among them.
    pub unsafe fn write_vm_code(&mut self, arena: ArenaId, at: ExecAddr, bytes: &[u8]) {
        // SAFETY: the caller vouches that no one else has them.
        unsafe { self.arenas.get(arena).edit(at..at + bytes.len() as u64) }.write(bytes);
    }

    /// # Safety
    /// The caller hands over the block, which no thread can be running or about to run.
    pub unsafe fn free_vm_code(&mut self, block: Block) {
        let arena = self.arenas.get(block.arena);
        arena.mark_vm_code(block.range(), false);
        self.vm_bytes -= footprint(block.len.into());
        // A miss may claim an empty prefix at any moment, but only we can empty one.
        if arena.prefixes.change(block.start, Prefix::Empty, Prefix::Absent) {
            self.heap_mut(block.arena).give_back(prefix_of(block.start, block.arena));
        } else {
            arena.prefixes.change(block.start, Prefix::Guarded, Prefix::Orphaned);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.free(block) };
    }

    /// # Safety
    /// The caller hands over the guard in front of `callee`, which no thread can reach.
    pub(super) unsafe fn free_guard(&mut self, id: ArenaId, callee: ExecAddr) {
        let (arena, block) = (self.arenas.get(id), prefix_of(callee, id));
        // SAFETY: the prefix is ours until its state changes.
        unsafe { arena.edit(block.range()) }.fill_with_traps();
        if !arena.prefixes.change(callee, Prefix::Guarded, Prefix::Empty) {
            arena.prefixes.change(callee, Prefix::Orphaned, Prefix::Absent);
            self.heap_mut(id).give_back(block);
        }
    }
}

fn prefix_of(callee: ExecAddr, arena: ArenaId) -> Block {
    Block { start: callee - PREFIX, len: PREFIX as u32, arena }
}
