//! The routines that a family keeps in each arena that it uses: miss entries, and thunks to hand
//! out.
//!
//! A *miss entry* is where a call goes when no stub has its answer. It computes the key, and enters
//! the trampoline that calls Rust. A *thunk* is a patchable jump, for a site's entry or for a
//! branch of the VM's that cannot be patched itself. Both are freed only with their family.

use rustc_hash::FxHashMap;

use super::family_code::FamilyCode;
use super::family_routines::FamilyRoutines;
use super::generator::Generator;
use super::handler_code;
use crate::address::ExecAddr;
use crate::error::Error;
use crate::id::{ArenaId, FamilyId};
use crate::memory::CodeMemory;
use crate::os::{Host, Os, cpu};
use crate::stubs::plan::{OriginSource, Routine};
use crate::sync::{Garbage, Retired, Tick};
use crate::util::shrink::shrink_map;

/// How many thunks to make at once: the first number, or if memory is short the second. New thunks
/// need a barrier, which a batch shares (rule `barrier-before-pointer`).
const THUNK_BATCHES: [usize; 2] = if Host::IS_MODEL { [2, 2] } else { [32, 2] };

/// A thunk that no patch point has. It jumps to the family's miss entry in its arena.
#[derive(Clone, Copy)]
pub struct Thunk {
    pub start: ExecAddr,
    pub arena: ArenaId,
}

/// What one family has in one arena.
#[derive(Default)]
struct InArena {
    /// A miss entry for each [`OriginSource`], once a patch point has needed it.
    miss_entries: [Option<ExecAddr>; 2],
    spare_thunks: Vec<ExecAddr>,
    /// The tick in which the latest batch of thunks was written.
    thunks_written: Tick,
}

/// What one family has in all arenas.
#[derive(Default)]
struct OfFamily {
    by_arena: Vec<InArena>,
    /// The memory of all those routines, and of its handlers' code.
    routines: FamilyRoutines,
}

/// The miss entries and thunks of all of an engine's families.
#[derive(Default)]
pub struct MissEntries {
    all: FxHashMap<FamilyId, OfFamily>,
    /// Thunks that wait for a grace period before they are spare again.
    dropped_thunks: Retired<(FamilyId, Thunk)>,
}

impl MissEntries {
    fn in_arena(
        &mut self,
        family: FamilyId,
        arena: ArenaId,
    ) -> (&mut InArena, &mut FamilyRoutines) {
        let OfFamily { by_arena, routines } = self.all.entry(family).or_default();
        let index = usize::from(arena.0);
        if by_arena.len() <= index {
            by_arena.resize_with(index + 1, InArena::default);
        }
        (&mut by_arena[index], routines)
    }

    pub fn routines_of(&mut self, family: FamilyId) -> &mut FamilyRoutines {
        &mut self.all.entry(family).or_default().routines
    }

    /// The code memory that all families' own routines take.
    pub fn bytes(&self) -> u64 {
        self.all.values().map(|family| family.routines.bytes()).sum()
    }

    /// Forgets a family that is being freed, and hands over the memory of its routines.
    pub fn forget(&mut self, family: FamilyId) -> FamilyRoutines {
        let forgotten = self.all.remove(&family).unwrap_or_default();
        shrink_map(&mut self.all);
        forgotten.routines
    }

    /// The family's miss entry in `arena`, if it exists or there is room to make it. `generator`
    /// remembers it.
    pub fn get_or_make(
        &mut self,
        memory: &mut CodeMemory,
        family: &FamilyCode,
        generator: &mut Generator,
        arena: ArenaId,
        origin: OriginSource,
    ) -> Option<ExecAddr> {
        let (own, routines) = self.in_arena(family.id, arena);
        let known = &mut own.miss_entries[origin as usize];
        if known.is_none() && !memory.is_full(arena) {
            let lowering = &mut generator.lowering;
            handler_code::make_built_in(
                memory,
                routines,
                lowering,
                arena,
                &family.layout.handlers,
            )?;
            let routine = Routine::MissEntry {
                origin,
                context: family.context,
                trampoline: cpu::trampoline(),
            };
            *known = routines.generate(memory, arena, lowering, &routine);
        }
        let miss_entry = (*known)?;
        generator.remember_miss_entry(arena, origin, miss_entry);
        Some(miss_entry)
    }

    /// Finds or makes a miss entry that a branch at `from` can reach, and returns its arena.
    pub fn make_in_reach(
        &mut self,
        memory: &mut CodeMemory,
        family: &FamilyCode,
        generator: &mut Generator,
        from: ExecAddr,
        origin: OriginSource,
    ) -> Result<ArenaId, Error> {
        memory.in_reach(Some(from), |memory, arena| {
            self.get_or_make(memory, family, generator, arena, origin)?;
            Some(arena)
        })
    }

    /// An unused thunk that a branch at `from` can reach. With no branch, any arena will do.
    pub fn take_thunk(
        &mut self,
        memory: &mut CodeMemory,
        family: &FamilyCode,
        generator: &mut Generator,
        from: Option<ExecAddr>,
        garbage: &Garbage,
    ) -> Result<Thunk, Error> {
        memory.in_reach(from, |memory, arena| {
            let miss =
                self.get_or_make(memory, family, generator, arena, OriginSource::Register)?;
            let (own, routines) = self.in_arena(family.id, arena);
            if own.spare_thunks.is_empty() {
                let lowering = &mut generator.lowering;
                let generate =
                    |count| routines.generate_thunks(memory, arena, lowering, miss, count);
                let batch = THUNK_BATCHES.into_iter().find_map(generate)?;
                // In reverse, so that they are handed out in order of address.
                own.spare_thunks.extend(batch.into_iter().rev());
                own.thunks_written = garbage.clock.last_edit();
            }
            Some(Thunk { start: own.spare_thunks.pop()?, arena })
        })
    }

    /// The tick in which the family's latest thunks in `arena` were written.
    pub fn thunks_written(&self, family: FamilyId, arena: ArenaId) -> Tick {
        self.all[&family].by_arena[usize::from(arena.0)].thunks_written
    }

    /// Takes back a thunk that has been pointed at its miss entry again.
    pub fn retire_thunk(&mut self, family: FamilyId, thunk: Thunk, garbage: &Garbage) {
        self.dropped_thunks.push((family, thunk), 0, garbage);
    }

    /// Makes spare the thunks that were dropped before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        for (family, thunk) in self.dropped_thunks.reclaim(epoch, garbage) {
            let (own, _) = self.in_arena(family, thunk.arena);
            own.spare_thunks.push(thunk.start);
        }
    }
}
