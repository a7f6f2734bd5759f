//! The call counters of one site, which stubs and lookups share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::stubs::plan::{Counter, Guard, MAX_GUARDS};

const REMAINDER: usize = MAX_GUARDS;

/// Adds as a stub does, with no atomic operation: racing threads may lose counts.
#[inline]
pub fn add(counter: &AtomicU64, calls: u64) {
    counter.store(counter.load(Ordering::Relaxed).wrapping_add(calls), Ordering::Relaxed);
}

/// A key keeps its counter for as long as it is a case, whichever stub is counting.
#[derive(Default)]
pub struct Tally {
    counters: Arc<[AtomicU64; MAX_GUARDS + 1]>,
    keys: [Option<u64>; MAX_GUARDS],
    /// A shape has had its counters' addresses, so it must wait for a grace period.
    pub is_shared: bool,
}

impl Tally {
    pub fn heap_bytes(&self) -> usize {
        size_of::<Tally>() + size_of_val(&*self.counters)
    }

    /// Gives each case a counter. Calls to keys that are no longer cases join the remainder.
    pub fn assign(&mut self, cases: &[Guard]) {
        for (key, counter) in self.keys.iter_mut().zip(self.counters.iter()) {
            if key.take_if(|key| cases.iter().all(|case| case.key != *key)).is_some() {
                add(&self.counters[REMAINDER], counter.load(Ordering::Relaxed));
            }
        }
        for case in cases {
            let unused = self.keys.iter().position(Option::is_none);
            if let (REMAINDER, Some(index)) = (self.index(Some(case.key)), unused) {
                self.keys[index] = Some(case.key);
                self.counters[index].store(0, Ordering::Relaxed);
            }
        }
    }

    /// The counter of a case's key; for any other key, or none, the remainder.
    fn index(&self, key: Option<u64>) -> usize {
        self.keys.iter().position(|&own| own.is_some() && own == key).unwrap_or(REMAINDER)
    }

    pub fn address(&self, key: Option<u64>) -> Option<Counter> {
        Counter::new(self.counters[self.index(key)].as_ptr() as u64)
    }

    pub fn count(&self, key: u64) {
        add(&self.counters[self.index(Some(key))], 1);
    }

    /// A stub takes back its count when it misses, and a lost update may take one too many.
    pub fn calls(&self, key: Option<u64>) -> u64 {
        (self.counters[self.index(key)].load(Ordering::Relaxed) as i64).max(0) as u64
    }

    pub fn clear(&self) {
        self.counters.iter().for_each(|counter| counter.store(0, Ordering::Relaxed));
    }
}
