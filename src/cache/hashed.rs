//! A hash table that machine code and lookups read with no lock, and one writer edits.
//!
//! A slot is one pointer to an immutable record, and a reader trusts only a record whose key it
//! has compared. So the writer may move records about: the worst a reader suffers is a needless
//! miss. What the writer unlinks comes back as [`Unlinked`], to be dropped after a grace period.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use memoffset::offset_of;

use crate::os::{Host, Os};
use crate::stubs::action::{Exit, ExitKind};
use crate::stubs::dispatch::{HASHED_SLOT_BYTES, HashedLayout, first_slot};
use crate::sync::{AtomicPtr, Ordering};

pub const LAYOUT: HashedLayout = HashedLayout {
    table_multiplier: offset_of!(Header, multiplier) as u16,
    table_mask: offset_of!(Header, mask) as u16,
    table_slots: (offset_of!(Header, slots) + offset_of!(Slot, record)) as u16,
    table_hints: (offset_of!(Header, slots) + offset_of!(Slot, hint)) as u16,
    record_key: offset_of!(Record, key) as u16,
    record_code: offset_of!(Record, code) as u16,
    record_operand: offset_of!(Record, operand) as u16,
    record_kind: offset_of!(Record, kind) as u16,
};

/// Home slots per record. A collision costs a mispredicted branch, so the table stays sparse.
const SPARSENESS: usize = 4;
const MIN_HOMES: usize = 8;
/// Up to this many records, a collision is worth a search for a better multiplier.
const MAX_RESEEDED: usize = 256;
/// Searches allowed at one size, which bounds the garbage that they make.
const RESEEDS: u8 = 12;
/// The keys that one search may hash: some microseconds' worth.
const SEARCH_EFFORT: usize = 4096;
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

#[repr(C)]
pub struct Record {
    key: u64,
    code: u64,
    kind: ExitKind,
    /// The writer's own name for the record.
    pub tag: u32,
    operand: u64,
}

impl Record {
    #[inline]
    pub fn exit(&self) -> Exit {
        Exit::from_parts(self.kind, self.code, self.operand)
    }
}

#[derive(Default)]
#[repr(C)]
struct Slot {
    record: AtomicPtr<Record>,
    /// Only machine code reads it, and never trusts it, so it is no part of the protocol.
    hint: std::sync::atomic::AtomicU64,
}

const _: () = assert!(
    Host::IS_MODEL
        || cfg!(not(target_pointer_width = "64"))
        || size_of::<Slot>() as u64 == HASHED_SLOT_BYTES
);

impl Slot {
    fn set(&self, record: *mut Record, code: u64, order: Ordering) {
        self.hint.store(code, Ordering::Relaxed);
        self.record.store(record, order);
    }
}

fn mask_for(homes: usize) -> u64 {
    (homes as u64 - 1) * HASHED_SLOT_BYTES
}

#[inline]
fn homes_of(mask: u64) -> usize {
    (mask / HASHED_SLOT_BYTES) as usize + 1
}

#[inline]
fn home(key: u64, multiplier: u64, mask: u64) -> usize {
    (first_slot(key, multiplier, mask) / HASHED_SLOT_BYTES) as usize
}

#[repr(C)]
struct Header {
    multiplier: u64,
    mask: u64,
    slots: [Slot; 0],
}

/// One generation of a table: a header with its slots behind it. It does not own the records.
#[derive(Clone, Copy)]
struct Array(NonNull<Header>);

impl Array {
    /// Probes never wrap. From the last home on there is room for one record more than the table
    /// may hold, and a null to stop at.
    fn slot_count(homes: usize) -> usize {
        homes + homes / SPARSENESS + 1
    }

    fn layout(homes: usize) -> Layout {
        let bytes = size_of::<Header>() + Array::slot_count(homes) * size_of::<Slot>();
        Layout::from_size_align(bytes, align_of::<Header>()).expect("a table that fits memory")
    }

    fn new(homes: usize, multiplier: u64) -> Array {
        let layout = Array::layout(homes);
        // SAFETY: the layout is not empty, and has room for the header and every slot written.
        unsafe {
            let Some(header) = NonNull::new(alloc::alloc(layout).cast::<Header>()) else {
                alloc::handle_alloc_error(layout)
            };
            header.write(Header { multiplier, mask: mask_for(homes), slots: [] });
            let slots = (&raw mut (*header.as_ptr()).slots).cast::<Slot>();
            for index in 0..Array::slot_count(homes) {
                slots.add(index).write(Slot::default());
            }
            Array(header)
        }
    }

