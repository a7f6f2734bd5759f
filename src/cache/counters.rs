//! The call counters of one site, which its stub and its lookups share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::case_set::Cases;
use super::draft::Draft;
use crate::host_memory::add_to_counter;
use crate::stubs::key::Keys;
use crate::stubs::plan::{Counter, MAX_GUARDS, Otherwise};
use crate::words::WordMapper;

/// The index of the last counter, which has the calls that no case accounts for.
const REMAINDER: usize = MAX_GUARDS;

/// A site's counts at one moment.
pub struct CallCounts {
    /// The calls of each of its cases, in their order.
    pub by_case: Vec<u64>,
    /// The calls of all other receivers.
    pub others: u64,
}

/// A counter for each of a site's cases, and one for the remainder. A key keeps its counter for as
/// long as it is a case, however often the site's stub is replaced.
#[derive(Default)]
pub struct Counters {
    /// Stubs have these addresses in their code, so the counters must not move with this struct.
    counters: Arc<[AtomicU64; MAX_GUARDS + 1]>,
    /// The key that each counter belongs to, or `None` if it is unused.
    keys: [Option<Keys>; MAX_GUARDS],
    /// A case set may have had the counters' addresses, so freeing them must wait for a grace
    /// period.
    is_shared: bool,
}

impl Counters {
    pub fn heap_bytes(&self) -> usize {
        size_of::<Counters>() + size_of_val(&*self.counters)
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Gives each of `cases` a counter. The calls of keys that are no longer cases join the
    /// remainder.
    pub fn follow(&mut self, cases: Cases<'_>) {
        self.is_shared |= !cases.is_unlinked();
        for (key, counter) in self.keys.iter_mut().zip(self.counters.iter()) {
            if key.is_some_and(|key| cases.action_for(key).is_none()) {
                *key = None;
                add_to_counter(&self.counters[REMAINDER], counter.load(Ordering::Relaxed));
            }
        }
        for case in cases.list {
            if self.index(Some(case.key)) == REMAINDER
                && let Some(unused) = self.keys.iter().position(Option::is_none)
            {
                self.keys[unused] = Some(case.key);
                self.counters[unused].store(0, Ordering::Relaxed);
            }
        }
    }

    /// Puts the counters' addresses in `draft`, so that its stub and its lookups count.
    pub fn put_in(&mut self, draft: &mut Draft) {
        self.follow(draft.cases());
        for case in &mut draft.list {
            case.counter = self.address(Some(case.key));
        }
        // A miss is counted by the miss itself, and not by the stub.
        let serves_others = draft.extras.otherwise != Otherwise::Miss;
        draft.extras.remainder = if serves_others { self.address(None) } else { None };
    }

    /// The index of the counter for a case's key. For any other key, or none, it is the
    /// remainder's.
    fn index(&self, key: Option<Keys>) -> usize {
        self.keys.iter().position(|&own| own.is_some() && own == key).unwrap_or(REMAINDER)
    }

    fn address(&self, key: Option<Keys>) -> Option<Counter> {
        Counter::new(self.counters[self.index(key)].as_ptr() as u64)
    }

    /// Counts one call that missed.
    pub fn count(&self, key: Keys) {
        add_to_counter(&self.counters[self.index(Some(key))], 1);
    }

    /// The calls of a case's key, or with no key those of the remainder.
    pub fn calls(&self, key: Option<Keys>) -> u64 {
        // A stub takes back its count when it misses. If a racing thread lost the count but not the
        // taking back, the counter is below zero.
        let calls = self.counters[self.index(key)].load(Ordering::Relaxed).cast_signed();
        calls.max(0).cast_unsigned()
    }

    pub fn map_words(&mut self, mapper: &mut WordMapper<'_>) {
        for key in self.keys.iter_mut().flatten() {
            *key = mapper.keys(*key);
        }
    }

    pub fn clear(&self) {
        for counter in self.counters.iter() {
            counter.store(0, Ordering::Relaxed);
        }
    }
}
