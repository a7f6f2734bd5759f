//! What is free in one arena, and who may have it.

use std::ops::Range;

use super::Block;
use super::LINE;
use super::free_list::FreeList;
use crate::address::ExecAddr;
use crate::debug::Unwinding;

/// What memory is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Generated,
    VmCode,
}

pub struct ArenaSpace {
    /// For generated code, and for the VM's unless that is kept apart.
    pub free: FreeList,
    /// The rest of the arena, if the VM's code is kept apart.
    apart: Option<FreeList>,
    /// The VM's blocks end no higher. The rest of their list is left to stubs.
    vm_limit: u64,
    /// `None` unless the arena's code is registered with the unwinder.
    pub unwinding: Option<Unwinding>,
    /// A stub did not fit and nothing was freed since, so encoding another would be wasted.
    pub is_full: bool,
}

impl ArenaSpace {
    /// An arena in which stubs and the VM's blocks are mixed. Only stubs may have the last `reserve`
    /// bytes.
    pub fn mixed(range: Range<ExecAddr>, page: u64, reserve: u64) -> ArenaSpace {
        ArenaSpace {
            vm_limit: range.end.get().saturating_sub(reserve),
            free: FreeList::new(range.start.get()..range.end.get(), page),
            apart: None,
            unwinding: None,
            is_full: false,
        }
    }

    /// An arena whose code is registered with the unwinder. Stubs have its first `stub_bytes`, as
    /// whole pages and at least one, and the VM's blocks have the rest.
    pub fn registered(range: Range<ExecAddr>, page: u64, stub_bytes: u64) -> ArenaSpace {
        let split = range.end.min(range.start + (stub_bytes / page).max(1) * page);
        let apart = (split < range.end).then(|| FreeList::new(split.get()..range.end.get(), page));
        ArenaSpace {
            vm_limit: apart.as_ref().map_or(range.start.get(), FreeList::end),
            free: FreeList::new(range.start.get()..split.get(), page),
            apart,
            unwinding: Some(Unwinding::new(range.start..split)),
            is_full: false,
        }
    }

    /// In order of address.
    pub fn lists(&self) -> impl Iterator<Item = &FreeList> {
        [&self.free].into_iter().chain(&self.apart)
    }

    pub fn lists_mut(&mut self) -> impl Iterator<Item = &mut FreeList> {
        [&mut self.free].into_iter().chain(&mut self.apart)
    }

    #[inline]
    pub fn list_at(&mut self, address: u64) -> &mut FreeList {
        self.apart.as_mut().filter(|_| address >= self.free.end()).unwrap_or(&mut self.free)
    }

    /// The list to take from, and the address at or below which a block must end.
    #[inline]
    pub fn source(&self, purpose: Purpose) -> (&FreeList, u64) {
        match purpose {
            Purpose::Generated => (&self.free, self.free.end()),
            Purpose::VmCode => (self.apart.as_ref().unwrap_or(&self.free), self.vm_limit),
        }
    }

    pub fn has_room_at_top(&self, len: u64, purpose: Purpose) -> bool {
        let (list, limit) = self.source(purpose);
        list.top().start + len + LINE <= limit
    }

    /// The block is full of traps.
    pub fn give_back(&mut self, block: Block) {
        self.list_at(block.start.get()).give_back(block.start.get()..block.range().end.get());
        self.is_full = false;
    }
}
