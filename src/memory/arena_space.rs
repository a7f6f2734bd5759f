//! Taking and freeing blocks in one arena, and the coming and going of its pages.

use std::ops::Range;
use std::sync::Arc;

use super::arena::Arena;
use super::budget::Budget;
use super::free_list::{FreeList, Request};
use super::run::{HALF_LINE, Run};
use super::scope::WriteScope;
use super::{Block, GRANULE, LINE};
use crate::address::ExecAddr;
use crate::debug::Unwinding;
use crate::error::Error;
use crate::os::{CodeMapping, MappingInUse};

/// What a block is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Code that the engine makes.
    Generated,
    /// The VM's own code.
    VmCode,
}

/// Why an arena did not give a block.
pub enum Shortage {
    /// The arena or the budget has no room, and will have none until something is freed.
    Full,
    /// The system refused memory, and may not do so next time.
    Refused(Error),
}

/// The free memory of one arena. The code heap's lock guards it.
pub struct ArenaSpace {
    pub arena: Arc<Arena>,
    /// The list for generated code. It serves the VM's code too, unless that has its own.
    main_list: FreeList,
    /// The list for the rest of the arena, if the VM's code is kept apart for the unwinder's sake.
    vm_list: Option<FreeList>,
    /// The address at or below which the VM's blocks must end. Only generated code may go above it.
    vm_limit: u64,
    /// What the unwinder has been told, if the engine registers its code.
    pub unwinding: Option<Unwinding>,
    /// Whether a routine did not fit and nothing has been freed since. Encoding another for this
    /// arena would then be wasted work.
    pub is_full: bool,
}

impl ArenaSpace {
    /// An arena in which generated code and the VM's blocks are mixed. Only generated code may have
    /// the last `reserve` bytes.
    pub fn mixed(arena: Arc<Arena>, page_size: u64, reserve: u64) -> ArenaSpace {
        let all = numbers(arena.range());
        ArenaSpace {
            arena,
            vm_limit: all.end.saturating_sub(reserve),
            main_list: FreeList::new(all, page_size),
            vm_list: None,
            unwinding: None,
            is_full: false,
        }
    }

    /// An arena whose code is registered with the unwinder. Generated code has its first
    /// `stub_bytes`, as whole pages and at least one, and the VM's blocks have the rest.
    pub fn registered(arena: Arc<Arena>, page_size: u64, stub_bytes: u64) -> ArenaSpace {
        let all = numbers(arena.range());
        let stub_pages = (stub_bytes / page_size).max(1);
        let split = all.end.min(all.start + stub_pages * page_size);
        let mut space = ArenaSpace {
            arena,
            main_list: FreeList::new(all.start..split, page_size),
            vm_list: None,
            vm_limit: all.start,
            unwinding: Some(Unwinding::new(addresses(all.start..split))),
            is_full: false,
        };
        if split < all.end {
            space.vm_list = Some(FreeList::new(split..all.end, page_size));
            space.vm_limit = all.end;
        }
        space
    }

    /// Takes a block of at least `len` bytes, full of traps.
    pub fn take(
        &mut self,
        len: u64,
        alignment: u64,
        purpose: Purpose,
        budget: &mut Budget,
    ) -> Result<Block, Shortage> {
        let len = len.next_multiple_of(GRANULE);
        let request = Request { len, alignment, limit: self.limit_for(purpose) };
        let list = self.list_for(purpose);

        let mut start = list.find(request).ok_or(Shortage::Full)?;
        let missing: Vec<_> = list.missing_pages(start..start + len).map(addresses).collect();
        let cost = missing.iter().map(|pages| pages.end - pages.start).sum();
        if cost <= budget.left() {
            self.make_resident(&missing).map_err(Shortage::Refused)?;
            budget.spend(cost);
        } else {
            start = list.find_resident(request).ok_or(Shortage::Full)?;
        }
        self.list_at(start).take(start..start + len);
        Ok(Block { start: ExecAddr::new(start), len: len as u32, arena: self.arena.id() })
    }

    /// Gets the `missing` pages from the system, and fills them with traps.
    fn make_resident(&self, missing: &[Range<ExecAddr>]) -> Result<(), Error> {
        // All that can fail comes first, so that a refusal leaves no page touched and uncounted.
        for pages in missing {
            self.arena.mapping.prepare_up_to(pages.end)?;
            self.arena.granules.map_bytes_for(pages.clone())?;
        }
        for pages in missing {
            // SAFETY: no part of a page that is not resident has been handed out.
            unsafe { WriteScope::new(&self.arena, pages.clone()) }.fill_with_traps();
        }
        Ok(())
    }

