//! Code memory: arenas within branch range of their users, under one budget.

mod arena;
mod arena_size;
mod arena_space;
mod family_routines;
mod free_list;
mod granules;
mod page_set;
mod patch_check;
mod prefixes;
mod routines;
mod scope;
mod tools;
mod vm_code;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use arena::MAX_ARENAS;
pub use arena::{Arena, Arenas};
use arena_size::{ArenaSize, Counted, Demand};
use arena_space::{ArenaSpace, Purpose};
pub use family_routines::FamilyRoutines;
use free_list::FreeList;
pub use routines::{Generated, Run};
pub use scope::WriteScope;
pub use vm_code::Spacing;
pub use writer::{CodeWriter, Patch};

use crate::address::ExecAddr;
use crate::debug::{Tools, ToolsForking, UnwindInfo, Unwinding};
use crate::error::Error;
use crate::id::ArenaId;
use crate::observe::Stats;
use crate::os::{CodeMapping, Host, HostOptions, MappingInUse, Os};
use crate::sync::Garbage;

/// Any two addresses in an arena are within branch range of each other, on every ISA.
pub const MAX_CODE_BYTES: u64 = 64 << 20;
/// Blocks start and end on multiples of this.
const GRANULE: u64 = 16;
/// The length of a cache line.
const LINE: u64 = 64;
/// Enough for most stubs, together with the miss entries of a new arena.
const STUB_ROOM: u64 = 4096;
/// Fewer bytes than this of free pages are not worth system calls, and are soon used again.
const TRIM_BYTES: u64 = 1 << 20;

/// What the OS carries across a fork.
#[derive(Default)]
pub struct Forking {
    host: <Host as Os>::Forking,
    tools: ToolsForking,
}

/// Memory taken from an arena.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub start: ExecAddr,
    pub len: u32,
    pub arena: ArenaId,
}

impl Block {
    pub fn range(self) -> Range<ExecAddr> {
        self.start..self.start + self.len.into()
    }
}

fn addresses(range: Range<u64>) -> Range<ExecAddr> {
    ExecAddr::new(range.start)..ExecAddr::new(range.end)
}

/// Why an arena did not give a block.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shortage {
    /// The arena or the budget has no room, and will have none until something is freed.
    Full,
    /// The system refused memory, and may not next time. `last_os_error` says how.
    Refused,
}

pub struct CodeMemory {
    host: Option<Host>,
    /// Why no more code can be made. There may be a host, and arenas, all the same.
    refusal: Option<Error>,
    /// The cause of the last [`Shortage::Refused`]. Attempts to generate code return only an
    /// `Option`, so it waits here for whoever reports their failure.
    last_os_error: Option<Error>,
    heaps: Vec<ArenaSpace>,
    arenas: Arc<Arenas>,
    /// `None` for an engine that never tries to map an arena.
    _counted: Option<Counted>,
    garbage: Arc<Garbage>,
    budget: usize,
    unwind_info: UnwindInfo,
    committed_bytes: u64,
    vm_bytes: u64,
    /// Of miss entries and thunks.
    lasting_bytes: u64,
    tools: Tools,
}

impl CodeMemory {
    /// Maps the first arena and proves that patches work. If not, `usable` says why.
    pub fn new(
        host: Result<Host, Error>,
        options: HostOptions,
        unwind_info: UnwindInfo,
        budget: usize,
        garbage: Arc<Garbage>,
    ) -> CodeMemory {
        let mut memory = CodeMemory::empty(host, budget, garbage);
        memory._counted = Some(Counted::new());
        if Unwinding::is_wanted(unwind_info) {
            memory.unwind_info = unwind_info;
        }
        let first = memory.grow(None, 1, Purpose::Generated);
        if let Err(error) = first.and_then(|arena| memory.check_patching(arena, options)) {
            memory.refusal = Some(error);
        }
        memory
    }

    /// With no arena.
    pub fn empty(host: Result<Host, Error>, budget: usize, garbage: Arc<Garbage>) -> CodeMemory {
        CodeMemory {
            refusal: host.as_ref().err().cloned(),
            host: host.ok(),
            last_os_error: None,
            heaps: Vec::new(),
            arenas: Arc::new(Arenas::new()),
            _counted: None,
            garbage,
            budget,
            unwind_info: UnwindInfo::None,
            committed_bytes: 0,
            vm_bytes: 0,
            lasting_bytes: 0,
            tools: Tools::default(),
        }
    }

    fn host(&self) -> Result<&Host, Error> {
        match (&self.host, &self.refusal) {
            (Some(host), None) => Ok(host),
            (_, refusal) => Err(refusal.clone().expect("a host or a reason")),
        }
    }

    pub fn usable(&self) -> Result<(), Error> {
        self.host().map(drop)
    }

