//! All of one engine's code memory: which arena serves a request, and when another is mapped.

use std::ops::Range;
use std::sync::Arc;

use super::arena::{Arena, Arenas, MAX_ARENAS};
use super::arena_size::{ArenaSize, CountedEngine, Demand};
use super::arena_space::{ArenaSpace, Purpose, Shortage};
use super::budget::Budget;
use super::run::Run;
use super::scope::WriteScope;
use super::vm_code::{self, Spacing};
use super::writer::CodeWriter;
use super::{Block, GRANULE, LINE};
use crate::address::ExecAddr;
use crate::debug::{ToolOptions, Tools, ToolsForking, UnwindInfo, Unwinding};
use crate::error::Error;
use crate::id::ArenaId;
use crate::observe::Stats;
use crate::os::{Host, MappingInUse, Os};
use crate::stubs::slot::OpenedSlot;
use crate::sync::Garbage;

/// The least that an arena which is mapped for generated code must hold. It is enough for most
/// stubs, together with the arena's miss entries.
const STUB_ROOM: u64 = 4096;
/// How many bytes of idle pages make it worth giving them back. Fewer are not worth the system
/// calls, and are soon used again.
const TRIM_BYTES: u64 = 1 << 20;
/// How much of the budget must be left for a shard to be given a run. With less, other shards would
/// be refused memory that the run left unused.
const BUDGET_FOR_RUNS: u64 = 64 << 10;

/// An engine's arenas, what is free in them, and the tools that are told what is there.
///
/// It belongs to the code heap, so a `&mut CodeMemory` is proof that the code heap's lock is held.
pub struct CodeMemory {
    /// The operating system, unless it refused to allow patching.
    host: Option<Host>,
    /// Why no more code can be made, if none can. There may be a host, and arenas, all the same.
    refusal: Option<Error>,
    /// How the system last refused memory. An attempt to place code returns only an `Option`, so
    /// the error waits here for whoever reports that the attempt failed.
    last_os_error: Option<Error>,
    /// The tools that know of routines here. They are dropped before the memory that they describe.
    tools: Tools,
    /// The free memory of each arena, by the arena's id.
    spaces: Vec<ArenaSpace>,
    arenas: Arc<Arenas>,
    budget: Budget,
    /// The memory that the VM's blocks take, with their prefixes.
    vm_bytes: u64,
    /// Whether the code of each arena is registered with the unwinder.
    registers_code: bool,
    /// The engine's place in the count that arenas are sized by.
    _counted: CountedEngine,
    garbage: Arc<Garbage>,
}

/// What a forked child needs in order to rebuild a [`CodeMemory`].
#[derive(Default)]
pub struct Forking {
    host: <Host as Os>::Forking,
    tools: ToolsForking,
}

// Opening code memory, and asking about it as a whole.
impl CodeMemory {
    /// Maps the first arena. If that fails, or `host` is an error, [`usable`](Self::usable) says
    /// why.
    pub fn new(
        host: Result<Host, Error>,
        unwind_info: UnwindInfo,
        budget: usize,
        garbage: Arc<Garbage>,
    ) -> CodeMemory {
        let mut memory = CodeMemory {
            refusal: host.as_ref().err().cloned(),
            host: host.ok(),
            last_os_error: None,
            tools: Tools::default(),
            spaces: Vec::new(),
            arenas: Arc::new(Arenas::new()),
            budget: Budget::new(budget),
            vm_bytes: 0,
            registers_code: Unwinding::is_wanted(unwind_info),
            _counted: CountedEngine::new(),
            garbage,
        };
        if let Err(error) = memory.add_arena(None, 1, Purpose::Generated) {
            memory.refuse(error);
        }
        memory
    }

    /// Opens the profilers and debuggers that `options` asks for, unless there is no host.
    pub fn open_tools(&mut self, options: &ToolOptions) -> Result<(), Error> {
        if self.host.is_some() {
            self.tools = Tools::open(options)?;
        }
        Ok(())
    }

    /// Makes every later request for memory fail with `error`.
    pub fn refuse(&mut self, error: Error) {
        self.refusal = Some(error);
    }

