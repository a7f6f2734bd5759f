//! One shard's means of making stubs. They are its own, so that they stay in one core's cache and
//! most stubs need no other lock.

use std::sync::Arc;

use super::{CodeHeap, FamilyCode, LockLinker};
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::id::ArenaId;
use crate::memory::{Generated, Run};
use crate::stubs::plan::{Origin, Plan, Routine};
use crate::stubs::table::Probe;

/// Runs start short, so that a shard with few stubs strands little memory, and double up to this.
const LONGEST_RUN: u64 = 4096;

/// What a link asks of its stub besides what it does.
#[derive(Clone, Copy)]
pub struct StubPlace {
    pub origin: Origin,
    /// The end of the branch that must reach it.
    pub from: ExecAddr,
    /// Has the link's miss entry.
    pub arena: ArenaId,
    /// A thunk leaves prefixes to branches that gain more from them.
    pub may_use_prefix: bool,
}

/// The stub that a link needs.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub plan: &'a Plan<'a>,
    pub tables: &'a [Probe],
    pub place: StubPlace,
}

/// The length of a stub that is waiting in a [`Generator`].
#[derive(Clone, Copy)]
pub struct Assembled(usize);

pub struct Generator {
    pub(super) lowering: Lowering,
    /// A copy of those of the linker's that this shard has used, by arena and origin.
    miss_entries: Vec<[Option<ExecAddr>; 2]>,
    run: Option<Run>,
    /// Made since the last reclaim without a run.
    slow_bytes: u64,
}

impl Generator {
    pub fn new(family: &FamilyCode) -> Generator {
        let lowering = Lowering::new(Arc::clone(&family.layout));
        Generator { lowering, miss_entries: Vec::new(), run: None, slow_bytes: 0 }
    }

    #[inline]
    pub(super) fn known_miss_entry(&self, arena: ArenaId, origin: Origin) -> Option<ExecAddr> {
        self.miss_entries.get(usize::from(arena.0))?[origin as usize]
    }

    pub(super) fn remember(&mut self, arena: ArenaId, origin: Origin, miss_entry: ExecAddr) {
        let index = usize::from(arena.0);
        self.miss_entries.resize(self.miss_entries.len().max(index + 1), [None; 2]);
        self.miss_entries[index][origin as usize] = Some(miss_entry);
    }

    #[inline]
    fn routine<'a>(
        &self,
        &Wanted { plan, tables, place: StubPlace { origin, arena, .. } }: &Wanted<'a>,
    ) -> Routine<'a> {
        let miss = self.known_miss_entry(arena, origin).expect("made with the link").get();
        Routine::Stub { plan: *plan, tables, origin, miss }
    }

    /// Does the slow part of making a stub, unless its arena is full.
    #[inline(always)]
    pub fn assemble(&mut self, wanted: &Wanted<'_>, linker: impl LockLinker) -> Option<Assembled> {
        let in_run = self.run.as_ref().and_then(|run| run.next_address(wanted.place.arena));
        let near = in_run.or_else(|| {
            let memory = &linker().memory;
            (!memory.is_full(wanted.place.arena)).then(|| memory.next_address(wanted.place.arena))
        })?;
        Some(Assembled(self.lowering.assemble(&self.routine(wanted), near.get())))
    }

    /// `None` if memory is full.
    #[inline(always)]
    pub fn generate(
        &mut self,
        family: &FamilyCode,
        wanted: &Wanted<'_>,
        assembled: Option<Assembled>,
        linker: impl LockLinker,
    ) -> Option<Generated> {
        self.generate_in_prefix(family, wanted, linker).or_else(|| {
            let routine = self.routine(wanted);
            let assembled = assembled.or_else(|| self.assemble(wanted, linker));
            let run =
                self.run.as_mut().filter(|run| run.next_address(wanted.place.arena).is_some());
            let in_run = run.zip(assembled).and_then(|(run, Assembled(len))| {
                run.place(&family.arenas, &mut self.lowering, len, &routine)
            });
            in_run.or_else(|| self.generate_slowly(family, wanted, assembled, &mut linker()))
        })
    }

    #[inline(always)]
    fn generate_in_prefix(
        &mut self,
        family: &FamilyCode,
        &Wanted { plan, tables, place: StubPlace { origin, from, may_use_prefix, .. } }: &Wanted<
            '_,
        >,
        linker: impl LockLinker,
    ) -> Option<Generated> {
        let (_, callee) = plan.sole_guard().filter(|_| may_use_prefix && tables.is_empty())?;
        let callee = ExecAddr::new(callee);
        let arena = family.arenas.containing(callee)?;
        if !arena.has_empty_prefix(callee) || !arena.is_in_reach(from) {
            return None;
        }
        let miss = self.miss_entry(family, arena.id(), origin, linker)?;
        arena.generate_in_prefix(
            &mut self.lowering,
            &Routine::Stub { plan: *plan, tables, origin, miss: miss.get() },
        )
    }

    /// Takes memory from the linker, and then a run for the stubs to come.
    #[cold]
    fn generate_slowly(
        &mut self,
        family: &FamilyCode,
        wanted: &Wanted<'_>,
        assembled: Option<Assembled>,
        linker: &mut CodeHeap,
    ) -> Option<Generated> {
        if let Some(run) = self.run.take() {
            linker.memory.return_run(run);
        }
        let routine = self.routine(wanted);
        let at_home = assembled.and_then(|Assembled(len)| {
            linker.memory.place(wanted.place.arena, &mut self.lowering, len, &routine)
        });
        let Some(code) = at_home else { return linker.generate_anywhere(family, self, wanted) };
        self.run = linker.memory.take_run(wanted.place.arena, self.slow_bytes.min(LONGEST_RUN));
        self.slow_bytes = (2 * self.slow_bytes + code.footprint()).min(LONGEST_RUN);
        Some(code)
    }

    /// Puts another stub in the place of `code`, unless it would not fit or would be entered elsewhere.
    ///
    /// # Safety
    /// The caller owns `code`. No thread is in it, or enters it before the next barrier.
    pub(super) unsafe fn rewrite(
        &mut self,
        family: &FamilyCode,
        code: Generated,
        origin: Origin,
        (plan, tables): (Plan<'_>, &[Probe]),
        linker: impl LockLinker,
    ) -> Option<Generated> {
        let miss = self.miss_entry(family, code.arena(), origin, linker)?.get();
        let routine = Routine::Stub { plan, tables, origin, miss };
        // SAFETY: the caller's promise is the same.
        let new =
            unsafe { family.arenas.get(code.arena()).rewrite(code, &mut self.lowering, &routine) }?;
        if family.is_profiled {
            linker().memory.name_again(code.range().start, new.range());
        }
        Some(new)
    }

    #[inline(always)]
    fn miss_entry(
        &mut self,
        family: &FamilyCode,
        arena: ArenaId,
        origin: Origin,
        linker: impl LockLinker,
    ) -> Option<ExecAddr> {
        self.known_miss_entry(arena, origin).or_else(|| {
            let CodeHeap { memory, miss_entries, .. } = &mut *linker();
            miss_entries.get_or_make(memory, family, self, arena, origin)
        })
    }

    /// Gives back the memory that it has not used.
    pub fn reclaim(&mut self, linker: impl LockLinker) {
        self.slow_bytes = 0;
        if let Some(run) = self.run.take() {
            linker().memory.return_run(run);
        }
    }
}