    /// Takes a run of up to `most` bytes. It comes only from resident pages, so it costs the budget
    /// nothing.
    pub fn take_run(&mut self, most: u64) -> Option<Run> {
        let free = self.main_list.find_for_run()?;
        let start = free.start.next_multiple_of(LINE);
        let len = most.min(free.end.saturating_sub(start)) / HALF_LINE * HALF_LINE;
        if len == 0 {
            return None;
        }
        self.main_list.take(start..start + len);
        let unused = Block { start: ExecAddr::new(start), len: len as u32, arena: self.arena.id() };
        Some(Run { unused })
    }

    /// Makes `block` free again. It must be full of traps already.
    pub fn give_back(&mut self, block: Range<ExecAddr>) {
        self.list_at(block.start.get()).give_back(numbers(block));
        self.is_full = false;
    }

    /// Fills `block` with traps, and makes it free again.
    ///
    /// # Safety
    /// The caller hands over the block, which no thread can be running or about to run.
    pub unsafe fn free(&mut self, block: Range<ExecAddr>) {
        // SAFETY: the block has been handed over, so no other thread uses it.
        unsafe { WriteScope::new(&self.arena, block.clone()) }.fill_with_traps();
        self.give_back(block);
    }

    /// Gives each page that is resident but wholly free back to the system, and to the budget.
    pub fn release_idle_pages(&mut self, budget: &mut Budget) {
        let arena = &self.arena;
        let discard = |pages: Range<u64>| {
            let pages = addresses(pages);
            // SAFETY: the pages are free, and stay so while we have the free lists. `make_resident`
            // fills them with traps before they are handed out again.
            unsafe {
                arena.granules.release_bytes_for(pages.clone());
                arena.mapping.discard(pages)
            }
        };
        budget.refund(self.main_list.release_idle_pages(discard));
        if let Some(vm_list) = &mut self.vm_list {
            budget.refund(vm_list.release_idle_pages(discard));
        }
    }

    /// The size of the pages that are resident but wholly free.
    pub fn idle_bytes(&self) -> u64 {
        self.lists().map(FreeList::idle_bytes).sum()
    }

    /// The mapping and its resident pages, for a fork to copy.
    pub fn mapping_in_use(&self) -> MappingInUse<'_> {
        let resident = self.lists().flat_map(FreeList::resident_pages).map(addresses).collect();
        MappingInUse { mapping: &self.arena.mapping, resident }
    }

    /// The address just above the highest block in the part that generated code uses.
    pub fn top(&self) -> ExecAddr {
        ExecAddr::new(self.main_list.top().start)
    }

    /// Whether `len` bytes at any alignment would fit above the highest block, if the budget
    /// allowed.
    pub fn has_room_at_top(&self, len: u64, purpose: Purpose) -> bool {
        self.list_for(purpose).top().start + len + LINE <= self.limit_for(purpose)
    }

    /// The free lists, in order of address.
    fn lists(&self) -> impl Iterator<Item = &FreeList> {
        std::iter::once(&self.main_list).chain(&self.vm_list)
    }

    /// The list that `address` belongs to.
    fn list_at(&mut self, address: u64) -> &mut FreeList {
        match &mut self.vm_list {
            Some(vm_list) if address >= self.main_list.end() => vm_list,
            _ => &mut self.main_list,
        }
    }

    /// The list from which a block for `purpose` is taken.
    fn list_for(&self, purpose: Purpose) -> &FreeList {
        match (purpose, &self.vm_list) {
            (Purpose::VmCode, Some(vm_list)) => vm_list,
            _ => &self.main_list,
        }
    }

    /// The address at or below which a block for `purpose` must end.
    fn limit_for(&self, purpose: Purpose) -> u64 {
        match purpose {
            Purpose::Generated => self.main_list.end(),
            Purpose::VmCode => self.vm_limit,
        }
    }
}

/// Converts a range from the plain numbers that a free list counts in.
fn addresses(range: Range<u64>) -> Range<ExecAddr> {
    ExecAddr::new(range.start)..ExecAddr::new(range.end)
}

/// Converts a range to the plain numbers that a free list counts in.
fn numbers(range: Range<ExecAddr>) -> Range<u64> {
    range.start.get()..range.end.get()
}
