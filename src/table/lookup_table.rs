//! The one writer of a table that lookups read (rule `lock-free-lookups`).
//!
//! The table is open-addressed: a search starts at the key's *home* bucket, and goes on to the next
//! until it finds the key or a null bucket. An edit changes one bucket, with one store. When the
//! table gets full or its keys cluster, it is *rebuilt*: new buckets are published, and the old
//! ones retired.
//!
//! An answer can be *hidden*. The writer still finds it, but readers see a tombstone in its place.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::buckets::{Buckets, TOMBSTONE, TableCell};
use super::garbage::TableGarbage;
use super::spread::{self, multipliers};
use crate::id::AnswerId;
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::util::slab::Slab;
use crate::words::{WordMapper, WordRole};

const FEWEST_BUCKETS: usize = 8;
/// A rebuilt table has at least this many buckets for each key. It is rebuilt when half are in use.
const SPARSENESS: usize = 4;
/// A key away from its home costs a mispredicted branch for good. So a table of up to this many
/// keys is rebuilt with another hash for that alone.
const MOST_KEYS_ALL_AT_HOME: usize = 64;
/// How often it is rebuilt for that reason, each time that its keys double.
const RESEEDS: u8 = 3;

/// One table. Its answers are in a slab that the caller owns and passes in as `all`. An answer must
/// stay there for a grace period after it is removed, since a reader may have its address.
pub struct LookupTable {
    /// What sites point to. It stays the same when the buckets are replaced.
    cell: Arc<TableCell>,
    buckets: Arc<Buckets>,
    /// The writer's own copy of what each bucket leads to.
    contents: Vec<Bucket>,
    /// The number of answers.
    len: usize,
    /// The number of buckets that are not null: those with answers, and the tombstones.
    used: usize,
    /// The sum of its keys' distances from their homes.
    displacement: usize,
    /// The last rebuilding found no hash that spreads the keys, so another is not worth trying
    /// until the table is full.
    has_no_good_hash: bool,
    /// How many more times it may be rebuilt to bring every key home.
    reseeds: u8,
    /// The number of keys at which `reseeds` is filled up again.
    next_doubling: usize,
    /// The number from which the multipliers of its hash are made.
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Bucket {
    Null,
    Tombstone,
    Full(AnswerId),
    Hidden(AnswerId),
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
        if let Bucket::Full(id) | Bucket::Hidden(id) = self { Some(id) } else { None }
    }
}

/// An answer in a table. A bucket points to its `case`, so only a relocation may change it.
#[derive(Clone, PartialEq, Eq)]
pub struct TableAnswer {
    pub case: CachedCase,
    pub selector: u64,
    pub tokens: Box<[u64]>,
}

impl TableAnswer {
    /// The same answer, with each of the VM's words as `mapper` gives it.
    pub fn mapped(&self, mapper: &mut WordMapper<'_>) -> TableAnswer {
        TableAnswer {
            case: mapper.case(self.case),
            selector: mapper.word(WordRole::Selector, self.selector),
            tokens: mapper.tokens(&self.tokens),
        }
    }
}

pub type TableAnswers = Slab<AnswerId, TableAnswer>;

