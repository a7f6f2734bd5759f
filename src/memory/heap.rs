//! What is free in one arena, and who may have it.

use std::ops::Range;

use super::Block;
use super::free_list::{FreeList, LINE};
use super::unwinding::Unwinding;
use crate::types::address::ExecAddr;
use crate::types::unwind_info::UnwindInfo;

/// What memory is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Generated,
    VmCode,
}

pub struct Heap {
    /// For generated code, and for the VM's unless that is kept apart.
    pub free: FreeList,
    /// The rest of the arena, if the VM's code is kept apart.
    apart: Option<FreeList>,
    /// The bytes at the end that only stubs may have.
    reserve: u64,
    pub unwinding: Unwinding,
    /// A stub did not fit and nothing was freed since, so encoding another would be wasted.
    pub is_full: bool,
}

impl Heap {
    /// Stubs have `reserve` bytes to themselves, or all if the VM's code is not expected.
    pub fn new(
        range: Range<ExecAddr>,
        page: u64,
        reserve: u64,
        (which, expects_vm_code): (UnwindInfo, bool),
    ) -> Heap {
        let list = |Range::<ExecAddr> { start, end }| FreeList::new(start.get()..end.get(), page);
        let is_split = which == UnwindInfo::All && expects_vm_code;
        let split = if is_split { range.start + (reserve / page).max(1) * page } else { range.end };
        Heap {
            free: list(range.start..split),
            apart: (split < range.end).then(|| list(split..range.end)),
            reserve: if is_split { 0 } else { reserve },
            unwinding: Unwinding::new(which, range, split),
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

    pub fn vm_floor(&self) -> u64 {
        self.unwinding.floor(self.free.top())
    }

    /// The list to take from, and the addresses in it that may be taken.
    #[inline]
    fn source(&self, purpose: Purpose) -> (&FreeList, Range<u64>) {
        if purpose == Purpose::Generated {
            return (&self.free, 0..self.free.end());
        }
        let list = self.apart.as_ref().unwrap_or(&self.free);
        (list, self.vm_floor()..list.end().saturating_sub(self.reserve))
    }

    #[inline]
    pub fn find(&self, len: u64, alignment: u64, purpose: Purpose) -> Option<u64> {
        let (list, allowed) = self.source(purpose);
        list.find(len, alignment, allowed)
    }

    pub fn has_room_at_top(&self, len: u64, purpose: Purpose) -> bool {
        let (list, allowed) = self.source(purpose);
        list.top().max(allowed.start) + len + LINE <= allowed.end
    }

    /// The block is full of traps.
    pub fn give_back(&mut self, block: Block) {
        self.list_at(block.start.get()).give_back(block.start.get(), block.len.into());
        self.is_full = false;
    }
}