    /// Succeeds if code can be made, and otherwise says why not.
    pub fn usable(&self) -> Result<(), Error> {
        self.usable_host().map(drop)
    }

    fn usable_host(&self) -> Result<&Host, Error> {
        match &self.refusal {
            Some(error) => Err(error.clone()),
            None => Ok(self.host.as_ref().expect("a host, since there is no refusal")),
        }
    }

    pub fn arenas(&self) -> &Arc<Arenas> {
        &self.arenas
    }

    pub fn arena_count(&self) -> usize {
        self.spaces.len()
    }

    /// Whether an eighth of the budget is left, so that a stub which is given up can be made again.
    pub fn has_room_to_spare(&self) -> bool {
        self.budget.left() >= self.budget.limit() / 8
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.code_bytes += self.vm_bytes;
        stats.committed_bytes += self.budget.spent();
    }

    fn space(&self, arena: ArenaId) -> &ArenaSpace {
        &self.spaces[usize::from(arena.0)]
    }

    fn space_mut(&mut self, arena: ArenaId) -> &mut ArenaSpace {
        &mut self.spaces[usize::from(arena.0)]
    }
}

// Choosing an arena.
impl CodeMemory {
    /// Calls `attempt` for each arena that a branch at `from` can reach, until it succeeds. If it
    /// never does, maps a new arena in reach and tries that. With no `from`, any arena will do.
    pub fn in_reach<T>(
        &mut self,
        from: Option<ExecAddr>,
        attempt: impl FnMut(&mut CodeMemory, ArenaId) -> Option<T>,
    ) -> Result<T, Error> {
        self.in_any_arena(from, STUB_ROOM, Purpose::Generated, attempt)
    }

    /// As [`in_reach`](Self::in_reach), but maps no arena.
    pub fn in_existing_arenas<T>(
        &mut self,
        from: Option<ExecAddr>,
        mut attempt: impl FnMut(&mut CodeMemory, ArenaId) -> Option<T>,
    ) -> Option<T> {
        for index in 0..self.spaces.len() {
            let arena = ArenaId(index as u8);
            if reaches(from, self.space(arena))
                && let Some(done) = attempt(self, arena)
            {
                return Some(done);
            }
        }
        None
    }

    /// As [`in_reach`](Self::in_reach), where a new arena must have `len` bytes for `purpose`.
    fn in_any_arena<T>(
        &mut self,
        from: Option<ExecAddr>,
        len: u64,
        purpose: Purpose,
        mut attempt: impl FnMut(&mut CodeMemory, ArenaId) -> Option<T>,
    ) -> Result<T, Error> {
        self.usable()?;
        self.last_os_error = None;
        if let Some(done) = self.in_existing_arenas(from, &mut attempt) {
            return Ok(done);
        }
        // If an arena had room and the system refused the pages, another arena would not help.
        if let Some(error) = self.last_os_error.take() {
            return Err(error);
        }
        let arena = self.add_arena(from, len, purpose)?;
        attempt(self, arena).ok_or_else(|| self.shortage_error())
    }

    /// The error for an attempt that has just found no memory: the system's, or else the budget's.
    pub fn shortage_error(&mut self) -> Error {
        self.last_os_error.take().unwrap_or(self.budget.exhausted())
    }

