//! The call counters of one site, which stubs and lookups share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::case_set::Cases;
use super::draft::Draft;
use crate::host_memory::add_to_counter;
use crate::stubs::key::Keys;
use crate::stubs::plan::{Counter, MAX_GUARDS, Otherwise};
use crate::words::Words;

const REMAINDER: usize = MAX_GUARDS;

/// A key keeps its counter for as long as it is a case, whichever stub is counting.
#[derive(Default)]
pub struct Counters {
    counters: Arc<[AtomicU64; MAX_GUARDS + 1]>,
    keys: [Option<Keys>; MAX_GUARDS],
    /// A case set may have had their addresses, so freeing them must wait for a grace period.
    is_shared: bool,
}

impl Counters {
    pub fn heap_bytes(&self) -> usize {
        size_of::<Counters>() + size_of_val(&*self.counters)
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Gives each case a counter. Calls to keys that are no longer cases join the remainder.
    pub fn follow(&mut self, cases: Cases<'_>) {
        self.is_shared |= !cases.is_unlinked();
        let cases = cases.list;
        for (key, counter) in self.keys.iter_mut().zip(self.counters.iter()) {
            if key.take_if(|key| cases.iter().all(|case| case.key != *key)).is_some() {
                add_to_counter(&self.counters[REMAINDER], counter.load(Ordering::Relaxed));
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

    /// Puts the counters in the plan of `draft`.
    pub fn count_in(&mut self, draft: &mut Draft) {
        self.follow(draft.cases());
        draft.list.iter_mut().for_each(|case| case.counter = self.address(Some(case.key)));
        let has_remainder = draft.extras.otherwise != Otherwise::Miss;
        draft.extras.remainder = self.address(None).filter(|_| has_remainder);
    }

    /// The counter of a case's key; for any other key, or none, the remainder.
    fn index(&self, key: Option<Keys>) -> usize {
        self.keys.iter().position(|&own| own.is_some() && own == key).unwrap_or(REMAINDER)
    }

    fn address(&self, key: Option<Keys>) -> Option<Counter> {
        Counter::new(self.counters[self.index(key)].as_ptr() as u64)
    }

    pub fn count(&self, key: Keys) {
        add_to_counter(&self.counters[self.index(Some(key))], 1);
    }

    /// A stub takes back its count when it misses, and a lost update may take one too many.
    pub fn calls(&self, key: Option<Keys>) -> u64 {
        (self.counters[self.index(key)].load(Ordering::Relaxed) as i64).max(0) as u64
    }

    pub fn relocate(&mut self, words: &mut Words) {
        self.keys.iter_mut().flatten().for_each(|key| *key = words.keys(*key));
    }

    pub fn clear(&self) {
        self.counters.iter().for_each(|counter| counter.store(0, Ordering::Relaxed));
    }
}
