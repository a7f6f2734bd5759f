//! Records that are named by ids, and can also be found by their content.
//!
//! It is a hash table whose chains run through the records themselves. A miss adds to two
//! interners, and pays for their growth. With a general hash table of ids, a miss takes about a
//! twentieth longer.

use std::ops::{Index, IndexMut};

use super::digest::Digest;
use super::slab::Slab;
use crate::id::Id;

const FEWEST_BUCKETS: usize = 64;

/// A record that an [`Interner`] can hold.
pub trait Interned {
    /// The hash of the content that the record is found by.
    fn digest(&self) -> Digest;
}

/// A record, with its place in the chain of its bucket.
struct Chained<I, T> {
    record: T,
    digest: Digest,
    next: Option<I>,
}

/// The start of one chain.
#[derive(Clone, Copy)]
struct Bucket<I> {
    first: Option<I>,
    /// Each record in the chain sets one of these bits, chosen by its digest. So a search for new
    /// content seldom has to read a record, which would be a cache miss.
    summary: u32,
}

impl<I: Id> Bucket<I> {
    const EMPTY: Bucket<I> = Bucket { first: None, summary: 0 };

    /// Puts a record at the front of the chain.
    #[inline]
    fn push<T>(&mut self, id: I, chained: &mut Chained<I, T>) {
        chained.next = self.first.replace(id);
        self.summary |= chained.digest.bit();
    }
}

/// A slab of records with a hash table over them. Indexing it must not change a record's digest.
pub struct Interner<I, T> {
    all: Slab<I, Chained<I, T>>,
    /// There are at least as many as there are records.
    buckets: Vec<Bucket<I>>,
}

impl<I, T> Default for Interner<I, T> {
    fn default() -> Self {
        Interner { all: Slab::default(), buckets: Vec::new() }
    }
}

impl<I: Id, T: Interned> Interner<I, T> {
    /// A record with this digest that `is_wanted` accepts.
    #[inline]
    pub fn find(&self, digest: Digest, is_wanted: impl Fn(&T) -> bool) -> Option<I> {
        let bucket = self.buckets.get(digest.bucket(self.buckets.len()))?;
        if bucket.summary & digest.bit() == 0 {
            return None;
        }
        let mut chain = std::iter::successors(bucket.first, |&id| self.all[id].next);
        chain.find(|&id| self.all[id].digest == digest && is_wanted(&self.all[id].record))
    }

    #[inline]
    pub fn insert(&mut self, record: T) -> I {
        if self.all.len() == self.buckets.len() {
            self.rehash(2 * self.buckets.len());
        }
        let mut chained = Chained { digest: record.digest(), next: None, record };
        let index = chained.digest.bucket(self.buckets.len());
        self.buckets[index].push(self.all.next_id(), &mut chained);
        self.all.insert(chained)
    }

    pub fn remove(&mut self, id: I) -> T {
        self.unchain(id);
        self.all.remove(id).record
    }

    /// Lets `edit` change the content of a record. Two records may then have the same.
    pub fn edit<R>(&mut self, id: I, edit: impl FnOnce(&mut T) -> R) -> R {
        let result = edit(&mut self.all[id].record);
        let digest = self.all[id].record.digest();
        if digest != self.all[id].digest {
            self.unchain(id);
            self.all[id].digest = digest;
            let index = digest.bucket(self.buckets.len());
            self.buckets[index].push(id, &mut self.all[id]);
        }
        result
    }

    /// Builds the record's chain again without it, so that the chain's summary is exact.
    fn unchain(&mut self, id: I) {
        let index = self.all[id].digest.bucket(self.buckets.len());
        let bucket = &mut self.buckets[index];
        let mut next = std::mem::replace(bucket, Bucket::EMPTY).first;
        while let Some(other) = next {
            next = self.all[other].next;
            if other != id {
                bucket.push(other, &mut self.all[other]);
            }
        }
    }

    /// Gives back the room that a peak left. The result is that of [`Slab::shrink`].
    pub fn shrink(&mut self) -> bool {
        if self.buckets.len() > 4 * self.all.len().max(FEWEST_BUCKETS) {
            self.rehash(2 * self.all.len());
        }
        self.all.shrink()
    }

    /// Chains every record again, from `count` new buckets.
    #[cold]
    fn rehash(&mut self, count: usize) {
        let count = count.max(FEWEST_BUCKETS);
        self.buckets = vec![Bucket::EMPTY; count];
        for (id, chained) in self.all.iter_mut() {
            self.buckets[chained.digest.bucket(count)].push(id, chained);
        }
    }
}

impl<I: Id, T> Index<I> for Interner<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        &self.all[id].record
    }
}

impl<I: Id, T> IndexMut<I> for Interner<I, T> {
    #[inline]
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.all[id].record
    }
}
