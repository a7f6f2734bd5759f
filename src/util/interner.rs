//! Records that can be found by their content.
//!
//! The chains run through the records, since a miss adds to two of these tables and pays for their
//! growth: a general hash table takes several times as many instructions for that.

use std::ops::{Index, IndexMut};

use crate::id::Id;
use crate::util::slab::Slab;

/// A hash of a record's content.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Digest(u32);

impl Digest {
    /// The digest of this content followed by `word`.
    #[inline]
    #[must_use]
    pub fn with(self, word: u64) -> Digest {
        let word = word ^ u64::from(self.0).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
        let folded = product as u64 ^ (product >> 64) as u64;
        // With one multiplication alone, words at some even spacings would share their high bits,
        // and so their bucket.
        Digest(((folded ^ folded >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32) as u32)
    }

    /// One of `count` stripes, by other bits than a bucket.
    #[inline]
    pub fn stripe(self, count: usize) -> usize {
        self.0 as usize % count
    }

    /// One of `count` buckets.
    #[inline]
    pub fn bucket(self, count: usize) -> usize {
        ((u64::from(self.0) * count as u64) >> 32) as usize
    }
}

pub trait Interned<I> {
    fn digest(&self) -> Digest;
    /// In its chain.
    fn next(&self) -> Option<I>;
    fn set_next(&mut self, next: Option<I>);
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Bucket<I: Copy> {
    first: Option<I>,
    /// Each record in the chain sets one bit, so most searches for what is new read no record.
    summary: u8,
}

impl<I: Id> Bucket<I> {
    const EMPTY: Bucket<I> = Bucket { first: None, summary: 0 };

    #[inline]
    fn bit(Digest(digest): Digest) -> u8 {
        1 << (digest >> 4 & 7)
    }

    /// Returns the record that now comes second.
    #[inline]
    fn push(&mut self, id: I, digest: Digest) -> Option<I> {
        let second = self.first;
        *self = Bucket { first: Some(id), summary: self.summary | Self::bit(digest) };
        second
    }
}

#[repr(C)]
pub struct Interner<I: Copy, T> {
    all: Slab<I, T>,
    buckets: Vec<Bucket<I>>,
}

impl<I: Copy, T> Default for Interner<I, T> {
    fn default() -> Self {
        Interner { all: Slab::default(), buckets: Vec::new() }
    }
}

impl<I: Id, T: Interned<I>> Interner<I, T> {
    #[inline(always)]
    pub fn find(&self, digest: Digest, is_wanted: impl Fn(&T) -> bool) -> Option<I> {
        let Bucket { first, summary } = *self.buckets.get(digest.bucket(self.buckets.len()))?;
        if summary & Bucket::<I>::bit(digest) == 0 {
            return None;
        }
        let mut chain = std::iter::successors(first, |&id| self.all[id].next());
        chain.find(|&id| self.all[id].digest() == digest && is_wanted(&self.all[id]))
    }

    #[inline(always)]
    pub fn insert(&mut self, mut record: T) -> I {
        if self.all.len() == self.buckets.len() {
            self.grow();
        }
        let (digest, count) = (record.digest(), self.buckets.len());
        record.set_next(self.buckets[digest.bucket(count)].push(self.all.next_id(), digest));
        self.all.insert(record)
    }

    pub fn remove(&mut self, id: I) -> T {
        let (record, count) = (self.all.remove(id), self.buckets.len());
        let bucket = &mut self.buckets[record.digest().bucket(count)];
        let mut next = std::mem::replace(bucket, Bucket::EMPTY).first;
        while let Some(other) = next {
            if other == id {
                next = record.next();
            } else {
                let kept = &mut self.all[other];
                next = kept.next();
                kept.set_next(bucket.push(other, kept.digest()));
            }
        }
        record
    }

    /// `edit` returns whether it changed the record's content. Two may then have the same.
    pub fn edit_all(&mut self, mut edit: impl FnMut(I, &mut T) -> bool) -> bool {
        let mut has_changed = false;
        self.all.for_each_mut(|id, record| has_changed |= edit(id, record));
        if has_changed {
            self.rehash(self.buckets.len());
        }
        has_changed
    }

    /// As [`Slab::shrink`].
    pub fn shrink(&mut self) -> bool {
        if self.buckets.len() > 4 * self.all.len().max(64) {
            self.rehash(2 * self.all.len());
        }
        self.all.shrink()
    }

    #[cold]
    fn grow(&mut self) {
        self.rehash(2 * self.buckets.len());
    }

    fn rehash(&mut self, count: usize) {
        let count = count.max(64);
        self.buckets = vec![Bucket::EMPTY; count];
        self.all.for_each_mut(|id, record| {
            let digest = record.digest();
            record.set_next(self.buckets[digest.bucket(count)].push(id, digest));
        });
    }
}

impl<I: Id, T> Index<I> for Interner<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        &self.all[id]
    }
}

impl<I: Id, T> IndexMut<I> for Interner<I, T> {
    #[inline]
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.all[id]
    }
}
