//! What has been unlinked, but may still be running or being read (rule 8).
//!
//! Each part keeps its own garbage, under its own lock. Retiring notes the tick, and an epoch
//! ends one, so a thing must be retired only *after* the last way to it has been cut.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::{Clock, Tick};
use crate::types::id::Id;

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

    fn subtract(&self, stamp: Stamp) {
        self.bytes.fetch_sub(stamp.bytes, Relaxed);
    }

    /// Whether the grace period of `epoch` covers what has `stamp`. If so it no longer counts.
    fn expires(&self, stamp: Stamp, epoch: Tick) -> bool {
        let is_due = stamp.retired <= epoch;
        if is_due {
            self.subtract(stamp);
        }
        is_due
    }
}

#[derive(Clone, Copy)]
struct Stamp {
    retired: Tick,
    bytes: usize,
}

/// Things that will never be used again, oldest first.
pub struct Retired<T>(Vec<(Stamp, T)>);

impl<T> Default for Retired<T> {
    fn default() -> Self {
        Retired(Vec::new())
    }
}

impl<T> Retired<T> {
    pub fn push(&mut self, thing: T, heap_bytes: usize, garbage: &Garbage) {
        self.0.push((garbage.add(heap_bytes + size_of::<(Stamp, T)>()), thing));
    }

    /// Takes out what was retired by `epoch`.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<T> {
        let due = self.0.iter().take_while(|(stamp, _)| garbage.expires(*stamp, epoch)).count();
        let later = self.0.split_off(due);
        std::mem::replace(&mut self.0, later).into_iter().map(|(_, thing)| thing).collect()
    }
}

/// Interned records that nothing uses. Until one is reclaimed it can be taken up again, so what
/// sites pass through on their way is made once, even if the VM never reclaims.
pub struct Idle<I>(FxHashMap<I, Stamp>);

impl<I> Default for Idle<I> {
    fn default() -> Self {
        Idle(FxHashMap::default())
    }
}

impl<I: Id> Idle<I> {
    pub fn insert(&mut self, id: I, heap_bytes: usize, garbage: &Garbage) {
        self.0.insert(id, garbage.add(heap_bytes + size_of::<(I, Stamp)>()));
    }

    pub fn revive(&mut self, id: I, garbage: &Garbage) {
        if let Some(stamp) = self.0.remove(&id) {
            garbage.subtract(stamp);
        }
    }

    /// Takes out what has been idle since `epoch`.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<I> {
        let due = self.0.extract_if(|_, stamp| garbage.expires(*stamp, epoch));
        let mut due: Vec<I> = due.map(|(id, _)| id).collect();
        // A scan costs by capacity.
        self.0.shrink_to(4 * self.0.len());
        due.sort_unstable_by_key(|id| id.index());
        due
    }
}