    /// Maps an arena for `len` bytes that did not fit any arena in reach of `from`.
    #[cold]
    fn add_arena(
        &mut self,
        from: Option<ExecAddr>,
        len: u64,
        purpose: Purpose,
    ) -> Result<ArenaId, Error> {
        let host = self.usable_host()?;
        let page_size = host.page_size();
        let in_reach = || self.spaces.iter().filter(|space| reaches(from, space));
        // If an arena in reach still has room, it was the budget that said no.
        if len.next_multiple_of(page_size) > self.budget.left()
            || in_reach().any(|space| space.has_room_at_top(len, purpose))
        {
            return Err(self.budget.exhausted());
        }
        let index = self.spaces.len();
        Error::check_range("the number of arenas", index as u64 + 1, 0..=MAX_ARENAS as u64)?;

        let bytes_in_reach = in_reach().map(|space| space.arena.size()).sum();
        let demand = Demand { len, purpose, from, bytes_in_reach };
        let size = ArenaSize::choose(&demand, self.budget.limit(), page_size);
        let mapping = host.map(size.needed, size.wanted, size.placement)?;
        let id = ArenaId(index as u8);
        let arena = Arc::new(Arena::new(id, mapping, Arc::clone(&self.garbage)));
        self.arenas.add(Arc::clone(&arena));

        let reserve = size.stub_reserve(arena.size());
        let space = if self.registers_code {
            // The first arena serves everything. A later one that was mapped for stubs is all
            // theirs.
            let expects_vm_code = purpose == Purpose::VmCode || index == 0;
            let stub_bytes = if expects_vm_code { reserve } else { arena.size() };
            ArenaSpace::registered(arena, page_size, stub_bytes)
        } else {
            ArenaSpace::mixed(arena, page_size, reserve)
        };
        self.spaces.push(space);
        Ok(id)
    }

    /// Takes at least `len` bytes from `arena`, full of traps.
    fn take(
        &mut self,
        arena: ArenaId,
        len: u64,
        alignment: u64,
        purpose: Purpose,
    ) -> Result<Block, Shortage> {
        if self.refusal.is_some() {
            return Err(Shortage::Full);
        }
        let space = &mut self.spaces[usize::from(arena.0)];
        let outcome = space.take(len, alignment, purpose, &mut self.budget);
        if let Err(Shortage::Refused(error)) = &outcome {
            self.last_os_error = Some(error.clone());
        }
        outcome
    }
}

/// Whether a branch at `from` can go anywhere in an arena. With no branch, any arena will do.
fn reaches(from: Option<ExecAddr>, space: &ArenaSpace) -> bool {
    from.is_none_or(|from| space.arena.is_in_reach(from))
}

// Memory for generated code.
impl CodeMemory {
    /// Whether a routine did not fit `arena`, and nothing has been freed since.
    pub fn is_full(&self, arena: ArenaId) -> bool {
        self.space(arena).is_full
    }

    /// About where the arena's next routine will go.
    pub fn next_address(&self, arena: ArenaId) -> ExecAddr {
        self.space(arena).top()
    }

    /// Takes a block for a routine with this [footprint](super::routine_footprint).
    pub fn take_for_routine(&mut self, arena: ArenaId, footprint: u64) -> Option<Block> {
        let outcome = self.take(arena, footprint, footprint.min(LINE), Purpose::Generated);
        if let Err(Shortage::Full) = outcome {
            self.space_mut(arena).is_full = true;
        }
        outcome.ok()
    }

    /// Takes a block for a batch of thunks. A failure does not mark the arena full, since a smaller
    /// batch may fit.
    pub fn take_for_thunks(&mut self, arena: ArenaId, len: u64) -> Option<Block> {
        self.take(arena, len, GRANULE, Purpose::Generated).ok()
    }

    /// Gives back a block in which nothing has been written.
    pub fn return_unused(&mut self, block: Block) {
        self.space_mut(block.arena).give_back(block.range());
    }

    /// Takes a run of up to `most` bytes, if some resident memory is free and the budget is not
    /// tight.
    pub fn take_run(&mut self, arena: ArenaId, most: u64) -> Option<Run> {
        if self.budget.left() < BUDGET_FOR_RUNS {
            return None;
        }
        self.space_mut(arena).take_run(most)
    }

    /// Gives back what is left of a run.
    pub fn return_run(&mut self, run: Run) {
        if run.unused.len > 0 {
            self.return_unused(run.unused);
        }
    }

    /// Tells the unwinder of the arena's generated code, if the engine does that and has not yet.
    pub fn register_stubs(&mut self, arena: ArenaId) {
        if let Some(unwinding) = &mut self.space_mut(arena).unwinding {
            unwinding.register_stubs();
        }
    }

    /// Tells the tools, if there are any, that the routine in `code` is called `name`.
    pub fn name(&mut self, code: Range<ExecAddr>, name: &str) {
        if !self.tools.is_empty() {
            let mut bytes = vec![0; (code.end - code.start) as usize];
            self.arenas.containing(code.start).expect("code of ours").read(code.start, &mut bytes);
            self.tools.add(code.start, &bytes, name);
        }
    }

