//! The code that a family keeps in each arena it uses: miss entries, and thunks to hand out.
//!
//! It is made when a call is attached and freed only with its family, so an invalidation needs no code memory.

use rustc_hash::FxHashMap;

use super::generator::Generator;
use super::{FamilyCode, handler_code};
use crate::address::ExecAddr;
use crate::id::{ArenaId, FamilyId};
use crate::memory::{CodeMemory, FamilyRoutines};
use crate::os::{Host, Os};
use crate::stubs::plan::{Origin, Routine};
use crate::sync::{Garbage, Retired, Tick};
use crate::util::shrink::shrink_map;

/// Thunks are reached through pointers, so new ones need a barrier (rule `barrier-before-pointer`). A batch shares one.
const THUNK_BATCHES: [usize; 2] = if Host::IS_MODEL { [2, 2] } else { [32, 2] };

#[derive(Default)]
struct InArena {
    /// By `Origin`.
    miss_entries: [Option<ExecAddr>; 2],
    /// Each goes to the miss entry.
    spare_thunks: Vec<ExecAddr>,
    /// A barrier must cover this before a pointer to one of the thunks is given out.
    thunks_written: Tick,
}

#[derive(Default)]
struct OfFamily {
    by_arena: Vec<InArena>,
    code: FamilyRoutines,
}

#[derive(Default)]
pub struct MissEntries {
    all: FxHashMap<FamilyId, OfFamily>,
    dropped_thunks: Retired<(FamilyId, ArenaId, ExecAddr)>,
}

impl MissEntries {
    fn in_arena(
        &mut self,
        family: FamilyId,
        arena: ArenaId,
    ) -> (&mut InArena, &mut FamilyRoutines) {
        let (OfFamily { by_arena, code }, index) =
            (self.all.entry(family).or_default(), usize::from(arena.0));
        by_arena.resize_with(by_arena.len().max(index + 1), InArena::default);
        (&mut by_arena[index], code)
    }

    pub fn code_of(&mut self, family: FamilyId) -> &mut FamilyRoutines {
        &mut self.all.entry(family).or_default().code
    }

    /// Hands over the family's code. Its dropped thunks have been reclaimed.
    pub fn forget(&mut self, family: FamilyId) -> FamilyRoutines {
        let forgotten = self.all.remove(&family).unwrap_or_default();
        shrink_map(&mut self.all);
        forgotten.code
    }

    /// The miss entry, if it exists or there is room to make it. The shard then knows it.
    pub fn get_or_make(
        &mut self,
        memory: &mut CodeMemory,
        family: &FamilyCode,
        generator: &mut Generator,
        arena: ArenaId,
        origin: Origin,
    ) -> Option<ExecAddr> {
        let (own, code) = self.in_arena(family.id, arena);
        let known = &mut own.miss_entries[origin as usize];
        if known.is_none() && !memory.is_full(arena) {
            handler_code::make_built_in(memory, code, family, &mut generator.lowering, arena)?;
            let (context, trampoline) = (family.context, Host::trampoline().get());
            let routine = Routine::MissEntry { origin, context, trampoline };
            *known = code.keep(memory, arena, |it| {
                it.generate_for_good(arena, &mut generator.lowering, &routine)
            });
        }
        known.inspect(|&entry| generator.remember(arena, origin, entry))
    }

    /// An unused thunk in `arena`. It goes to the miss entry there.
    pub fn take_thunk(
        &mut self,
        memory: &mut CodeMemory,
        family: &FamilyCode,
        generator: &mut Generator,
        arena: ArenaId,
        garbage: &Garbage,
    ) -> Option<ExecAddr> {
        let miss = self.get_or_make(memory, family, generator, arena, Origin::Register)?;
        let ((own, code), lowering) = (self.in_arena(family.id, arena), &mut generator.lowering);
        if own.spare_thunks.is_empty() {
            code.keep(memory, arena, |memory| {
                let generate = |count| memory.generate_thunks(arena, lowering, miss, count);
                own.spare_thunks.extend(THUNK_BATCHES.into_iter().find_map(generate)?.rev());
                own.spare_thunks.last().copied()
            })?;
            own.thunks_written = garbage.clock.last_edit();
        }
        own.spare_thunks.pop()
    }

    pub fn thunks_written(&self, family: FamilyId, arena: ArenaId) -> Tick {
        self.all[&family].by_arena[usize::from(arena.0)].thunks_written
    }

    pub fn retire_thunk(&mut self, family: FamilyId, arena: ArenaId, at: ExecAddr, to: &Garbage) {
        self.dropped_thunks.push((family, arena, at), 0, to);
    }

    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        for (family, arena, thunk) in self.dropped_thunks.reclaim(epoch, garbage) {
            self.in_arena(family, arena).0.spare_thunks.push(thunk);
        }
    }
}
