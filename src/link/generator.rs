//! Encoding a stub, and finding it a place in code memory.
//!
//! Each shard has a generator of its own, with a *run*: a few kilobytes of free code memory that
//! only it uses. So most stubs are made without the code heap's lock, which all families share.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::family_code::FamilyCode;
use super::machine_code::MachineCode;
use super::routines::{self, Generated};
use super::shaped_stub::ShapedStub;
use super::stubs::StubPlace;
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::id::ArenaId;
use crate::memory::Run;
use crate::stubs::cold::ColdProbe;
use crate::stubs::plan::{OriginSource, Routine};

/// Runs start short, so that a shard with few stubs strands little memory, and double up to this.
const LONGEST_RUN: u64 = 4096;

/// What one shard makes its stubs with.
pub struct Generator {
    /// The backend for the host's instruction set.
    pub lowering: Lowering,
    /// The family's miss entries that this shard has used, by arena and then by [`OriginSource`].
    /// It is a copy of the code heap's list, which needs that lock.
    miss_entries: Vec<[Option<ExecAddr>; 2]>,
    /// The shard's cold stubs, which are freed with its family.
    cold_stubs: FxHashMap<(ColdProbe, ArenaId, OriginSource), ExecAddr>,
    run: Option<Run>,
    /// The length to ask for when the run is used up.
    next_run_bytes: u64,
}

impl Generator {
    pub fn new(family: &FamilyCode) -> Generator {
        Generator {
            lowering: Lowering::new(Arc::clone(&family.layout)),
            miss_entries: Vec::new(),
            cold_stubs: FxHashMap::default(),
            run: None,
            next_run_bytes: 0,
        }
    }

    /// Writes and flushes the stub, in the best place that has room: in front of its callee, in the
    /// shard's run, or in the code heap. `None` if code memory is full.
    #[inline]
    pub fn generate(
        &mut self,
        code: &MachineCode,
        family: &FamilyCode,
        stub: &ShapedStub<'_>,
        place: StubPlace,
    ) -> Option<Generated> {
        if let Some(generated) = self.generate_in_prefix(code, family, stub, place) {
            return Some(generated);
        }
        let routine = stub.routine(place.origin, self.own_miss_entry(place));
        // The encoding depends on roughly where the code will be, since a near branch is shorter.
        let Some(nearby) = self.next_address(code, place.arena) else {
            return self.generate_elsewhere(code, family, stub, place);
        };
        let len = self.lowering.assemble(&routine, nearby.get());
        if let Some(run) = &mut self.run
            && run.next_address(place.arena).is_some()
            && let Some(generated) =
                routines::place_in_run(run, &code.arenas, &mut self.lowering, len, &routine)
        {
            return Some(generated);
        }
        self.place_in_heap(code, place.arena, len, &routine)
            .or_else(|| self.generate_elsewhere(code, family, stub, place))
    }

    /// Puts a stub with one guard in its callee's *prefix*, the bytes just in front of it, so that
    /// a hit falls through into the callee with no jump. `None` unless that prefix exists and is
    /// free.
    fn generate_in_prefix(
        &mut self,
        code: &MachineCode,
        family: &FamilyCode,
        stub: &ShapedStub<'_>,
        place: StubPlace,
    ) -> Option<Generated> {
        let callee = stub.sole_callee()?;
        let arena = code.arenas.containing(callee)?;
        if !(place.may_use_prefix
            && routines::has_empty_prefix(arena, callee)
            && arena.is_in_reach(place.from))
        {
            return None;
        }
        let miss = self.miss_entry_in(code, family, arena.id(), place.origin)?;
        routines::generate_in_prefix(arena, &mut self.lowering, &stub.routine(place.origin, miss))
    }

    /// About where the next stub in `arena` will go. `None` if the arena is full.
    fn next_address(&self, code: &MachineCode, arena: ArenaId) -> Option<ExecAddr> {
        if let Some(address) = self.run.as_ref().and_then(|run| run.next_address(arena)) {
            return Some(address);
        }
        let memory = &code.heap.lock().memory;
        if memory.is_full(arena) { None } else { Some(memory.next_address(arena)) }
    }

