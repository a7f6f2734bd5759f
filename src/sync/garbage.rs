//! What has been unlinked, but may still be running or being read (rule 8).
//!
//! Each part keeps its own garbage, under its own lock. Retiring notes the tick, and an epoch
//! ends one, so a thing must be retired only *after* the last way to it has been cut.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::{Clock, Tick};
use crate::types::id::Id;
use crate::types::shrink::shrink_map;

/// A tiny budget for code is no reason to stop caching data.
const LOWEST_LIMIT: usize = 1 << 20;

/// An engine's clock, and the heap memory that all its parts have waiting.
pub struct Garbage {
    pub clock: Clock,
    bytes: AtomicUsize,
    limit: usize,
}

impl Garbage {
    pub fn new(budget: usize) -> Garbage {
        Garbage { clock: Clock::new(), bytes: AtomicUsize::new(0), limit: budget.max(LOWEST_LIMIT) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Whether a VM that does not reclaim has left so much that caching must stop.
    #[inline]
    pub fn is_over_limit(&self) -> bool {
        self.bytes() > self.limit
    }

    fn add(&self, bytes: usize) -> Stamp {
        self.bytes.fetch_add(bytes, Relaxed);
        Stamp { retired: self.clock.now(), bytes }
    }

    /// For garbage that is in no list of this module's. Its keeper [subtracts](Self::subtract) it.
    pub fn count(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn subtract(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }
}

#[derive(Clone, Copy)]
struct Stamp {
    retired: Tick,
    bytes: usize,
}

/// Things that will never be used again, oldest first.
pub struct Retired<T>(VecDeque<(Stamp, T)>);

impl<T> Default for Retired<T> {
    fn default() -> Self {
        Retired(VecDeque::new())
    }
}

impl<T> Retired<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, thing: T, heap_bytes: usize, garbage: &Garbage) {
        self.0.push_back((garbage.add(heap_bytes + size_of::<(Stamp, T)>()), thing));
    }

    /// As [`push`](Self::push) for each, with one look at the clock.
    pub fn extend(
        &mut self,
        things: impl ExactSizeIterator<Item = T>,
        each_bytes: usize,
        garbage: &Garbage,
    ) {
        let bytes = each_bytes + size_of::<(Stamp, T)>();
        if things.len() > 0 {
            let Stamp { retired, .. } = garbage.add(things.len() * bytes);
            self.0.extend(things.map(|thing| (Stamp { retired, bytes }, thing)));
        }
    }

    /// Takes out what was retired by `epoch`.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<T> {
        let due = self.0.partition_point(|(stamp, _)| stamp.retired <= epoch);
        garbage.subtract(self.0.range(..due).map(|(stamp, _)| stamp.bytes).sum());
        let things = self.0.drain(..due).map(|(_, thing)| thing).collect();
        if self.0.len() <= self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
        things
    }
}

/// Interned records that nothing uses. Until one is reclaimed it can be taken up again, so what
/// sites pass through on their way is made once, even if the VM never reclaims.
pub struct Idle<I> {
    stamps: FxHashMap<I, Stamp>,
    by_age: ByAge<I>,
}

impl<I> Default for Idle<I> {
    fn default() -> Self {
        Idle { stamps: FxHashMap::default(), by_age: ByAge::default() }
    }
}

impl<I: Id + Ord> Idle<I> {
    pub fn is_empty(&self) -> bool {
        self.stamps.is_empty()
    }

    /// The record has lost its last user.
    #[inline]
    pub fn insert(&mut self, id: I, heap_bytes: usize, garbage: &Garbage) {
        let stamp = garbage.add(heap_bytes + size_of::<(I, Stamp)>() + size_of::<(Tick, I)>());
        self.stamps.insert(id, stamp);
        self.by_age.insert(stamp.retired, id);
    }

    /// The record has a user again.
    #[inline]
    pub fn revive(&mut self, id: I, garbage: &Garbage) {
        if let Some(stamp) = self.stamps.remove(&id) {
            self.by_age.remove(stamp.retired, id);
            garbage.subtract(stamp.bytes);
        }
    }

    /// Takes out what has been idle since `epoch`.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<I> {
        let due = self.by_age.take_due(epoch);
        let stamps = due.iter().map(|id| self.stamps.remove(id).expect("an idle record"));
        garbage.subtract(stamps.map(|stamp| stamp.bytes).sum());
        shrink_map(&mut self.stamps);
        due
    }
}

/// The names of things that wait for a grace period, and may stop waiting before it is over. They
/// are in order of their ticks, so that reclaiming an old epoch passes nothing newer.
pub struct ByAge<K>(BTreeSet<(Tick, K)>);

impl<K> Default for ByAge<K> {
    fn default() -> Self {
        ByAge(BTreeSet::new())
    }
}

impl<K: Ord + Copy> ByAge<K> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, since: Tick, name: K) {
        self.0.insert((since, name));
    }

    /// `since` is the tick that it was inserted with.
    pub fn remove(&mut self, since: Tick, name: K) {
        self.0.remove(&(since, name));
    }

    /// Takes out what has waited since `epoch`.
    pub fn take_due(&mut self, epoch: Tick) -> Vec<K> {
        let mut due = Vec::new();
        while let Some(&(since, name)) = self.0.first()
            && since <= epoch
        {
            self.remove(since, name);
            due.push(name);
        }
        due
    }
}