    pub fn arenas(&self) -> &Arc<Arenas> {
        &self.arenas
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.stub_bytes += self.lasting_bytes;
        stats.code_bytes += self.vm_bytes;
        stats.committed_bytes += self.committed_bytes;
    }

    fn exhausted(&self) -> Error {
        Error::BudgetExhausted { budget: self.budget }
    }

    /// The error for an attempt that has just found no memory.
    fn shortage_error(&mut self) -> Error {
        self.last_os_error.take().unwrap_or(self.exhausted())
    }

    #[inline]
    fn heap(&self, arena: ArenaId) -> &ArenaSpace {
        &self.heaps[usize::from(arena.0)]
    }

    fn heap_mut(&mut self, arena: ArenaId) -> &mut ArenaSpace {
        &mut self.heaps[usize::from(arena.0)]
    }

    fn ids(&self) -> impl Iterator<Item = ArenaId> + use<> {
        (0..self.heaps.len()).map(|index| ArenaId(index as u8))
    }

    /// With no branch, any arena will do.
    fn reaches(&self, from: Option<ExecAddr>, arena: ArenaId) -> bool {
        from.is_none_or(|from| self.arenas.get(arena).is_in_reach(from))
    }

    /// Tries to generate code in each arena in reach of `from`, then in a new one.
    pub fn in_reach<T>(
        &mut self,
        from: Option<ExecAddr>,
        attempt: impl FnMut(&mut CodeMemory, ArenaId) -> Option<T>,
    ) -> Result<T, Error> {
        self.with_room(from, STUB_ROOM, Purpose::Generated, attempt)
    }

    pub fn in_existing_arenas<T>(
        &mut self,
        from: Option<ExecAddr>,
        mut attempt: impl FnMut(&mut CodeMemory, ArenaId) -> Option<T>,
    ) -> Option<T> {
        self.ids().find_map(|arena| self.reaches(from, arena).then(|| attempt(self, arena))?)
    }

    fn with_room<T>(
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
        // An arena had room, so another would not help.
        if let Some(error) = self.last_os_error.take() {
            return Err(error);
        }
        let arena = self.grow(from, len, purpose)?;
        attempt(self, arena).ok_or_else(|| self.shortage_error())
    }

    /// Adds an arena for `len` bytes that did not fit any in reach.
    #[cold]
    fn grow(
        &mut self,
        from: Option<ExecAddr>,
        len: u64,
        purpose: Purpose,
    ) -> Result<ArenaId, Error> {
        let host = self.host()?;
        let page = host.page_size();
        let budget = self.budget as u64;
        // If an arena in reach still has room, it was the budget that said no.
        let has_room =
            |arena| self.reaches(from, arena) && self.heap(arena).has_room_at_top(len, purpose);
        if self.committed_bytes + len.next_multiple_of(page) > budget || self.ids().any(has_room) {
            return Err(self.exhausted());
        }
        let index = self.heaps.len();
        Error::check_range("the number of arenas", index as u64 + 1, 0..=MAX_ARENAS as u64)?;

        let in_reach = self.ids().filter(|&arena| self.reaches(from, arena));
        let bytes_in_reach = in_reach.map(|arena| self.arenas.get(arena).size()).sum();
        let size = ArenaSize::choose(&Demand { len, purpose, from, bytes_in_reach }, budget, page);
        let mapping = host.map(size.needed, size.wanted, size.placement)?;
        let id = ArenaId(index as u8);
        let Range { start, end } = mapping.range();
        self.arenas.add(Arena::new(id, mapping, Arc::clone(&self.garbage)));

        let reserve = size.stub_reserve(end - start);
        let expects_vm_code = purpose == Purpose::VmCode || index == 0;
        self.heaps.push(match self.unwind_info {
            UnwindInfo::None => ArenaSpace::mixed(start..end, page, reserve),
            UnwindInfo::All if expects_vm_code => ArenaSpace::registered(start..end, page, reserve),
            // It was mapped for stubs, so they have all of it.
            UnwindInfo::All => ArenaSpace::registered(start..end, page, end - start),
        });
        Ok(id)
    }

    /// Takes at least `len` bytes, full of traps.
    fn take(&mut self, arena: ArenaId, len: u64, alignment: u64) -> Result<Block, Shortage> {
        self.take_for(arena, len, alignment, Purpose::Generated)
    }

