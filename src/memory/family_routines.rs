//! Code that lasts as long as its family: miss entries, thunks and handlers' own.

use super::{Block, CodeMemory};
use crate::address::ExecAddr;
use crate::id::ArenaId;

/// What one family holds.
#[derive(Default)]
pub struct FamilyRoutines(Vec<Block>);

impl FamilyRoutines {
    /// Keeps the one routine or batch of thunks that `make` makes in `arena`. It returns where that starts.
    pub fn keep(
        &mut self,
        memory: &mut CodeMemory,
        arena: ArenaId,
        make: impl FnOnce(&mut CodeMemory) -> Option<ExecAddr>,
    ) -> Option<ExecAddr> {
        let before = memory.lasting_bytes;
        let start = make(memory)?;
        self.0.push(Block { start, len: (memory.lasting_bytes - before) as u32, arena });
        Some(start)
    }

    /// # Safety
    /// It is from `memory`, and no thread can be running any of it or about to.
    pub unsafe fn free(self, memory: &mut CodeMemory) {
        for block in self.0 {
            memory.tools.remove(block.start);
            memory.lasting_bytes -= u64::from(block.len);
            memory.arenas.get(block.arena).granules.unmark(block.range());
            // SAFETY: the caller's promise is the same, and the block had no other owner.
            unsafe { memory.free(block) };
        }
    }
}
