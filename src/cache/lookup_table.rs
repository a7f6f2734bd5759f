//! The one writer of a table that lookups read (rule 13).

use std::sync::Arc;

use super::hashed::Unlinked;
use crate::published::{Buckets, TableCell};
use crate::stubs::action::MIXER;
use crate::stubs::key::Keys;
use crate::stubs::plan::Guard;
use crate::types::id::AnswerId;
use crate::types::slab::Slab;

const FEWEST_BUCKETS: usize = 8;
/// A rebuilt table has at least this many buckets for each key. It is rebuilt when half are in use.
const SPARSENESS: usize = 4;
/// A key away from home costs a mispredicted branch for good, so a table of up to this many is rebuilt
/// a few times for that alone, as it doubles.
const MOST_KEYS_APART: usize = 64;
const RESEEDS: u8 = 3;
/// Hashes that such a rebuilding tries.
const ATTEMPTS: u64 = 24;

/// It holds the ids of records, which stay where they are in a slab until a grace period after they
/// have been removed.
pub struct LookupTable {
    cell: Arc<TableCell>,
    buckets: Arc<Buckets>,
    /// What each bucket leads to.
    contents: Vec<Bucket>,
    len: usize,
    /// Buckets that are not null.
    used: usize,
    reseeds: u8,
    /// The number of keys at which it gets more reseeds.
    next_doubling: usize,
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Bucket {
    Null,
    Tombstone,
    Full(AnswerId),
}

impl Bucket {
    fn answer(self) -> Option<AnswerId> {
        if let Bucket::Full(id) = self { Some(id) } else { None }
    }
}

/// A bucket points to its `case`, which never changes.
pub struct TableAnswer {
    pub case: Guard,
    pub selector: u64,
    pub tokens: Box<[u64]>,
}

pub type Answers = Slab<AnswerId, TableAnswer>;

fn multipliers(seed: u64) -> [u64; 2] {
    let mix = |word: u64| (word ^ word >> 29).wrapping_mul(MIXER).rotate_left(31);
    [1, 2].map(|half| mix(mix(seed.wrapping_mul(2).wrapping_add(half))) | 1)
}

impl LookupTable {
    pub fn new() -> LookupTable {
        let buckets = Arc::new(Buckets::new(multipliers(0), [None; FEWEST_BUCKETS].into_iter()));
        let (cell, contents) =
            (Arc::new(TableCell::new(&buckets)), vec![Bucket::Null; FEWEST_BUCKETS]);
        LookupTable {
            cell,
            buckets,
            contents,
            len: 0,
            used: 0,
            reseeds: 0,
            next_doubling: 0,
            seed: 0,
        }
    }