    /// Places the `len` bytes that have been assembled in the code heap, and takes a new run for
    /// the stubs to come.
    #[cold]
    fn place_in_heap(
        &mut self,
        code: &MachineCode,
        arena: ArenaId,
        len: usize,
        routine: &Routine<'_>,
    ) -> Option<Generated> {
        let memory = &mut code.heap.lock().memory;
        if let Some(run) = self.run.take() {
            memory.return_run(run);
        }
        let generated = routines::place(memory, arena, &mut self.lowering, len, routine)?;
        self.run = memory.take_run(arena, self.next_run_bytes);
        self.next_run_bytes = (2 * self.next_run_bytes + generated.footprint()).min(LONGEST_RUN);
        Some(generated)
    }

    /// Makes the stub for a patch point whose own arena is full.
    #[cold]
    fn generate_elsewhere(
        &mut self,
        code: &MachineCode,
        family: &FamilyCode,
        stub: &ShapedStub<'_>,
        place: StubPlace,
    ) -> Option<Generated> {
        let mut heap = code.heap.lock();
        if let Some(run) = self.run.take() {
            heap.memory.return_run(run);
        }
        heap.generate_in_any_arena(family, self, stub, place)
    }

    /// Gives back the code memory that the shard has not used.
    pub fn return_run(&mut self, code: &MachineCode) {
        self.next_run_bytes = 0;
        if let Some(run) = self.run.take() {
            code.heap.lock().memory.return_run(run);
        }
    }

    /// The cold stub of one of the shard's tables, for a patch point at `place`. It is made if need
    /// be. `None` if there is no room for it.
    pub fn cold_stub(
        &mut self,
        code: &MachineCode,
        family: &FamilyCode,
        table: ColdProbe,
        place: StubPlace,
    ) -> Option<ExecAddr> {
        let StubPlace { arena, origin, .. } = place;
        if let Some(&known) = self.cold_stubs.get(&(table, arena, origin)) {
            return Some(known);
        }
        let routine = Routine::ColdStub { table, origin, miss: self.own_miss_entry(place).get() };
        let heap = &mut *code.heap.lock();
        if heap.memory.is_full(arena) {
            return None;
        }
        let routines = heap.miss_entries.routines_of(family.id);
        let made = routines.generate(&mut heap.memory, arena, &mut self.lowering, &routine)?;
        self.cold_stubs.insert((table, arena, origin), made);
        Some(made)
    }

    /// The miss entry of the patch point at `place`, which was made when that was attached.
    #[inline]
    pub fn own_miss_entry(&self, place: StubPlace) -> ExecAddr {
        self.known_miss_entry(place.arena, place.origin).expect("made with the patch point")
    }

    /// The family's miss entry in `arena`, which is made if need be. `None` if there is no room for
    /// it.
    #[inline]
    pub fn miss_entry_in(
        &mut self,
        code: &MachineCode,
        family: &FamilyCode,
        arena: ArenaId,
        origin: OriginSource,
    ) -> Option<ExecAddr> {
        self.known_miss_entry(arena, origin).or_else(|| {
            let heap = &mut *code.heap.lock();
            heap.miss_entries.get_or_make(&mut heap.memory, family, self, arena, origin)
        })
    }

    #[inline]
    fn known_miss_entry(&self, arena: ArenaId, origin: OriginSource) -> Option<ExecAddr> {
        self.miss_entries.get(usize::from(arena.0))?[origin as usize]
    }

    pub fn remember_miss_entry(
        &mut self,
        arena: ArenaId,
        origin: OriginSource,
        miss_entry: ExecAddr,
    ) {
        let index = usize::from(arena.0);
        if self.miss_entries.len() <= index {
            self.miss_entries.resize(index + 1, [None; 2]);
        }
        self.miss_entries[index][origin as usize] = Some(miss_entry);
    }
}