impl LookupTable {
    pub fn new() -> LookupTable {
        let buckets = Arc::new(Buckets::new(multipliers(0), [None; FEWEST_BUCKETS].into_iter()));
        LookupTable {
            cell: Arc::new(TableCell::new(&buckets)),
            buckets,
            contents: vec![Bucket::Null; FEWEST_BUCKETS],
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
    pub fn address(&self) -> NonZeroU64 {
        NonZeroU64::new(Arc::as_ptr(&self.cell) as u64).expect("an address is not zero")
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of answers, with the hidden ones.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Every answer, with the hidden ones.
    pub fn ids(&self) -> impl Iterator<Item = AnswerId> {
        self.contents.iter().filter_map(|bucket| bucket.answer())
    }

    /// The answers that readers find.
    pub fn shown_ids(&self) -> impl Iterator<Item = AnswerId> {
        let shown = self.contents.iter().filter(|bucket| matches!(bucket, Bucket::Full(_)));
        shown.filter_map(|bucket| bucket.answer())
    }

    /// The first bucket, from the key's home on, that `ends` accepts.
    #[inline]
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

    /// The bucket of an answer that the table has.
    #[inline]
    fn index_of(&self, id: AnswerId, all: &TableAnswers) -> usize {
        self.search(all[id].case.key, |bucket| bucket.answer() == Some(id))
    }

    /// The answer for `key`, even if it is hidden.
    #[inline]
    pub fn get(&self, key: Keys, all: &TableAnswers) -> Option<AnswerId> {
        let ends = |bucket| match bucket {
            Bucket::Null => true,
            Bucket::Tombstone => false,
            Bucket::Full(id) | Bucket::Hidden(id) => all[id].case.key == key,
        };
        self.contents[self.search(key, ends)].answer()
    }

    /// Hides an answer that the table has. Returns false if it is hidden already.
    pub fn hide(&mut self, id: AnswerId, all: &TableAnswers) -> bool {
        let index = self.index_of(id, all);
        self.buckets.empty(index, true);
        std::mem::replace(&mut self.contents[index], Bucket::Hidden(id)) == Bucket::Full(id)
    }

    /// Whether an answer that the table has is [hidden](Self::hide).
    pub fn is_hidden(&self, id: AnswerId, all: &TableAnswers) -> bool {
        self.contents[self.index_of(id, all)] == Bucket::Hidden(id)
    }

    /// Lets readers find an answer again. Returns false if it was not hidden.
    pub fn show(&mut self, id: AnswerId, all: &TableAnswers) -> bool {
        let index = self.index_of(id, all);
        let was_hidden = self.contents[index] == Bucket::Hidden(id);
        if was_hidden {
            self.contents[index] = Bucket::Full(id);
            self.buckets.fill(index, &all[id].case);
        }
        was_hidden
    }

    /// Adds an answer whose key the table does not have.
    #[inline]
    pub fn insert(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) {
        self.len += 1;
        if self.len >= self.next_doubling {
            self.reseeds = RESEEDS;
            self.next_doubling = 2 * self.len;
        }
        let case = &all[id].case;
        let index = self.search(case.key, |bucket| bucket.answer().is_none());
        if self.contents[index] == Bucket::Null {
            self.used += 1;
        }
        self.contents[index] = Bucket::Full(id);
        self.buckets.fill(index, case);
        let displacement = self.displacement_of(case.key, index);
        self.displacement += displacement;

        if displacement > 0 && self.len <= MOST_KEYS_ALL_AT_HOME && self.reseeds > 0 {
            self.reseeds -= 1;
            self.rebuild(Aim::AllAtHome, all, garbage);
        } else if 2 * self.used > self.contents.len() || self.is_clustered(index) {
            self.rebuild(Aim::Spread, all, garbage);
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

    /// Removes an answer that the table has.
    #[inline]
    pub fn remove(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) {
        let key = all[id].case.key;
        let index = self.index_of(id, all);
        self.displacement -= self.displacement_of(key, index);
        // A search must go on past this bucket only if the next is in use.
        let needs_tombstone =
            self.contents[(index + 1) & (self.contents.len() - 1)] != Bucket::Null;
        if needs_tombstone {
            self.contents[index] = Bucket::Tombstone;
        } else {
            self.contents[index] = Bucket::Null;
            self.used -= 1;
        }
        safeguard!("bucket-not-emptied", self.buckets.empty(index, needs_tombstone));
        self.len -= 1;
        if self.contents.len() > 8 * SPARSENESS * (self.len + FEWEST_BUCKETS) {
            self.rebuild(Aim::Spread, all, garbage);
        }
    }

    /// Replaces each answer by what `map` makes of it, and returns the ids of those that changed.
    /// If any does, no reader may be in the table (rule `stopped-world`).
    pub fn rewrite(
        &mut self,
        all: &mut TableAnswers,
        garbage: &mut TableGarbage,
        mut map: impl FnMut(&TableAnswer) -> TableAnswer,
    ) -> Vec<AnswerId> {
        let mut replaced = Vec::new();
        for id in self.ids() {
            let answer = map(&all[id]);
            if answer != all[id] {
                all[id] = answer;
                replaced.push(id);
            }
        }
        // Writing a record ends the borrow that its bucket's pointer came from. So the buckets are
        // made again even if no key has changed.
        if !replaced.is_empty() {
            let aim = if self.len <= MOST_KEYS_ALL_AT_HOME { Aim::AllAtHome } else { Aim::Spread };
            self.rebuild(aim, all, garbage);
        }
        replaced
    }

    /// Makes new buckets, with no tombstones but for hidden answers. It keeps the hash if that meets `aim`.
    #[cold]
    fn rebuild(&mut self, aim: Aim, all: &TableAnswers, garbage: &mut TableGarbage) {
        let count = (SPARSENESS * (self.len + FEWEST_BUCKETS)).next_power_of_two();
        let keys = Vec::from_iter(self.ids().map(|id| all[id].case.key));
        let low_enough = if aim == Aim::AllAtHome { 0 } else { self.len / 4 + 1 };
        let seed = spread::choose_seed(&keys, count, self.seed, low_enough);
        self.has_no_good_hash = seed.is_none();
        self.seed = seed.unwrap_or(self.seed);

        let old_contents = std::mem::replace(&mut self.contents, vec![Bucket::Null; count]);
        let answers = old_contents.into_iter().filter(|bucket| bucket.answer().is_some());
        self.used = self.len;
        self.displacement = 0;
        for (answer, key) in answers.zip(keys) {
            let mut index = Buckets::home_among(multipliers(self.seed), 64 - count.ilog2(), key);
            while self.contents[index] != Bucket::Null {
                index = (index + 1) & (count - 1);
                self.displacement += 1;
            }
            self.contents[index] = answer;
        }
        let cases = self.contents.iter().map(|bucket| match *bucket {
            Bucket::Null => None,
            Bucket::Full(id) => Some(&all[id].case),
            Bucket::Tombstone | Bucket::Hidden(_) => Some(&TOMBSTONE),
        });
        let buckets = Arc::new(Buckets::new(multipliers(self.seed), cases));
        self.cell.publish(&buckets);
        let old = std::mem::replace(&mut self.buckets, buckets);
        let bytes = old.heap_bytes();
        safeguard!("buckets-freed-at-once", garbage.retire(old, bytes));
    }

    /// Retires a table that is empty, and that no site or directory leads to any longer.
    pub fn close(self, garbage: &mut TableGarbage) {
        let bytes = self.buckets.heap_bytes();
        garbage.retire(self.cell, 0);
        garbage.retire(self.buckets, bytes);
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
            let mut garbage = TableGarbage::new(Arc::new(Garbage::new(0)));
            let mut table = LookupTable::new();
            let mut all = TableAnswers::default();
            let mut model = HashMap::new();
            let ids = 2 << random.u8(..10);
            let shift = random.u8(..54);
            for step in 0..2000 {
                let key =
                    Keys { first: random.u64(..ids) << shift, second: random.u64(..=seed % 2) };
                let known = model.remove(&key);
                assert_eq!(table.get(key, &all), known, "seed {seed}");
                // SAFETY: nothing is reclaimed.
                assert_eq!(unsafe { table.cell.find(key) }, known.map(|id| &all[id].case));
                if let Some(id) = known {
                    table.remove(id, &all, &mut garbage);
                } else {
                    let case = CachedCase { key, action: Action::constant(step), counter: None };
                    let id = all.insert(TableAnswer { case, selector: 0, tokens: [].into() });
                    table.insert(*model.entry(key).or_insert(id), &all, &mut garbage);
                }
            }
            let displacement = |(index, bucket): (usize, &Bucket)| {
                Some(table.displacement_of(all[bucket.answer()?].case.key, index))
            };
            let total: usize = table.contents.iter().enumerate().filter_map(displacement).sum();
            assert_eq!(table.displacement, total, "seed {seed}");
            for id in model.into_values() {
                table.remove(id, &all, &mut garbage);
            }
            assert!(table.is_empty() && table.contents.len() <= 256);
        }
    }
}
