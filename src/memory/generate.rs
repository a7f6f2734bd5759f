//! Puts routines into code memory: the first half of rule 3, write the stub and then flush it.

use super::free_list::GRANULE;
use super::{ArenaId, Block, Porch, Space, porch_of};
use crate::arch::host::site::THUNK_BYTES;
use crate::os::{Mapping, PerfMap};
use crate::stubs::dispatch::Route;
use crate::stubs::plan::{Layout, Origin, Otherwise, Plan, Routine};

/// A routine in code memory, flushed and ready to be branched to.
#[derive(Clone, Copy, Debug)]
pub struct Generated {
    pub block: Block,
    pub entry: u64,
    /// The bytes of code. They start the block, or in a porch they end it.
    pub len: u16,
    pub in_porch: bool,
}

impl Generated {
    pub fn start(self) -> u64 {
        if self.in_porch { self.block.range().end - u64::from(self.len) } else { self.block.start }
    }
}

impl Space {
    pub fn is_starved(&self, arena: ArenaId) -> bool {
        self.arenas[usize::from(arena)].starved
    }

    pub fn generate(
        &mut self,
        arena: ArenaId,
        layout: &Layout,
        routine: Routine<'_>,
    ) -> Option<Generated> {
        // Length depends on address and address on length. Most stubs fit the first guess.
        let mut room = GRANULE;
        loop {
            let Some(block) = self.take(arena, room) else {
                self.arenas[usize::from(arena)].starved = true;
                return None;
            };
            let bytes = self.lowering.lower(layout, routine, block.start);
            let home = &mut self.arenas[usize::from(arena)];
            if bytes.len() > block.len as usize {
                room = bytes.len() as u64;
                home.free.give_back(block.start, block.len.into());
                continue;
            }
            let len = bytes.len() as u16;
            let generated = Generated { block, entry: block.start, len, in_porch: false };
            install(&mut home.mapping, &mut self.perf_map, generated, bytes, routine);
            self.generated_bytes += u64::from(block.len);
            self.edits += 1;
            return Some(generated);
        }
    }

    /// The arena of `callee`, if that starts one of the VM's blocks and has no guard yet.
    pub fn empty_porch(&self, callee: u64) -> Option<ArenaId> {
        self.arena_of(callee)
            .filter(|&id| self.arenas[usize::from(id)].porch(callee) == Porch::Empty)
    }

    /// Puts a one-guard `plan` in the empty porch of its callee, so that a hit takes no jump.
    pub fn generate_in_porch(
        &mut self,
        arena: ArenaId,
        layout: &Layout,
        plan: Plan<'_>,
        miss: u64,
    ) -> Option<Generated> {
        let (key, callee) = plan.sole_guard()?;
        let prefix = self.lowering.lower_prefix(layout, key, miss, callee)?;
        let len = prefix.bytes.len() as u16;
        let entry = callee - u64::from(len) + prefix.entry as u64;
        let generated = Generated { block: porch_of(callee, arena), entry, len, in_porch: true };
        let routine = Routine::Stub { plan, origin: Origin::ReturnAddress, miss };
        let mapping = &mut self.arenas[usize::from(arena)].mapping;
        install(mapping, &mut self.perf_map, generated, prefix.bytes, routine);
        self.arenas[usize::from(arena)].set_porch(callee, Porch::Guarded);
        self.edits += 1;
        Some(generated)
    }

    /// Makes `count` thunks that go to `miss`, and returns their addresses.
    pub fn generate_thunks(
        &mut self,
        arena: ArenaId,
        layout: &Layout,
        miss: u64,
        count: usize,
    ) -> Option<impl DoubleEndedIterator<Item = u64> + use<>> {
        let block = self.take(arena, (count * THUNK_BYTES) as u64)?;
        let thunks = (0..count).map(move |index| block.start + (index * THUNK_BYTES) as u64);
        let routine = Routine::Thunk { miss };
        let mapping = &mut self.arenas[usize::from(arena)].mapping;
        for thunk in thunks.clone() {
            mapping.install(thunk, self.lowering.lower(layout, routine, thunk), thunk, routine);
        }
        mapping.flush(block.start, block.len.into());
        if let Some(perf_map) = &mut self.perf_map {
            perf_map.add(block.start, block.len as usize, name(routine));
        }
        self.generated_bytes += u64::from(block.len);
        self.edits += 1;
        Some(thunks)
    }

    /// Frees a routine that no thread can be running or about to run.
    pub fn free_generated(&mut self, generated: Generated) {
        let block = generated.block;
        if !generated.in_porch {
            self.generated_bytes -= u64::from(block.len);
            return self.give_back(block);
        }
        let callee = block.range().end;
        let arena = &mut self.arenas[usize::from(block.arena)];
        if arena.set_porch(callee, Porch::Absent) == Porch::Orphaned {
            self.give_back(block);
        } else {
            arena.set_porch(callee, Porch::Empty);
            self.wipe(block);
        }
    }
}

fn install(
    mapping: &mut Mapping,
    perf_map: &mut Option<PerfMap>,
    generated: Generated,
    bytes: &[u8],
    routine: Routine<'_>,
) {
    mapping.install(generated.start(), bytes, generated.entry, routine);
    mapping.flush(generated.start(), bytes.len() as u64);
    if let Some(perf_map) = perf_map {
        perf_map.add(generated.start(), bytes.len(), name(routine));
    }
}

fn name(routine: Routine<'_>) -> &'static str {
    match routine {
        Routine::MissEntry { .. } | Routine::FieldTail { .. } => "picache::miss",
        Routine::Thunk { .. } => "picache::entry",
        Routine::Stub { plan, .. } => match plan.otherwise {
            Otherwise::Miss if plan.guards.len() == 1 => "picache::monomorphic",
            Otherwise::Miss => "picache::polymorphic",
            Otherwise::Exit(_) => "picache::bound",
            Otherwise::Megamorphic { route: Route::Vtable { .. }, .. } => "picache::vtable",
            Otherwise::Megamorphic { route: Route::Itable { .. }, .. } => "picache::itable",
            Otherwise::Megamorphic { .. } => "picache::hashed",
        },
    }
}
