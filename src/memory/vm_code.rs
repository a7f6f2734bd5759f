//! Blocks for the VM's own code.

use super::arena_space::Purpose;
use super::prefixes::Prefix;
use super::{Block, CodeMemory};
use super::{GRANULE, LINE};
use crate::address::ExecAddr;
use crate::error::Error;
use crate::id::ArenaId;

/// How a block and the prefix in front of it are laid out.
#[derive(Clone, Copy)]
pub struct Spacing {
    prefix: u8,
    /// Of the prefix.
    alignment: u64,
}

impl Spacing {
    /// Any guard that is worth having fits, and shares a cache line with the callee's start.
    pub const ROOMY: Spacing = Spacing { prefix: 32, alignment: LINE };
    pub const PACKED: Spacing = Spacing { prefix: 16, alignment: GRANULE };

    /// The bytes that a block of `len` takes in an arena.
    pub(super) fn footprint(self, len: u64) -> u64 {
        u64::from(self.prefix) + len.next_multiple_of(self.prefix.into())
    }
}

impl CodeMemory {
    /// Takes a block with an empty prefix in front of it.
    pub fn allocate(&mut self, len: u64, spacing: Spacing) -> Result<Block, Error> {
        let (len, Spacing { prefix, alignment }) = (spacing.footprint(len), spacing);
        let take = |memory: &mut CodeMemory| {
            memory.with_room(None, len, Purpose::VmCode, |memory, arena| {
                memory.take_for(arena, len, alignment, Purpose::VmCode).ok()
            })
        };
        let whole = match take(self) {
            // Free pages too few to have been trimmed may be all that the budget lacks.
            Err(Error::BudgetExhausted { .. }) if self.release_for(len) => take(self),
            outcome => outcome,
        }?;
        let block = Block {
            start: whole.start + prefix.into(),
            len: whole.len - u32::from(prefix),
            ..whole
        };
        if let Some(unwinding) = &mut self.heap_mut(block.arena).unwinding {
            unwinding.register_prefix(whole.start..block.start);
        }
        self.arenas.get(block.arena).granules.add_prefix(block.start, prefix);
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
        let (granules, callee) = (&self.arenas.get(block.arena).granules, block.start);
        let (_, len) = granules.prefix(callee);
        self.vm_bytes -= u64::from(len) + u64::from(block.len);
        // A miss may claim an empty prefix at any moment, but only we can empty one.
        if granules.change_prefix(callee, len, Prefix::Empty, Prefix::Absent) {
            self.free_prefix(prefix_of(callee, len, block.arena));
        } else if let (Prefix::Guarded(guard), _) = granules.prefix(callee) {
            granules.change_prefix(callee, len, Prefix::Guarded(guard), Prefix::Orphaned(guard));
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.free(block) };
    }

    /// # Safety
    /// The caller hands over the `guard` bytes in front of `callee`, which no thread can reach.
    pub(super) unsafe fn free_guard(&mut self, id: ArenaId, callee: ExecAddr, guard: u8) {
        let arena = self.arenas.get(id);
        let (_, len) = arena.granules.prefix(callee);
        let block = prefix_of(callee, len, id);
        // SAFETY: the prefix is ours until its state changes.
        unsafe { arena.edit(block.range()) }.fill_with_traps();
        if !arena.granules.change_prefix(callee, len, Prefix::Guarded(guard), Prefix::Empty) {
            arena.granules.change_prefix(callee, len, Prefix::Orphaned(guard), Prefix::Absent);
            self.free_prefix(block);
        }
    }

    /// It is full of traps.
    fn free_prefix(&mut self, prefix: Block) {
        let heap = self.heap_mut(prefix.arena);
        if let Some(unwinding) = &mut heap.unwinding {
            unwinding.withdraw_prefix(prefix.range().end);
        }
        heap.give_back(prefix);
    }
}

fn prefix_of(callee: ExecAddr, len: u8, arena: ArenaId) -> Block {
    Block { start: callee - u64::from(len), len: len.into(), arena }
}