    /// The address of the cell, which lasts as long as the table.
    pub fn address(&self) -> u64 {
        Arc::as_ptr(&self.cell) as u64
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn ids(&self) -> impl Iterator<Item = AnswerId> {
        self.contents.iter().filter_map(|bucket| bucket.answer())
    }

    /// The first bucket from the key's home on that `ends` the search.
    #[inline(always)]
    fn search(&self, key: Keys, ends: impl Fn(Bucket) -> bool) -> usize {
        let mut index = self.buckets.home(key);
        while !ends(self.contents[index]) {
            index = (index + 1) & (self.contents.len() - 1);
        }
        index
    }

    #[inline]
    pub fn get(&self, key: Keys, all: &Answers) -> Option<AnswerId> {
        let ends =
            |it: Bucket| it.answer().map_or(it == Bucket::Null, |id| all[id].case.key == key);
        self.contents[self.search(key, ends)].answer()
    }

    /// Its key is absent.
    #[inline]
    pub fn insert(&mut self, id: AnswerId, all: &Answers, unlinked: &mut Unlinked) {
        self.len += 1;
        if self.len >= self.next_doubling {
            (self.reseeds, self.next_doubling) = (RESEEDS, 2 * self.len);
        }
        let case = &all[id].case;
        let index = self.search(case.key, |bucket| bucket.answer().is_none());
        self.used += usize::from(
            std::mem::replace(&mut self.contents[index], Bucket::Full(id)) == Bucket::Null,
        );
        self.buckets.fill(index, case);
        let reseeds =
            self.reseeds > 0 && self.len <= MOST_KEYS_APART && index != self.buckets.home(case.key);
        if reseeds || 2 * self.used > self.contents.len() {
            self.reseeds -= u8::from(reseeds);
            self.rebuild(if reseeds { ATTEMPTS } else { 0 }, all, unlinked);
        }
    }

    /// It is present.
    #[inline]
    pub fn remove(&mut self, id: AnswerId, all: &Answers, unlinked: &mut Unlinked) {
        let index = self.search(all[id].case.key, |bucket| bucket == Bucket::Full(id));
        // No search has to get past the last of a run.
        let is_last = self.contents[(index + 1) & (self.contents.len() - 1)] == Bucket::Null;
        self.contents[index] = if is_last { Bucket::Null } else { Bucket::Tombstone };
        self.buckets.empty(index, !is_last);
        (self.len, self.used) = (self.len - 1, self.used - usize::from(is_last));
        if self.contents.len() > 8 * SPARSENESS * (self.len + FEWEST_BUCKETS) {
            self.rebuild(0, all, unlinked);
        }
    }

    /// Its answers' keys have changed, with no reader in it.
    pub fn rehash(&mut self, all: &Answers, unlinked: &mut Unlinked) {
        self.rebuild(if self.len <= MOST_KEYS_APART { ATTEMPTS } else { 0 }, all, unlinked);
    }

    /// Drops the tombstones, and keeps the hash unless one of `attempts` others is better.
    #[cold]
    fn rebuild(&mut self, attempts: u64, all: &Answers, unlinked: &mut Unlinked) {
        let count = (SPARSENESS * (self.len + FEWEST_BUCKETS)).next_power_of_two();
        let ids = Vec::from_iter(self.ids());
        let home = |seed, id: AnswerId| {
            Buckets::home_among(multipliers(seed), 64 - count.ilog2(), all[id].case.key)
        };
        let mut best = (usize::MAX, self.seed);
        for seed in (self.seed..).take(attempts as usize) {
            let mut taken = vec![false; count];
            let collides = |&&id: &&AnswerId| std::mem::replace(&mut taken[home(seed, id)], true);
            best = best.min((ids.iter().filter(collides).count(), seed));
            if best.0 == 0 {
                break;
            }
        }
        (self.seed, self.contents, self.used) = (best.1, vec![Bucket::Null; count], self.len);
        for id in ids {
            let mut path = (home(self.seed, id)..).map(|index| index % count);
            let index =
                path.find(|&index| self.contents[index] == Bucket::Null).expect("a null bucket");
            self.contents[index] = Bucket::Full(id);
        }
        let cases = self.contents.iter().map(|bucket| bucket.answer().map(|id| &all[id].case));
        let buckets = Arc::new(Buckets::new(multipliers(self.seed), cases));
        self.cell.publish(&buckets);
        let old = std::mem::replace(&mut self.buckets, buckets);
        let bytes = old.heap_bytes();
        unlinked.retire(old, bytes);
    }

    /// It is empty, and nothing leads to it.
    pub fn close(self, unlinked: &mut Unlinked) {
        let bytes = self.buckets.heap_bytes();
        unlinked.retire(self.cell, 0);
        unlinked.retire(self.buckets, bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::stubs::action::Exit;
    use crate::sync::Garbage;

    #[test]
    fn readers_agree_with_a_map_and_memory_follows_the_keys() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut unlinked = Unlinked::new(Arc::new(Garbage::new(0)), Arc::default());
            let (mut table, mut all, mut model) =
                (LookupTable::new(), Answers::default(), HashMap::new());
            let (ids, shift) = (2 << random.u8(..10), random.u8(..54));
            for step in 0..2000 {
                let key =
                    Keys { first: random.u64(..ids) << shift, second: random.u64(..=seed % 2) };
                let known = model.remove(&key);
                assert_eq!(table.get(key, &all), known, "seed {seed}");
                // SAFETY: nothing is reclaimed.
                assert_eq!(unsafe { table.cell.find(key) }, known.map(|id| all[id].case.exit));
                if let Some(id) = known {
                    table.remove(id, &all, &mut unlinked);
                } else {
                    let case = Guard { key, exit: Exit::constant(step), counter: None };
                    let id = all.insert(TableAnswer { case, selector: 0, tokens: [].into() });
                    table.insert(*model.entry(key).or_insert(id), &all, &mut unlinked);
                }
            }
            model.into_values().for_each(|id| table.remove(id, &all, &mut unlinked));
            assert!(table.is_empty() && table.contents.len() <= 256);
        }
    }
}
