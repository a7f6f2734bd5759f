//! A selector's hashed table, as lookups and peeks read it (rule `lock-free-lookups`). The C header does the same.

use std::ptr::{self, NonNull};

use crate::os::{Host, Os};
use crate::stubs::action::{Action, Handler};
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::sync::{AtomicPtr, Ordering};
use crate::util::seldom;

/// It has no action, so a search goes on past it.
static TOMBSTONE: CachedCase = CachedCase {
    key: Keys { first: 0, second: 0 },
    action: Action { handler: Handler::NONE, offset: 0, words: [0; 2] },
    counter: None,
};

/// `picache_table`. A search walks from a key's home to a null bucket, and there always is one.
#[repr(C)]
pub struct Buckets {
    multipliers: [u64; 2],
    shift: u32,
    mask: u32,
    first: NonNull<AtomicPtr<CachedCase>>,
    /// Owns what `first` points to. Readers know nothing from here on.
    all: Vec<AtomicPtr<CachedCase>>,
}

// SAFETY: `first` only points into `all`, which is made of atomics.
unsafe impl Send for Buckets {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buckets {}

impl Buckets {
    /// There are a power of two of `answers`, from 2 to 2³², and each is where a search would find it.
    pub fn new<'a>(
        multipliers: [u64; 2],
        answers: impl Iterator<Item = Option<&'a CachedCase>>,
    ) -> Buckets {
        let bucket = |answer: Option<&CachedCase>| {
            AtomicPtr::new(answer.map_or(ptr::null(), ptr::from_ref).cast_mut())
        };
        let all = Vec::from_iter(answers.map(bucket));
        assert!(all.len().is_power_of_two() && all.len() > 1);
        let (shift, mask) = (64 - all.len().ilog2(), (all.len() - 1) as u32);
        Buckets { multipliers, shift, mask, first: NonNull::from(&all[..]).cast(), all }
    }

    #[inline(always)]
    pub fn home_among([first, second]: [u64; 2], shift: u32, key: Keys) -> usize {
        (key.first.wrapping_mul(first).wrapping_add(key.second.wrapping_mul(second)) >> shift)
            as usize
    }

    #[inline(always)]
    pub fn home(&self, key: Keys) -> usize {
        Buckets::home_among(self.multipliers, self.shift, key)
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.all[..])
    }

    /// For the one writer.
    #[inline]
    pub fn fill(&self, index: usize, case: &CachedCase) {
        self.all[index].store(ptr::from_ref(case).cast_mut(), Ordering::Release);
    }

    /// For the one writer.
    #[inline]
    pub fn empty(&self, index: usize, leaves_tombstone: bool) {
        let left = if leaves_tombstone { &raw const TOMBSTONE } else { ptr::null() };
        self.all[index].store(left.cast_mut(), Ordering::Relaxed);
    }
}

/// Leads to a table's current buckets.
#[repr(transparent)]
pub struct TableCell(AtomicPtr<Buckets>);

impl TableCell {
    pub fn new(buckets: &Buckets) -> TableCell {
        TableCell(AtomicPtr::new(ptr::from_ref(buckets).cast_mut()))
    }

    pub fn publish(&self, buckets: &Buckets) {
        let order = if mutant!("buckets-published-relaxed") {
            Ordering::Relaxed
        } else {
            Ordering::Release
        };
        self.0.store(ptr::from_ref(buckets).cast_mut(), order);
    }

    /// # Safety
    /// The buckets and answers that the cell has led to are not freed while the result is in use.
    #[inline(always)]
    pub unsafe fn find<'a>(&self, key: Keys) -> Option<&'a CachedCase> {
        // SAFETY: the caller keeps all of it allocated, and an index is at most the mask.
        unsafe {
            let buckets = &*self.0.load(Ordering::Acquire);
            Host::let_model_switch();
            let mut index = buckets.home(key);
            loop {
                let case = buckets.first.add(index).as_ref().load(Ordering::Acquire).as_ref()?;
                if case.key.first == key.first
                    && case.key.second == key.second
                    && case.action.handler != Handler::NONE
                {
                    return Some(case);
                }
                seldom();
                index = (index + 1) & buckets.mask as usize;
            }
        }
    }
}