    fn take_for(
        &mut self,
        arena: ArenaId,
        len: u64,
        alignment: u64,
        purpose: Purpose,
    ) -> Result<Block, Shortage> {
        self.host().map_err(|_| Shortage::Full)?;
        let heap = &mut self.heaps[usize::from(arena.0)];
        let len = len.next_multiple_of(GRANULE);
        let (list, limit) = heap.source(purpose);
        let request = free_list::Request { len, alignment, limit };
        let mut start = list.find(request).ok_or(Shortage::Full)?;
        let mut fresh: u64 =
            list.missing_pages(start..start + len).map(|pages| pages.end - pages.start).sum();
        if self.committed_bytes + fresh > self.budget as u64 {
            start = list.find_resident(request).ok_or(Shortage::Full)?;
            fresh = 0;
        }
        let free = heap.list_at(start);
        if fresh > 0 {
            let arena = self.arenas.get(arena);
            // Before any page is touched, so that a refusal leaves them all absent.
            for pages in free.missing_pages(start..start + len).map(addresses) {
                if let Err(error) = arena.prepare(pages) {
                    self.last_os_error = Some(error);
                    return Err(Shortage::Refused);
                }
            }
            for pages in free.missing_pages(start..start + len).map(addresses) {
                // SAFETY: no part of an absent page has been handed out.
                unsafe { arena.edit(pages) }.fill_with_traps();
            }
            self.committed_bytes += fresh;
        }
        free.take(start..start + len);
        let start = ExecAddr::new(start);
        Ok(Block { start, len: len as u32, arena })
    }

    /// # Safety
    /// The caller hands over the block, which no thread can be running or about to run.
    unsafe fn free(&mut self, block: Block) {
        // SAFETY: the block is now ours alone.
        unsafe { self.arenas.get(block.arena).edit(block.range()) }.fill_with_traps();
        self.heap_mut(block.arena).give_back(block);
    }

    fn idle_bytes(&self) -> u64 {
        self.heaps.iter().flat_map(ArenaSpace::lists).map(FreeList::idle_bytes).sum()
    }

    fn budget_left(&self) -> u64 {
        self.budget as u64 - self.committed_bytes
    }

    /// Gives back the free pages if they are many, or more than the budget has left.
    pub fn trim(&mut self) {
        if self.idle_bytes() >= TRIM_BYTES.min(self.budget_left()) {
            self.release_free_pages();
        }
        // A shorter stub may fit where the last did not.
        self.heaps.iter_mut().for_each(|heap| heap.is_full = false);
    }

    /// Gives them back only if the budget will then have `len` bytes, so a refusal changes nothing.
    fn release_for(&mut self, len: u64) -> bool {
        let Ok(page) = self.host().map(Host::page_size) else { return false };
        len.next_multiple_of(page) <= self.budget_left() + self.idle_bytes()
            && self.release_free_pages()
    }

    /// Returns every free page to the system, and to the budget. False if none went.
    #[cold]
    fn release_free_pages(&mut self) -> bool {
        let before = self.committed_bytes;
        let heaps = self.ids().zip(&mut self.heaps);
        let lists = heaps.flat_map(|(id, heap)| heap.lists_mut().map(move |free| (id, free)));
        for (id, free) in lists.filter(|(_, free)| free.idle_bytes() > 0) {
            let arena = self.arenas.get(id);
            // SAFETY: the pages are free, and only we could hand them out.
            self.committed_bytes -= free.release_idle_pages(|pages| unsafe {
                arena.granules.release(addresses(pages.clone()));
                arena.mapping().discard(addresses(pages))
            });
        }
        let has_more_room = self.committed_bytes < before;
        self.heaps.iter_mut().for_each(|heap| heap.is_full &= !has_more_room);
        has_more_room
    }

    fn forking<T>(&mut self, step: impl FnOnce(&mut Host, &[MappingInUse<'_>]) -> T) -> Option<T> {
        let in_use = |(id, heap): (ArenaId, &ArenaSpace)| {
            let pages = heap.lists().flat_map(FreeList::resident_pages).map(addresses);
            MappingInUse { mapping: self.arenas.get(id).mapping(), resident: pages.collect() }
        };
        let mappings: Vec<_> = self.ids().zip(&self.heaps).map(in_use).collect();
        Some(step(self.host.as_mut()?, &mappings))
    }

    /// This and the two after it are called with every lock held, so no scope is open.
    pub fn before_fork(&mut self) -> Forking {
        let tools = self.tools.before_fork();
        let host = self.forking(|host, mappings| host.before_fork(mappings)).unwrap_or_default();
        Forking { host, tools }
    }

    pub fn after_fork_in_parent(&mut self) {
        self.forking(|host, mappings| host.after_fork_in_parent(mappings));
    }

    pub fn after_fork_in_child(&mut self, carried: Forking) {
        let adopted =
            self.forking(|host, mappings| host.after_fork_in_child(mappings, carried.host));
        self.tools.after_fork_in_child(carried.tools);
        if let Some(Err(error)) = adopted {
            self.refusal = Some(error);
        }
    }
}
