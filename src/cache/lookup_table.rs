//! The one writer of a table that lookups read (rule 13).

use std::sync::Arc;

use super::hashed::Unlinked;
use crate::published::{Buckets, TableCell};
use crate::stubs::action::MIXER;
use crate::stubs::key::Keys;
use crate::stubs::plan::Guard;

const FEWEST_BUCKETS: usize = 8;
/// A rebuilt table has at least this many buckets for each key. It is rebuilt when half are in use.
const SPARSENESS: usize = 4;
/// A key away from home costs a mispredicted branch for good, so a table of up to this many is rebuilt
/// a few times for that alone, as it doubles.
const MOST_KEYS_APART: usize = 64;
const RESEEDS: u8 = 3;
/// Hashes that such a rebuilding tries.
const ATTEMPTS: u64 = 24;

pub struct LookupTable<T> {
    cell: Arc<TableCell>,
    buckets: Arc<Buckets>,
    /// What each bucket leads to.
    owned: Vec<Bucket<T>>,
    len: usize,
    /// Buckets that are not null.
    used: usize,
    reseeds: u8,
    /// The number of keys at which it gets more reseeds.
    next_doubling: usize,
    seed: u64,
}

enum Bucket<T> {
    Null,
    Tombstone,
    Full(Arc<T>),
}

impl<T> Bucket<T> {
    fn answer(&self) -> Option<&Arc<T>> {
        if let Bucket::Full(answer) = self { Some(answer) } else { None }
    }
}

fn multipliers(seed: u64) -> [u64; 2] {
    let mix = |word: u64| (word ^ word >> 29).wrapping_mul(MIXER).rotate_left(31);
    [1, 2].map(|half| mix(mix(seed.wrapping_mul(2).wrapping_add(half))) | 1)
}

impl<T: AsRef<Guard> + Send + Sync + 'static> LookupTable<T> {
    pub fn new() -> LookupTable<T> {
        let buckets = Arc::new(Buckets::new(multipliers(0), [None; FEWEST_BUCKETS].into_iter()));
        let (cell, owned) =
            (Arc::new(TableCell::new(&buckets)), [const { Bucket::Null }; FEWEST_BUCKETS].into());
        LookupTable { cell, buckets, owned, len: 0, used: 0, reseeds: 0, next_doubling: 0, seed: 0 }
    }

    /// The address of the cell, which lasts as long as the table.
    pub fn address(&self) -> u64 {
        Arc::as_ptr(&self.cell) as u64
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.owned.iter().filter_map(Bucket::answer)
    }

    fn position(&self, key: Keys) -> Option<usize> {
        let mut path =
            self.buckets.path(key).take_while(|&it| !matches!(self.owned[it], Bucket::Null));
        path.find(|&index| self.owned[index].answer().is_some_and(|it| (**it).as_ref().key == key))
    }

    pub fn get(&self, key: Keys) -> Option<&Arc<T>> {
        self.owned[self.position(key)?].answer()
    }

    /// Its key is absent.
    pub fn insert(&mut self, answer: Arc<T>, unlinked: &mut Unlinked) {
        self.len += 1;
        if self.len >= self.next_doubling {
            (self.reseeds, self.next_doubling) = (RESEEDS, 2 * self.len);
        }
        let mut path = self.buckets.path((*answer).as_ref().key).enumerate();
        let (steps, index) =
            path.find(|&(_, it)| self.owned[it].answer().is_none()).expect("a null bucket");
        self.used += usize::from(matches!(self.owned[index], Bucket::Null));
        self.buckets.set(index, Some((*answer).as_ref()));
        self.owned[index] = Bucket::Full(answer);
        let reseeds = steps > 0 && self.reseeds > 0 && self.len <= MOST_KEYS_APART;
        if reseeds || 2 * self.used > self.owned.len() {
            self.reseeds -= u8::from(reseeds);
            self.rebuild(if reseeds { ATTEMPTS } else { 0 }, unlinked);
        }
    }

    /// The answer is freed after a grace period.
    pub fn remove(&mut self, key: Keys, unlinked: &mut Unlinked) {
        let Some(index) = self.position(key) else { return };
        self.buckets.set(index, None);
        if let Bucket::Full(answer) = std::mem::replace(&mut self.owned[index], Bucket::Tombstone) {
            unlinked.retire(answer, 0);
        }
        self.len -= 1;
        if self.owned.len() > 8 * SPARSENESS * (self.len + FEWEST_BUCKETS) {
            self.rebuild(0, unlinked);
        }
    }

    /// Drops the tombstones, and keeps the hash unless one of `attempts` others is better.
    #[cold]
    fn rebuild(&mut self, attempts: u64, unlinked: &mut Unlinked) {
        let count = (SPARSENESS * (self.len + FEWEST_BUCKETS)).next_power_of_two();
        let home = |seed, answer: &T| {
            Buckets::home_among(multipliers(seed), 64 - count.ilog2(), answer.as_ref().key)
        };
        let mut taken = Vec::new();
        let mut best = (usize::MAX, self.seed);
        for seed in (self.seed..).take(attempts as usize) {
            taken.clear();
            taken.resize(count, false);
            let collisions = self
                .iter()
                .filter(|it| std::mem::replace(&mut taken[home(seed, it)], true))
                .count();
            best = best.min((collisions, seed));
            if collisions == 0 {
                break;
            }
        }
        self.seed = best.1;

        let mut owned = Vec::from_iter((0..count).map(|_| Bucket::Null));
        for bucket in std::mem::take(&mut self.owned) {
            let Bucket::Full(answer) = bucket else { continue };
            let mut path = (home(self.seed, &answer)..).map(|index| index % count);
            let index = path.find(|&index| owned[index].answer().is_none()).expect("a null bucket");
            owned[index] = Bucket::Full(answer);
        }
        let answers = owned.iter().map(|bucket| bucket.answer().map(|it| (**it).as_ref()));
        let buckets = Arc::new(Buckets::new(multipliers(self.seed), answers));
        self.cell.publish(&buckets);
        (self.owned, self.used) = (owned, self.len);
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
            let (mut table, mut model) = (LookupTable::<Guard>::new(), HashMap::new());
            let (ids, shift) = (2 << random.u8(..10), random.u8(..54));
            for step in 0..2000 {
                let key =
                    Keys { first: random.u64(..ids) << shift, second: random.u64(..=seed % 2) };
                // SAFETY: nothing is reclaimed.
                assert_eq!(
                    unsafe { table.cell.find(key) },
                    model.get(&key).copied(),
                    "seed {seed}"
                );
                if model.remove(&key).is_some() {
                    table.remove(key, &mut unlinked);
                } else {
                    let exit = *model.entry(key).or_insert(Exit::constant(step));
                    table.insert(Arc::new(Guard { key, exit, counter: None }), &mut unlinked);
                }
            }
            model.into_keys().for_each(|key| table.remove(key, &mut unlinked));
            assert!(table.is_empty() && table.owned.len() <= 256);
        }
    }
}