    /// Tells the tools that the routine which started at `old` has been rewritten as `code`.
    pub fn name_again(&mut self, old: ExecAddr, code: Range<ExecAddr>) {
        if let Some(name) = self.tools.remove(old) {
            self.name(code, &name);
        }
    }

    /// Frees the block of a routine, or of a batch of thunks.
    ///
    /// # Safety
    /// The caller hands over the block, which no thread can be running or about to run.
    pub unsafe fn free_routine(&mut self, block: Block) {
        self.tools.remove(block.start);
        let space = self.space_mut(block.arena);
        space.arena.granules.unmark(block.range());
        // SAFETY: the block has been handed over, and no thread can run it.
        unsafe { space.free(block.range()) };
    }

    /// Frees a guard that is in the prefix of one of the VM's blocks.
    ///
    /// # Safety
    /// The caller hands over the guard, which no thread can be running or about to run.
    pub unsafe fn free_guard(&mut self, arena: ArenaId, guard: Range<ExecAddr>) {
        self.tools.remove(guard.start);
        // SAFETY: the guard has been handed over, and no thread can run it.
        unsafe { vm_code::free_guard(self.space_mut(arena), guard) };
    }
}

// The VM's code, in our memory or its own.
impl CodeMemory {
    /// Takes a block for the VM's code, with an empty prefix in front of it.
    pub fn allocate(&mut self, len: u64, spacing: Spacing) -> Result<Block, Error> {
        let footprint = spacing.footprint(len);
        let take = |memory: &mut CodeMemory| {
            memory.in_any_arena(None, footprint, Purpose::VmCode, |memory, arena| {
                memory.take(arena, footprint, spacing.alignment, Purpose::VmCode).ok()
            })
        };
        let whole = match take(self) {
            // Idle pages that were too few to trim may be all that the budget lacks.
            Err(Error::BudgetExhausted { .. }) if self.make_room_for(footprint) => take(self)?,
            outcome => outcome?,
        };
        self.vm_bytes += footprint;
        Ok(vm_code::split_off_prefix(self.space_mut(whole.arena), whole, spacing))
    }

    /// Frees a block that [`allocate`](Self::allocate) returned.
    ///
    /// # Safety
    /// The caller hands over the block, which no thread can be running or about to run.
    pub unsafe fn free_vm_code(&mut self, block: Block) {
        let space = self.space_mut(block.arena);
        let prefix_len = vm_code::give_up_prefix(space, block.start);
        // SAFETY: the block has been handed over, and no thread can run it.
        unsafe { space.free(block.range()) };
        self.vm_bytes -= prefix_len + u64::from(block.len);
    }

    /// Writes and flushes `bytes` of the VM's code: through `writer`, or with none in an arena.
    ///
    /// # Safety
    /// The bytes at `at` are mapped and readable, and no other thread runs, reads or writes them
    /// meanwhile.
    pub unsafe fn write(&mut self, writer: Option<&CodeWriter>, at: ExecAddr, bytes: &[u8]) {
        if let Some(writer) = writer {
            // SAFETY: the bytes are mapped and readable, and `&mut self` keeps other writers out.
            unsafe { writer.write_bytes(at, bytes, &self.garbage.clock) };
        } else if !bytes.is_empty() {
            let arena = self.arenas.containing(at).expect("bytes in our memory");
            // SAFETY: no other thread uses the bytes.
            unsafe { WriteScope::new(arena, at..at + bytes.len() as u64) }.write(bytes);
        }
    }

    /// Stores and flushes a patch: through `writer`, or with none in an arena.
    ///
    /// # Safety
    /// The four bytes at `at` belong to a patch point. They are mapped and readable, and
    /// no other thread writes them meanwhile.
    pub unsafe fn patch(&mut self, writer: Option<&CodeWriter>, at: ExecAddr, patch: u32) {
        if let Some(writer) = writer {
            // SAFETY: the bytes are mapped and readable, and `&mut self` keeps other writers out.
            unsafe { writer.write_at_once(at, &patch.to_ne_bytes(), &self.garbage.clock) };
        } else {
            let arena = self.arenas.containing(at).expect("a patch point in our memory");
            // SAFETY: the bytes are a patch point's, and no other thread writes them.
            unsafe { arena.patch(at, patch) };
        }
    }

