//! *Garbage*: what nothing leads to any longer, but a thread may still be running or reading (rule
//! `grace-period`).
//!
//! Each part of the engine keeps its own garbage, under its own lock, in a [`Retired`] or an
//! [`Idle`] list. Putting a thing there notes the current tick, and reclaiming an epoch frees all
//! that has that tick or an earlier one. So a thing must go on a list only *after* the last way to
//! it has been cut.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::clock::{Clock, Tick};
use super::rounds::Round;
use super::waiting::Waiting;
use crate::id::Id;
use crate::util::shrink::shrink_queue;

/// The limit on garbage is the budget for code, but at least this: a tiny budget for code is no
/// reason to stop caching data.
const LOWEST_LIMIT: usize = 1 << 20;
/// A reclaim is worth its cost once it would free this share of the limit: 1 MiB by default.
const WORTHWHILE_SHARE: usize = 256;

/// What all of an engine's lists of garbage share: the clock, and the counts of the heap memory in
/// them and of reclaims.
pub struct Garbage {
    pub clock: Clock,
    bytes: AtomicUsize,
    limit: usize,
    reclaims: AtomicU64,
}

impl Garbage {
    pub fn new(budget: usize) -> Garbage {
        Garbage {
            clock: Clock::new(),
            bytes: AtomicUsize::new(0),
            limit: budget.max(LOWEST_LIMIT),
            reclaims: AtomicU64::new(0),
        }
    }

    /// The current round. It decides only when a cache is looked at again, so nothing is ordered by
    /// it.
    #[inline]
    pub fn round(&self) -> Round {
        Round(self.reclaims.load(Relaxed))
    }

    /// Counts a reclaim.
    pub fn end_round(&self) {
        self.reclaims.fetch_add(1, Relaxed);
    }

    /// The budget, as it applies to heap memory.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The least memory that is worth a reclaim.
    pub fn worthwhile_bytes(&self) -> usize {
        self.limit / WORTHWHILE_SHARE
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Whether a VM that does not reclaim has left so much that caching must stop.
    #[inline]
    pub fn is_over_limit(&self) -> bool {
        self.bytes() > self.limit
    }

    /// Whether there is room for garbage that only makes a cache better, as an eviction's does. The
    /// other half of the limit is kept for sites that have nothing cached.
    #[inline]
    pub fn has_room_to_spare(&self) -> bool {
        self.bytes() <= self.limit / 2
    }

    fn add(&self, bytes: usize) -> Receipt {
        self.bytes.fetch_add(bytes, Relaxed);
        Receipt { retired: self.clock.now(), bytes }
    }

    /// Counts garbage that is in no list of this module's. Its keeper must
    /// [subtract](Self::subtract) it when it is freed.
    pub fn count(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn subtract(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }
}

/// When a thing became garbage, and how much heap memory it holds.
#[derive(Clone, Copy)]
struct Receipt {
    retired: Tick,
    bytes: usize,
}

/// Things that will never be used again, oldest first.
pub struct Retired<T>(VecDeque<(Receipt, T)>);

impl<T> Default for Retired<T> {
    fn default() -> Self {
        Retired(VecDeque::new())
    }
}

impl<T> Retired<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Retires `thing`, which owns `heap_bytes` besides its own.
    pub fn push(&mut self, thing: T, heap_bytes: usize, garbage: &Garbage) {
        self.0.push_back((garbage.add(heap_bytes + size_of::<(Receipt, T)>()), thing));
    }

    /// As [`push`](Self::push) for each, with one look at the clock.
    pub fn extend(
        &mut self,
        things: impl ExactSizeIterator<Item = T>,
        each_bytes: usize,
        garbage: &Garbage,
    ) {
        let bytes = each_bytes + size_of::<(Receipt, T)>();
        if things.len() > 0 {
            let Receipt { retired, .. } = garbage.add(things.len() * bytes);
            self.0.extend(things.map(|thing| (Receipt { retired, bytes }, thing)));
        }
    }

    /// Takes out what was retired before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<T> {
        let mut due = Vec::new();
        let mut freed_bytes = 0;
        while let Some((receipt, thing)) =
            self.0.pop_front_if(|(receipt, _)| receipt.retired <= epoch)
        {
            due.push(thing);
            freed_bytes += receipt.bytes;
        }
        garbage.subtract(freed_bytes);
        shrink_queue(&mut self.0);
        due
    }
}

/// The ids of shared records, such as stubs, that have no user now. Until one is reclaimed it can
/// be taken up again. So a state that many sites pass through is made once, even if the VM never
/// reclaims.
pub struct Idle<I> {
    /// The heap memory that each record holds.
    bytes: Waiting<I, usize>,
}

impl<I> Default for Idle<I> {
    fn default() -> Self {
        Idle { bytes: Waiting::default() }
    }
}

impl<I: Id> Idle<I> {
    /// About what keeping track of one record takes.
    const OWN_BYTES: usize = 48;

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds a record that has lost its last user.
    pub fn insert(&mut self, id: I, heap_bytes: usize, garbage: &Garbage) {
        let receipt = garbage.add(heap_bytes + Self::OWN_BYTES);
        self.bytes.insert(id, receipt.retired, receipt.bytes);
    }

    /// Takes out a record that has a user again.
    pub fn revive(&mut self, id: I, garbage: &Garbage) {
        if let Some(bytes) = self.bytes.remove(id) {
            garbage.subtract(bytes);
        }
    }

    /// Takes out what became idle before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<I> {
        let mut due = Vec::new();
        let mut freed_bytes = 0;
        self.bytes.take_due(epoch, |id, bytes| {
            due.push(id);
            freed_bytes += bytes;
        });
        garbage.subtract(freed_bytes);
        due
    }
}
