//! The call counters of one site, which its stub and its lookups share.
//!
//! A bound or megamorphic site counts only a few receivers by name, and a hot one may come after
//! those. So it *samples* the others. Once their calls reach a threshold, they miss until one has
//! proved common or several have not. The threshold then rises by a share of the count, so a site
//! takes a number of samples that is logarithmic in its calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::case_set::Cases;
use super::draft::Draft;
use crate::host_memory::add_to_counter;
use crate::stubs::key::Keys;
use crate::stubs::plan::{Counter, MAX_GUARDS, Otherwise, SAMPLE_THRESHOLD};
use crate::words::WordMapper;

/// The index of the last counter, which has the calls that no case accounts for.
const REMAINDER: usize = MAX_GUARDS;
/// The index of the word with the count at which those calls are next sampled.
const THRESHOLD: usize = REMAINDER + SAMPLE_THRESHOLD as usize / size_of::<AtomicU64>();

/// The calls before the first sample. They are few, since a VM may count only for a short while.
const CALLS_BEFORE_SAMPLING: u64 = 61;
/// The fewest calls between two samples, each call of which is a miss. It is prime, so that samples
/// do not fall in step with a loop.
const CALLS_BETWEEN_SAMPLES: u64 = 509;
/// The threshold also rises by this share of the count.
const SHARE_BETWEEN_SAMPLES: u64 = 8;
/// The most calls in a sample.
const SAMPLE_CALLS: usize = 16;
/// A receiver with this many of them is common. That is a quarter, the least that makes one hot.
const COMMON_CALLS: usize = 4;

/// A site's counts at one moment.
pub struct CallCounts {
    /// The calls of each of its cases, in their order.
    pub by_case: Vec<u64>,
    /// The calls of all other receivers.
    pub others: u64,
}

impl CallCounts {
    pub fn total(&self) -> u64 {
        self.by_case.iter().copied().fold(self.others, u64::saturating_add)
    }
}

/// What a sample has shown of a receiver that has no counter.
pub struct Sample {
    /// About how many calls it has made.
    pub calls: u64,
    /// The site's counts, to compare that with.
    pub counts: CallCounts,
}

/// A counter for each of a site's cases, and one for the remainder. A key keeps its counter for as
/// long as it is a case, however often the site's stub is replaced.
pub struct Counters {
    /// Stubs have these addresses in their code, so the counters must not move with this struct.
    counters: Arc<[AtomicU64; THRESHOLD + 1]>,
    /// The key that each counter belongs to, or `None` if it is unused.
    keys: [Option<Keys>; MAX_GUARDS],
    /// A case set may have had the counters' addresses, so freeing them must wait for a grace
    /// period.
    is_shared: bool,
    /// The keys of the calls in the sample so far. They are only compared with later ones, so a
    /// relocation need not know of them.
    sampled: Vec<Keys>,
}

impl Default for Counters {
    fn default() -> Counters {
        let mut counters = Counters {
            counters: Arc::default(),
            keys: [None; MAX_GUARDS],
            is_shared: false,
            sampled: Vec::new(),
        };
        counters.end_sample();
        counters
    }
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
        self.counters[self.index(key)].load(Ordering::Relaxed)
    }

    /// The counts of a site that has these cases.
    pub fn counts(&self, cases: Cases<'_>) -> CallCounts {
        CallCounts {
            by_case: cases.list.iter().map(|case| self.calls(Some(case.key))).collect(),
            others: self.calls(None),
        }
    }

    /// Adds a call that missed to the sample, if one is being taken. Returns that if it shows that
    /// `key` is common.
    pub fn sample(&mut self, key: Keys, cases: Cases<'_>) -> Option<Sample> {
        let others = self.calls(None);
        let is_due = others >= self.counters[THRESHOLD].load(Ordering::Relaxed);
        if !is_due || self.index(Some(key)) != REMAINDER {
            return None;
        }
        self.sampled.push(key);
        let taken = self.sampled.len();
        let own = self.sampled.iter().filter(|&&other| other == key).count();
        if own == COMMON_CALLS || taken == SAMPLE_CALLS {
            self.end_sample();
        }
        let calls = others / taken as u64 * own as u64;
        (own == COMMON_CALLS).then(|| Sample { calls, counts: self.counts(cases) })
    }

    fn end_sample(&mut self) {
        self.sampled = Vec::new();
        let others = self.calls(None);
        let next = match others {
            0 => CALLS_BEFORE_SAMPLING,
            _ => others.saturating_add(others / SHARE_BETWEEN_SAMPLES + CALLS_BETWEEN_SAMPLES),
        };
        self.counters[THRESHOLD].store(next, Ordering::Relaxed);
    }

    pub fn map_words(&mut self, mapper: &mut WordMapper<'_>) {
        for key in self.keys.iter_mut().flatten() {
            *key = mapper.keys(*key);
        }
    }

    pub fn clear(&mut self) {
        for counter in self.counters.iter() {
            counter.store(0, Ordering::Relaxed);
        }
        self.end_sample();
    }
}
