//! The code that a family keeps in each arena it uses: miss entries, and thunks to hand out.
//!
//! It is made when a call is attached and never freed, so an invalidation needs no code memory.

use crate::memory::{ArenaId, Block, STUB_RESERVE, STUB_ROOM, Space};
use crate::runtime::state::{FamilyId, State};
use crate::stubs::key::Width;
use crate::stubs::plan::{Origin, Routine};
use crate::{Error, os};

/// Thunks are reached through pointers, so new ones need a barrier (rule 5). A batch shares one.
/// Under loom each run of a model pays for its batch.
const THUNK_BATCHES: [usize; 2] = if cfg!(picache_loom) { [2, 2] } else { [32, 2] };

#[derive(Default)]
pub struct Outpost {
    /// By `Origin`.
    miss_entries: [Option<u64>; 2],
    /// Each goes to the miss entry.
    pub thunks: Vec<u64>,
    /// The edit that a barrier must cover before a pointer to one of its thunks is given out.
    pub thunks_written: u64,
}

impl State {
    /// Takes a block for the VM's own code.
    pub fn allocate(&mut self, len: u64) -> Result<Block, Error> {
        let take = |state: &mut State, arena| state.space.take_for_vm(arena, len);
        self.with_room(None, Space::vm_footprint(len), STUB_RESERVE, take)
    }

    /// Tries to generate code in each arena in reach of `origin`, then in a new one.
    pub(crate) fn in_reach<T>(
        &mut self,
        origin: Option<u64>,
        attempt: impl Fn(&mut State, ArenaId) -> Option<T>,
    ) -> Result<T, Error> {
        self.with_room(origin, STUB_ROOM, 0, attempt)
    }

    fn with_room<T>(
        &mut self,
        origin: Option<u64>,
        len: u64,
        spare: u64,
        attempt: impl Fn(&mut State, ArenaId) -> Option<T>,
    ) -> Result<T, Error> {
        self.space.usable()?;
        if let Some(done) = self.in_existing_arenas(origin, &attempt) {
            return Ok(done);
        }
        let arena = self.space.grow(origin, len, spare)?;
        attempt(self, arena).ok_or(self.space.exhausted())
    }

    pub(crate) fn in_existing_arenas<T>(
        &mut self,
        origin: Option<u64>,
        attempt: impl Fn(&mut State, ArenaId) -> Option<T>,
    ) -> Option<T> {
        (0..self.space.arena_count())
            .map(|arena| arena as ArenaId)
            .find_map(|arena| self.space.reaches(origin, arena).then(|| attempt(self, arena))?)
    }

    /// The miss entry, if it exists or there is room to make it.
    pub(crate) fn miss_entry(
        &mut self,
        family: FamilyId,
        arena: ArenaId,
        origin: Origin,
    ) -> Option<u64> {
        let family = &mut self.families[usize::from(family)];
        let outposts = family.outposts.len().max(usize::from(arena) + 1);
        family.outposts.resize_with(outposts, Outpost::default);
        let known = &mut family.outposts[usize::from(arena)].miss_entries[origin as usize];
        if known.is_none() && !self.space.is_starved(arena) {
            let core = &family.core;
            let mut generate =
                |routine| Some(self.space.generate(arena, &core.layout, routine)?.entry);
            for width in [Width::Bits32, Width::Bits64] {
                if core.field_tails[width as usize].get().is_none() {
                    let tail = generate(Routine::FieldTail { width })?;
                    core.field_tails[width as usize].get_or_init(|| tail);
                }
            }
            let (context, trampoline) = (core.context(), os::trampoline());
            *known = generate(Routine::MissEntry { origin, context, trampoline });
        }
        *known
    }

    /// The address of an unused thunk in `arena`, and the miss entry that it goes to.
    pub(crate) fn take_thunk(&mut self, family: FamilyId, arena: ArenaId) -> Option<(u64, u64)> {
        let miss = self.miss_entry(family, arena, Origin::Register)?;
        let family = &mut self.families[usize::from(family)];
        let outpost = &mut family.outposts[usize::from(arena)];
        if outpost.thunks.is_empty() {
            let generate =
                |count| self.space.generate_thunks(arena, &family.core.layout, miss, count);
            outpost.thunks.extend(THUNK_BATCHES.into_iter().find_map(generate)?.rev());
            outpost.thunks_written = self.space.edits;
        }
        Some((outpost.thunks.pop()?, miss))
    }
}