    /// # Safety
    /// The array outlives `'a`.
    #[inline]
    unsafe fn view<'a>(self) -> View<'a> {
        // SAFETY: `new` initialised the header and this many slots, and the header never changes.
        unsafe {
            let header = self.0.as_ptr();
            let (multiplier, mask) = ((*header).multiplier, (*header).mask);
            let first = (&raw const (*header).slots).cast::<Slot>();
            let slots = std::slice::from_raw_parts(first, Array::slot_count(homes_of(mask)));
            View { multiplier, mask, slots }
        }
    }

    /// # Safety
    /// Nothing reads the array any more.
    unsafe fn free(self) {
        // SAFETY: `new` made it with this layout, and its slots need no drop.
        unsafe { alloc::dealloc(self.0.as_ptr().cast(), Array::layout(self.view().homes())) }
    }
}

/// An array whose records outlive `'a` too.
#[derive(Clone, Copy)]
struct View<'a> {
    multiplier: u64,
    mask: u64,
    slots: &'a [Slot],
}

impl<'a> View<'a> {
    fn homes(self) -> usize {
        homes_of(self.mask)
    }

    #[inline]
    fn home(self, key: u64) -> usize {
        home(key, self.multiplier, self.mask)
    }

    #[inline]
    fn record(self, index: usize) -> Option<(*mut Record, &'a Record)> {
        let pointer = self.slots[index].record.load(Ordering::Acquire);
        // SAFETY: a slot is null or points to an immutable record, which outlives the view.
        unsafe { pointer.as_ref() }.map(|record| (pointer, record))
    }

    /// The slot with `key`, or else the null that ends its probe.
    #[inline]
    fn find(self, key: u64) -> (usize, Option<(*mut Record, &'a Record)>) {
        let mut index = self.home(key);
        loop {
            match self.record(index) {
                Some((_, record)) if record.key != key => index += 1,
                found => return (index, found),
            }
        }
    }

    fn records(self) -> impl Iterator<Item = (*mut Record, &'a Record)> {
        (0..self.slots.len()).filter_map(move |index| self.record(index))
    }
}

/// Looks `key` up as machine code does.
///
/// # Safety
/// `cell` is a [`Table::address`], and nothing that was part of that table during this call is
/// dropped before it returns.
#[inline]
pub unsafe fn probe(cell: u64, key: u64) -> Option<Exit> {
    // SAFETY: the caller keeps the cell, the array and the records alive; a cell is never null.
    let view = unsafe {
        let header = (*(cell as *const AtomicPtr<Header>)).load(Ordering::Acquire);
        Array(NonNull::new_unchecked(header)).view()
    };
    view.find(key).1.map(|(_, record)| record.exit())
}

/// Memory that readers may still be looking at.
pub struct Unlinked(Part);

enum Part {
    Array(Array),
    Record(*mut Record),
}

// SAFETY: it owns plain data that nothing writes any more.
unsafe impl Send for Unlinked {}

impl Unlinked {
    pub fn bytes(&self) -> usize {
        match self.0 {
            // SAFETY: we own the array, and only its header is read.
            Part::Array(array) => Array::layout(unsafe { array.view() }.homes()).size(),
            Part::Record(_) => size_of::<Record>(),
        }
    }
}

impl Drop for Unlinked {
    fn drop(&mut self) {
        // SAFETY: we own the part, and `probe` forbids this drop while it may be reading.
        unsafe {
            match self.0 {
                Part::Array(array) => array.free(),
                Part::Record(record) => drop(Box::from_raw(record)),
            }
        }
    }
}

/// The writer's end. It owns the cell, the current array and the records in it.
pub struct Table {
    cell: std::sync::Arc<AtomicPtr<Header>>,
    array: Array,
    len: usize,
    reseeds: u8,
    /// The last multiplier tried.
    candidate: u64,
}

// SAFETY: it owns what it points to, and readers on other threads go through atomics.
unsafe impl Send for Table {}

impl Table {
    pub fn new() -> Table {
        let array = Array::new(MIN_HOMES, GOLDEN);
        Table {
            cell: AtomicPtr::new(array.0.as_ptr()).into(),
            array,
            len: 0,
            reseeds: RESEEDS,
            candidate: GOLDEN,
        }
    }

    /// The address of the cell, which lasts as long as the table.
    pub fn address(&self) -> u64 {
        std::sync::Arc::as_ptr(&self.cell) as u64
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of the current array.
    pub fn bytes(&self) -> usize {
        Array::layout(self.view().homes()).size()
    }

    fn view(&self) -> View<'_> {
        // SAFETY: the array and its records are ours, and change only through `&mut self`.
        unsafe { self.array.view() }
    }

    pub fn get(&self, key: u64) -> Option<&Record> {
        self.view().find(key).1.map(|(_, record)| record)
    }

