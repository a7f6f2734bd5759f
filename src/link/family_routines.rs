//! The routines that are freed only with their family: its miss entries, its cold stubs, its thunks
//! and its handlers' own code (rule `retiring-families`).

use std::ops::Range;

use super::routines;
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::THUNK_BYTES;
use crate::debug::routine_kind;
use crate::id::ArenaId;
use crate::memory::{Block, CodeMemory, WriteScope};
use crate::stubs::plan::Routine;

/// The blocks of code memory that one family holds until it is freed.
#[derive(Default)]
pub struct FamilyRoutines {
    blocks: Vec<Block>,
}

impl FamilyRoutines {
    /// Makes a miss entry, a cold stub or a handler's code in `arena`, and returns its address.
    /// Returns `None` if there is no room.
    pub fn generate(
        &mut self,
        memory: &mut CodeMemory,
        arena: ArenaId,
        lowering: &mut Lowering,
        routine: &Routine<'_>,
    ) -> Option<ExecAddr> {
        let code = routines::generate(memory, arena, lowering, routine)?;
        memory.register_stubs(arena);
        name(memory, code.range(), routine);
        self.blocks.push(code.block());
        Some(code.entry())
    }

    /// Makes `count` thunks in one block of `arena`, each of which goes to `miss`. Returns their
    /// addresses in order, or `None` if there is no room.
    pub fn generate_thunks(
        &mut self,
        memory: &mut CodeMemory,
        arena: ArenaId,
        lowering: &mut Lowering,
        miss: ExecAddr,
        count: usize,
    ) -> Option<Vec<ExecAddr>> {
        let block = memory.take_for_thunks(arena, (count * THUNK_BYTES) as u64)?;
        let thunks: Vec<_> =
            (0..count).map(|index| block.start + (index * THUNK_BYTES) as u64).collect();
        let routine = Routine::Thunk { miss: miss.get() };

        let arena = memory.arenas().get(arena);
        // SAFETY: the block has just been taken.
        let mut scope = unsafe { WriteScope::new(arena, block.range()) };
        for &thunk in &thunks {
            scope.install(thunk, lowering.lower(routine, thunk.get()), thunk, &routine);
        }
        drop(scope);
        arena.mark_generated(block.range());

        name(memory, block.range(), &routine);
        self.blocks.push(block);
        Some(thunks)
    }

    /// The memory that the routines take.
    pub fn bytes(&self) -> u64 {
        self.blocks.iter().map(|block| u64::from(block.len)).sum()
    }

    /// Gives all the routines' memory back.
    ///
    /// # Safety
    /// The routines were made in `memory`, and no thread can be running any of them or about to.
    pub unsafe fn free(self, memory: &mut CodeMemory) {
        for block in self.blocks {
            // SAFETY: this list was the block's only owner, and no thread can run it.
            unsafe { memory.free_routine(block) };
        }
    }
}

/// Tells the tools what kind of routine is in `code`.
fn name(memory: &mut CodeMemory, code: Range<ExecAddr>, routine: &Routine<'_>) {
    if let Some(kind) = routine_kind(routine) {
        memory.name(code, kind);
    }
}
