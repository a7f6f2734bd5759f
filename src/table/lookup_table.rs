//! The one writer of a table that lookups read (rule `lock-free-lookups`).

use std::sync::Arc;

use super::buckets::{Buckets, TableCell};
use super::spread::{self, multipliers};
use super::stub_table_writer::TableGarbage;
use crate::id::AnswerId;
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::util::slab::Slab;

const FEWEST_BUCKETS: usize = 8;
/// A rebuilt table has at least this many buckets for each key. It is rebuilt when half are in use.
const SPARSENESS: usize = 4;
/// A key away from home costs a mispredicted branch for good, so a table of up to this many is rebuilt
/// a few times for that alone, as it doubles.
const MOST_KEYS_APART: usize = 64;
const RESEEDS: u8 = 3;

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
    /// The sum of its keys' distances from their homes.
    displacement: usize,
    /// The last rebuilding found no hash that spreads the keys, so another is not worth trying until
    /// the table is full.
    has_no_good_hash: bool,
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

/// What a rebuilding looks for in a hash.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Aim {
    AllAtHome,
    /// No worse than random keys would lie.
    Spread,
}

impl Bucket {
    fn answer(self) -> Option<AnswerId> {
        if let Bucket::Full(id) = self { Some(id) } else { None }
    }
}

/// A bucket points to its `case`. Only [`LookupTable::rewrite`] may change one.
#[derive(PartialEq, Eq)]
pub struct TableAnswer {
    pub case: CachedCase,
    pub selector: u64,
    pub tokens: Box<[u64]>,
}

