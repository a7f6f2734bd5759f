//! A selector's hashed table, as lookups and peeks read it (rule `lock-free-lookups`). The C header
//! does the same.

use std::ptr::{self, NonNull};

use crate::os::{Host, Os};
use crate::stubs::action::{Action, Handler};
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::sync::{AtomicPtr, Ordering};
use crate::util::seldom;

/// What a bucket points to once its answer has been removed or hidden. It has no action, so a search goes on
/// past it.
pub static TOMBSTONE: CachedCase = CachedCase {
    key: Keys { first: 0, second: 0 },
    action: Action { handler: Handler::NONE, offset: 0, words: [0; 2] },
    counter: None,
};

/// An array of pointers to answers, which the C header calls `picache_table`. A search walks from a
/// key's home to a null bucket, and there always is one.
#[repr(C)]
pub struct Buckets {
    /// A key's home is the sum of its two words times these, shifted right by `shift`.
    multipliers: [u64; 2],
    shift: u32,
    /// The number of buckets, less one.
    mask: u32,
    /// The first bucket.
    first: NonNull<AtomicPtr<CachedCase>>,
    /// The buckets themselves. This field is no part of the layout that readers know.
    all: Vec<AtomicPtr<CachedCase>>,
}

// SAFETY: `first` only points into `all`, which is made of atomics.
unsafe impl Send for Buckets {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buckets {}

impl Buckets {
    /// Buckets with these contents. Their number is a power of two, from 2 to 2³², and each answer
    /// is where a search would find it.
    pub fn new<'a>(
        multipliers: [u64; 2],
        answers: impl Iterator<Item = Option<&'a CachedCase>>,
    ) -> Buckets {
        let bucket = |answer: Option<&CachedCase>| {
            AtomicPtr::new(answer.map_or(ptr::null(), ptr::from_ref).cast_mut())
        };
        let all = Vec::from_iter(answers.map(bucket));
        assert!(all.len().is_power_of_two() && all.len() > 1);
        let shift = 64 - all.len().ilog2();
        let mask = (all.len() - 1) as u32;
        Buckets { multipliers, shift, mask, first: NonNull::from(&all[..]).cast(), all }
    }

    /// The home of `key` in a table that has this hash.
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

    /// Points a bucket at an answer, which a reader then sees whole.
    #[inline]
    pub fn fill(&self, index: usize, case: &CachedCase) {
        self.all[index].store(ptr::from_ref(case).cast_mut(), Ordering::Release);
    }

    /// Takes the answer out of a bucket.
    #[inline]
    pub fn empty(&self, index: usize, leaves_tombstone: bool) {
        let left = if leaves_tombstone { &raw const TOMBSTONE } else { ptr::null() };
        self.all[index].store(left.cast_mut(), Ordering::Relaxed);
    }
}

/// The pointer to a table's current buckets. Sites point to the cell, so they need not change when
/// the buckets are replaced.
#[repr(transparent)]
pub struct TableCell(AtomicPtr<Buckets>);

impl TableCell {
    pub fn new(buckets: &Buckets) -> TableCell {
        TableCell(AtomicPtr::new(ptr::from_ref(buckets).cast_mut()))
    }

    pub fn publish(&self, buckets: &Buckets) {
        let order =
            safeguard!("buckets-published-relaxed", Ordering::Release, mutant = Ordering::Relaxed);
        self.0.store(ptr::from_ref(buckets).cast_mut(), order);
    }

    /// The answer for `key`, if the table has one.
    ///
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