    /// As [`patch`](Self::patch), for the `bytes` of a gate, which may have `opened` a slot.
    ///
    /// # Safety
    /// The bytes at `at` belong to a gate, and are four or lie in one aligned word. They are mapped
    /// and readable, and no other thread writes them meanwhile.
    pub unsafe fn store_gate(
        &mut self,
        writer: Option<&CodeWriter>,
        at: ExecAddr,
        bytes: &[u8],
        opened: Option<OpenedSlot<'_>>,
    ) {
        if let Some(writer) = writer {
            // SAFETY: the bytes are mapped and readable, and `&mut self` keeps other writers out.
            unsafe { writer.write_at_once(at, bytes, &self.garbage.clock) };
        } else {
            let arena = self.arenas.containing(at).expect("a gate in our memory");
            // SAFETY: the bytes are a gate's, and no other thread writes them.
            unsafe { WriteScope::new(arena, at..at + bytes.len() as u64) }
                .store_gate(bytes, opened);
        }
    }
}

// Giving idle pages back to the system.
impl CodeMemory {
    /// Gives back the idle pages if they are many, or more than the budget has left.
    pub fn trim(&mut self) {
        if self.idle_bytes() >= TRIM_BYTES.min(self.budget.left()) {
            self.release_idle_pages();
        }
        // A shorter stub may fit where the last did not.
        self.forget_fullness();
    }

    /// Gives back the idle pages, but only if the budget could then afford `len` bytes, so that a
    /// request which must fail changes nothing. Returns whether any page went back.
    fn make_room_for(&mut self, len: u64) -> bool {
        let Ok(host) = self.usable_host() else { return false };
        if len.next_multiple_of(host.page_size()) > self.budget.left() + self.idle_bytes() {
            return false;
        }
        let has_released = self.release_idle_pages();
        if has_released {
            self.forget_fullness();
        }
        has_released
    }

    /// Gives back every idle page that the system will take. Returns whether it took any.
    #[cold]
    fn release_idle_pages(&mut self) -> bool {
        let before = self.budget.spent();
        for space in &mut self.spaces {
            space.release_idle_pages(&mut self.budget);
        }
        self.budget.spent() < before
    }

    /// The size of the pages that are resident but wholly free.
    fn idle_bytes(&self) -> u64 {
        self.spaces.iter().map(ArenaSpace::idle_bytes).sum()
    }

    /// Lets routines be tried in every arena again.
    fn forget_fullness(&mut self) {
        for space in &mut self.spaces {
            space.is_full = false;
        }
    }
}

// Forking (rule `two-mappings`). Every lock is held throughout, so no write scope is open.
impl CodeMemory {
    /// Saves what the child will need in order to have code memory of its own.
    pub fn before_fork(&mut self) -> Forking {
        let Some(host) = &self.host else { return Forking::default() };
        Forking { tools: self.tools.before_fork(), host: host.before_fork(&self.mappings_in_use()) }
    }

    pub fn after_fork_in_parent(&mut self) {
        if let Some(host) = &self.host {
            host.after_fork_in_parent(&self.mappings_in_use());
        }
    }

    /// Gives the child its own copy of the code. If that fails, the child can make no more.
    pub fn after_fork_in_child(&mut self, carried: Forking) {
        let Some(host) = &self.host else { return };
        if let Err(error) = host.after_fork_in_child(&self.mappings_in_use(), carried.host) {
            self.refuse(error);
        }
        // The tools come last, since `perf` forgets what it knew of addresses that are mapped
        // again.
        self.tools.after_fork_in_child(carried.tools);
    }

    fn mappings_in_use(&self) -> Vec<MappingInUse<'_>> {
        self.spaces.iter().map(ArenaSpace::mapping_in_use).collect()
    }
}