    /// Adds `key`, which is absent. Returns the old array if it had to be replaced.
    pub fn insert(&mut self, key: u64, exit: Exit, tag: u32) -> Option<Unlinked> {
        let (kind, code, operand) = exit.to_parts();
        let record = Box::into_raw(Box::new(Record { key, code, kind, tag, operand }));
        self.len += 1;
        let view = self.view();
        let (homes, index) = (view.homes(), view.find(key).0);
        let collides = index != view.home(key);
        // There is room for it even in a table that must now grow.
        view.slots[index].set(record, code, Ordering::Release);
        if self.len * SPARSENESS > homes {
            self.reseeds = RESEEDS;
            let (_, multiplier) = self.search(homes * 2);
            return Some(self.rebuild(homes * 2, multiplier));
        }
        if !collides || self.len > MAX_RESEEDED || self.reseeds == 0 {
            return None;
        }
        self.reseeds -= 1;
        let (fewest, multiplier) = self.search(homes);
        let now = clashes(&self.keys(), self.view().multiplier, &mut vec![false; homes]);
        (fewest < now).then(|| self.rebuild(homes, multiplier))
    }

    fn keys(&self) -> Vec<u64> {
        self.view().records().map(|(_, record)| record.key).collect()
    }

    /// The best of some new multipliers, with its number of clashes.
    fn search(&mut self, homes: usize) -> (usize, u64) {
        let (keys, mut taken) = (self.keys(), vec![false; homes]);
        let mut best = (usize::MAX, GOLDEN);
        for _ in 0..(SEARCH_EFFORT / keys.len()).max(2) {
            self.candidate = (self.candidate ^ (self.candidate >> 29)).wrapping_mul(GOLDEN) | 1;
            best = best.min((clashes(&keys, self.candidate, &mut taken), self.candidate));
            if best.0 == 0 {
                break;
            }
        }
        best
    }

    fn rebuild(&mut self, homes: usize, multiplier: u64) -> Unlinked {
        let array = Array::new(homes, multiplier);
        // SAFETY: the array is new, and the records are ours.
        let view = unsafe { array.view() };
        for (pointer, record) in self.view().records() {
            view.slots[view.find(record.key).0].set(pointer, record.code, Ordering::Relaxed);
        }
        self.cell.store(array.0.as_ptr(), Ordering::Release);
        Unlinked(Part::Array(std::mem::replace(&mut self.array, array)))
    }

    /// Removes `key`, closing the gap so that no tombstone is needed.
    pub fn remove(&mut self, key: u64) -> Option<Unlinked> {
        let view = self.view();
        let (mut gap, found) = view.find(key);
        let (removed, _) = found?;
        let mut index = gap + 1;
        while let Some((pointer, record)) = view.record(index) {
            if view.home(record.key) <= gap {
                view.slots[gap].set(pointer, record.code, Ordering::Release);
                gap = index;
            }
            index += 1;
        }
        view.slots[gap].set(ptr::null_mut(), 0, Ordering::Release);
        self.len -= 1;
        Some(Unlinked(Part::Record(removed)))
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.view().records().for_each(|(record, _)| drop(Unlinked(Part::Record(record))));
        drop(Unlinked(Part::Array(self.array)));
    }
}

/// How many of `keys` find their home taken. There are as many homes as `taken` has flags.
fn clashes(keys: &[u64], multiplier: u64, taken: &mut [bool]) -> usize {
    taken.fill(false);
    let mask = mask_for(taken.len());
    let is_taken = |&&key: &&u64| std::mem::replace(&mut taken[home(key, multiplier, mask)], true);
    keys.iter().filter(is_taken).count()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn agrees_with_a_map_under_random_edits() {
        for (seed, shift) in [(1, 0), (2, 4), (3, 32), (4, 55)] {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut table, mut model) = (Table::new(), HashMap::new());
            for value in 0..20_000 {
                let key = random.u64(0..500) << shift;
                // SAFETY: the table is alive and nothing edits it meanwhile.
                assert_eq!(unsafe { probe(table.address(), key) }, model.get(&key).copied());
                if model.remove(&key).is_some() {
                    assert!(table.remove(key).is_some());
                } else {
                    table.insert(key, Exit::Constant { value }, 0);
                    model.insert(key, Exit::Constant { value });
                }
            }
        }
    }

    #[test]
    fn evenly_spaced_classes_rarely_collide() {
        for stride in [1, 16, 48, 0x208, 4096] {
            let mut table = Table::new();
            let keys = (0..64).map(|index| 0x7f12_3456_7000 + index * stride);
            keys.clone().for_each(|key| drop(table.insert(key, Exit::Call { code: key }, 0)));
            let view = table.view();
            let displaced = keys.filter(|&key| view.find(key).0 != view.home(key)).count();
            assert!(displaced <= 4, "{displaced} of 64 keys displaced at stride {stride}");
        }
    }
}