pub type Answers = Slab<AnswerId, TableAnswer>;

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
            displacement: 0,
            has_no_good_hash: false,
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

    /// The distance from the key's home to the bucket at `index`.
    #[inline]
    fn displacement_of(&self, key: Keys, index: usize) -> usize {
        index.wrapping_sub(self.buckets.home(key)) & (self.contents.len() - 1)
    }

    #[inline]
    pub fn get(&self, key: Keys, all: &Answers) -> Option<AnswerId> {
        let ends =
            |it: Bucket| it.answer().map_or(it == Bucket::Null, |id| all[id].case.key == key);
        self.contents[self.search(key, ends)].answer()
    }

    /// Its key is absent.
    #[inline]
    pub fn insert(&mut self, id: AnswerId, all: &Answers, unlinked: &mut TableGarbage) {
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
        let displacement = self.displacement_of(case.key, index);
        self.displacement += displacement;

        if displacement > 0 && self.len <= MOST_KEYS_APART && self.reseeds > 0 {
            self.reseeds -= 1;
            self.rebuild(Aim::AllAtHome, all, unlinked);
        } else if 2 * self.used > self.contents.len() || self.is_clustered(index) {
            self.rebuild(Aim::Spread, all, unlinked);
        }
    }

    /// Whether the keys call for another hash, now that one has gone into the bucket at `index`.
    #[inline]
    fn is_clustered(&self, index: usize) -> bool {
        let run = || spread::run_around(&self.contents, index, |&bucket| bucket != Bucket::Null);
        !self.has_no_good_hash
            && (self.displacement > spread::most_displacement(self.len)
                || run() > spread::longest_run(self.contents.len()))
    }

    /// It is present.
    #[inline]
    pub fn remove(&mut self, id: AnswerId, all: &Answers, unlinked: &mut TableGarbage) {
        let key = all[id].case.key;
        let index = self.search(key, |bucket| bucket == Bucket::Full(id));
        self.displacement -= self.displacement_of(key, index);
        // No search has to get past the last of a run.
        let is_last = self.contents[(index + 1) & (self.contents.len() - 1)] == Bucket::Null;
        self.contents[index] = if is_last { Bucket::Null } else { Bucket::Tombstone };
        if !mutant!("bucket-not-emptied") {
            self.buckets.empty(index, !is_last);
        }
        (self.len, self.used) = (self.len - 1, self.used - usize::from(is_last));
        if self.contents.len() > 8 * SPARSENESS * (self.len + FEWEST_BUCKETS) {
            self.rebuild(Aim::Spread, all, unlinked);
        }
    }

    /// Replaces each answer for which `moved` gives another, and returns their ids. No reader may be
    /// in the table (rule `stopped-world`).
    pub fn rewrite(
        &mut self,
        all: &mut Answers,
        unlinked: &mut TableGarbage,
        mut moved: impl FnMut(&TableAnswer) -> Option<TableAnswer>,
    ) -> Vec<AnswerId> {
        let mut replaced = Vec::new();
        for id in self.ids() {
            if let Some(answer) = moved(&all[id]) {
                all[id] = answer;
                replaced.push(id);
            }
        }
        // Writing a record ends the borrow that its bucket's pointer came from. So the buckets are
        // made again even if no key has changed.
        if !replaced.is_empty() {
            let aim = if self.len <= MOST_KEYS_APART { Aim::AllAtHome } else { Aim::Spread };
            self.rebuild(aim, all, unlinked);
        }
        replaced
    }

    /// Makes new buckets, with no tombstones. It keeps the hash if that meets `aim`.
    #[cold]
    fn rebuild(&mut self, aim: Aim, all: &Answers, unlinked: &mut TableGarbage) {
        let count = (SPARSENESS * (self.len + FEWEST_BUCKETS)).next_power_of_two();
        let ids = Vec::from_iter(self.ids());
        let keys = Vec::from_iter(ids.iter().map(|&id| all[id].case.key));
        let low_enough = if aim == Aim::AllAtHome { 0 } else { self.len / 4 + 1 };
        let seed = spread::choose_seed(&keys, count, self.seed, low_enough);
        self.has_no_good_hash = seed.is_none();
        self.seed = seed.unwrap_or(self.seed);

        self.contents = vec![Bucket::Null; count];
        self.used = self.len;
        self.displacement = 0;
        for (id, key) in ids.into_iter().zip(keys) {
            let mut index = Buckets::home_among(multipliers(self.seed), 64 - count.ilog2(), key);
            while self.contents[index] != Bucket::Null {
                index = (index + 1) & (count - 1);
                self.displacement += 1;
            }
            self.contents[index] = Bucket::Full(id);
        }
        let cases = self.contents.iter().map(|bucket| bucket.answer().map(|id| &all[id].case));
        let buckets = Arc::new(Buckets::new(multipliers(self.seed), cases));
        self.cell.publish(&buckets);
        let old = std::mem::replace(&mut self.buckets, buckets);
        let bytes = old.heap_bytes();
        if !mutant!("buckets-freed-at-once") {
            unlinked.retire(old, bytes);
        }
    }

    /// It is empty, and nothing leads to it.
    pub fn close(self, unlinked: &mut TableGarbage) {
        let bytes = self.buckets.heap_bytes();
        unlinked.retire(self.cell, 0);
        unlinked.retire(self.buckets, bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::stubs::action::Action;
    use crate::sync::Garbage;

    #[test]
    fn readers_agree_with_a_map_and_memory_follows_the_keys() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut unlinked = TableGarbage::new(Arc::new(Garbage::new(0)), Arc::default());
            let (mut table, mut all, mut model) =
                (LookupTable::new(), Answers::default(), HashMap::new());
            let (ids, shift) = (2 << random.u8(..10), random.u8(..54));
            for step in 0..2000 {
                let key =
                    Keys { first: random.u64(..ids) << shift, second: random.u64(..=seed % 2) };
                let known = model.remove(&key);
                assert_eq!(table.get(key, &all), known, "seed {seed}");
                // SAFETY: nothing is reclaimed.
                assert_eq!(unsafe { table.cell.find(key) }, known.map(|id| &all[id].case));
                if let Some(id) = known {
                    table.remove(id, &all, &mut unlinked);
                } else {
                    let case = CachedCase { key, action: Action::constant(step), counter: None };
                    let id = all.insert(TableAnswer { case, selector: 0, tokens: [].into() });
                    table.insert(*model.entry(key).or_insert(id), &all, &mut unlinked);
                }
            }
            let displacement = |(index, bucket): (usize, &Bucket)| {
                Some(table.displacement_of(all[bucket.answer()?].case.key, index))
            };
            let total: usize = table.contents.iter().enumerate().filter_map(displacement).sum();
            assert_eq!(table.displacement, total, "seed {seed}");
            model.into_values().for_each(|id| table.remove(id, &all, &mut unlinked));
            assert!(table.is_empty() && table.contents.len() <= 256);
        }
    }
}
