//! What the engine-wide lock of machine code guards. Most misses do not need it.

use std::sync::Arc;

use super::family_code::FamilyCode;
use super::gates::Gates;
use super::generator::Generator;
use super::handler_code;
use super::miss_entries::MissEntries;
use super::routines::{self, Generated};
use super::shaped_stub::ShapedStub;
use super::stubs::StubPlace;
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::REACH;
use crate::error::Error;
use crate::memory::{Block, CodeMemory};
use crate::stubs::handlers::HandlerCode;
use crate::stubs::program::CheckedProgram;
use crate::sync::{Garbage, Retired, Tick};

/// Free code memory, and the records of what has a fixed place in it.
pub struct CodeHeap {
    pub memory: CodeMemory,
    pub miss_entries: MissEntries,
    pub gates: Gates,
    /// Blocks of the VM's code that wait for a grace period.
    pub dropped_blocks: Retired<Block>,
    /// Patch points near which no arena could be mapped since the last reclaim. Their calls miss
    /// again and again, and must not ask the operating system each time.
    no_room_near: Vec<ExecAddr>,
}

impl CodeHeap {
    pub fn new(memory: CodeMemory) -> CodeHeap {
        CodeHeap {
            memory,
            miss_entries: MissEntries::default(),
            gates: Gates::default(),
            dropped_blocks: Retired::default(),
            no_room_near: Vec::new(),
        }
    }

    /// Makes a stub in any arena that its patch point can reach, or in a new one. It is for a patch
    /// point whose own arena is full.
    pub fn generate_in_any_arena(
        &mut self,
        family: &FamilyCode,
        generator: &mut Generator,
        stub: &ShapedStub<'_>,
        place: StubPlace,
    ) -> Option<Generated> {
        let generate = |memory: &mut CodeMemory, arena| {
            if memory.is_full(arena) {
                return None;
            }
            let miss =
                self.miss_entries.get_or_make(memory, family, generator, arena, place.origin)?;
            let routine = stub.routine(place.origin, miss);
            routines::generate(memory, arena, &mut generator.lowering, &routine)
        };
        if self.no_room_near.iter().any(|near| near.distance(place.from) < REACH / 2) {
            return self.memory.in_existing_arenas(Some(place.from), generate);
        }
        let code = self.memory.in_reach(Some(place.from), generate).ok();
        if code.is_none() {
            self.no_room_near.push(place.from);
        }
        code
    }

    /// Makes a new handler's own code. An engine or a family that has no machine code needs none.
    pub fn make_handler(
        &mut self,
        family: &FamilyCode,
        program: &CheckedProgram,
    ) -> Result<HandlerCode, Error> {
        let code = HandlerCode::default();
        if self.memory.usable().is_err() || family.check_arguments().is_err() {
            return Ok(code);
        }
        handler_code::check_arguments(program, &family.layout.registers)?;
        let mut lowering = Lowering::new(Arc::clone(&family.layout));
        let routines = self.miss_entries.routines_of(family.id);
        self.memory.in_reach(None, |memory, arena| {
            handler_code::make(memory, routines, &mut lowering, arena, program, &code)
        })?;
        Ok(code)
    }

    /// Frees the thunks and the blocks that were dropped before `epoch` was taken. Returns the size
    /// of those blocks.
    ///
    /// # Safety
    /// A grace period has passed since `epoch` was taken.
    pub unsafe fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> usize {
        self.miss_entries.reclaim(epoch, garbage);
        let mut freed_bytes = 0;
        for block in self.dropped_blocks.reclaim(epoch, garbage) {
            freed_bytes += block.len as usize;
            // SAFETY: it was dropped before the epoch, so no thread is in it or will enter it.
            unsafe { self.memory.free_vm_code(block) };
        }
        self.memory.trim();
        self.no_room_near.clear();
        freed_bytes
    }
}
