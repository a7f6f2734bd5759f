//! One shard's cold table, which has the cases of the patch points that go to its cold stub (rule
//! `cold-table`). `stubs/cold.rs` says what it is for, and defines its format.
//!
//! The cold stub reads it with no lock. A case is added by one store, once it is whole. It is
//! removed by one store too, and freed after a grace period.

use std::sync::Arc;

use memoffset::offset_of;
use rustc_hash::FxHashMap;

use crate::address::ExecAddr;
use crate::os::{Host, Os};
use crate::stubs::cold::{self, ColdProbe};
use crate::stubs::handlers::Handlers;
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::stubs::record::ActionRecord;
use crate::stubs::table::Payload;
use crate::sync::{AtomicU64, Garbage, Ordering, Retired, Tick};
use crate::util::shrink::shrink_map;
use crate::words::WordMapper;

/// The number of buckets is two to this power.
const BUCKET_BITS: u8 = if Host::IS_MODEL { 1 } else { 9 };
/// A table with this many cases is emptied, to keep its chains short. The patch points that are
/// still in use then miss, and get stubs of their own.
const MOST_CASES: usize = 4 << BUCKET_BITS;

/// One key of one patch point, and its action.
#[repr(C)]
struct ColdCase {
    /// The cold stub adds to this with no atomic operation, so racing threads may lose counts.
    calls: std::sync::atomic::AtomicU64,
    origin: u64,
    key: Keys,
    next: AtomicU64,
    /// The callee, or else the tagged address of `record`.
    value: AtomicU64,
    record: ActionRecord,
}

const _: () = assert!(
    offset_of!(ColdCase, calls) == cold::CASE_CALLS as usize
        && offset_of!(ColdCase, origin) == cold::CASE_ORIGIN as usize
        && offset_of!(ColdCase, key) == cold::CASE_KEY as usize
        && offset_of!(ColdCase, key) + offset_of!(Keys, second) == cold::CASE_SECOND as usize
        && offset_of!(ColdCase, next) == cold::CASE_NEXT as usize
        && (Host::IS_MODEL || offset_of!(ColdCase, value) == cold::CASE_VALUE as usize)
);

impl ColdCase {
    fn new(origin: ExecAddr, case: &CachedCase, next: u64, handlers: &Handlers) -> Arc<ColdCase> {
        let new = Arc::new(ColdCase {
            calls: 0.into(),
            origin: origin.get(),
            key: case.key,
            next: AtomicU64::new(next),
            value: AtomicU64::new(0),
            record: ActionRecord::new(case.action, handlers),
        });
        new.set_value();
        new
    }

    /// Makes the value stand for the record's action.
    fn set_value(&self) {
        let in_record = || Payload::Mixed.value_of_record(&raw const self.record as u64);
        let value = Payload::Mixed.value(self.record.action()).unwrap_or_else(in_record);
        self.value.store(value, Ordering::Relaxed);
    }
}

/// The address of `case`, or zero, as a bucket or the case before it holds that.
fn link_to(case: Option<&Arc<ColdCase>>) -> u64 {
    case.map_or(0, |case| Arc::as_ptr(case) as u64)
}

/// The table, as its one writer has it: the holder of the shard's lock.
pub struct ColdTable {
    buckets: Vec<AtomicU64>,
    /// The cases of each bucket that has any. The chain starts at the last, and ends at the first.
    chains: FxHashMap<usize, Vec<Arc<ColdCase>>>,
    /// The number of cases in all the chains.
    len: usize,
    removed: Retired<Arc<ColdCase>>,
}

impl Default for ColdTable {
    fn default() -> ColdTable {
        ColdTable {
            buckets: (0..1 << BUCKET_BITS).map(|_| AtomicU64::new(0)).collect(),
            chains: FxHashMap::default(),
            len: 0,
            removed: Retired::default(),
        }
    }
}

impl ColdTable {
    /// What a cold stub for this table must know. It never changes.
    pub fn probe(&self) -> ColdProbe {
        ColdProbe { buckets: self.buckets.as_ptr() as u64, bits: BUCKET_BITS }
    }

    /// Gives the patch point at `origin` those of `cases` that it lacks. It has no others. All of
    /// them then have their whole number of calls left.
    pub fn serve(
        &mut self,
        origin: ExecAddr,
        cases: &[CachedCase],
        handlers: &Handlers,
        garbage: &Garbage,
    ) {
        if self.len >= MOST_CASES {
            self.clear(garbage);
        }
        let bucket = self.probe().bucket(origin.get());
        let chain = self.chains.entry(bucket).or_default();
        for case in cases {
            match chain.iter().find(|own| own.origin == origin.get() && own.key == case.key) {
                Some(own) => own.calls.store(0, Ordering::Relaxed),
                None => {
                    chain.push(ColdCase::new(origin, case, link_to(chain.last()), handlers));
                    self.len += 1;
                }
            }
        }
        let order =
            safeguard!("cold-case-linked-relaxed", Ordering::Release, mutant = Ordering::Relaxed);
        self.buckets[bucket].store(link_to(chain.last()), order);
    }

    /// Removes the cases of the patch point at `origin`. The cold stub sees that only after the
    /// next barrier.
    pub fn remove(&mut self, origin: ExecAddr, garbage: &Garbage) {
        let bucket = self.probe().bucket(origin.get());
        let Some(mut chain) = self.chains.remove(&bucket) else { return };
        let removed = Vec::from_iter(chain.extract_if(.., |case| case.origin == origin.get()));
        // A removed case keeps its own link, for a reader that is in it.
        let links = chain.iter().map(|case| &case.next).chain([&self.buckets[bucket]]);
        let targets = [None].into_iter().chain(chain.iter().map(Some));
        for (link, target) in links.zip(targets) {
            link.store(link_to(target), Ordering::Release);
        }
        if !chain.is_empty() {
            self.chains.insert(bucket, chain);
        }
        self.retire(removed, garbage);
    }

    #[cold]
    fn clear(&mut self, garbage: &Garbage) {
        for (bucket, chain) in std::mem::take(&mut self.chains) {
            self.buckets[bucket].store(0, Ordering::Release);
            self.retire(chain, garbage);
        }
    }

    fn retire(&mut self, cases: Vec<Arc<ColdCase>>, garbage: &Garbage) {
        self.len -= cases.len();
        garbage.clock.note_edit();
        mutant!("cold-case-freed-at-once", { return });
        self.removed.extend(cases.into_iter(), size_of::<ColdCase>(), garbage);
    }

    /// Replaces each of the VM's words, in the cases of the patch point at `origin`, by what
    /// `mapper` gives. No thread may be in the cold stub (rule `stopped-world`).
    pub fn map_words(
        &mut self,
        origin: ExecAddr,
        handlers: &Handlers,
        mapper: &mut WordMapper<'_>,
    ) {
        let Some(chain) = self.chains.get_mut(&self.probe().bucket(origin.get())) else { return };
        for case in chain.iter_mut().filter(|case| case.origin == origin.get()) {
            let case = Arc::get_mut(case).expect("a case that only its chain owns");
            case.key = mapper.keys(case.key);
            case.record = ActionRecord::new(mapper.action(case.record.action()), handlers);
            case.set_value();
        }
    }

    /// The number of cases that the patch point at `origin` has.
    pub fn count_of(&self, origin: ExecAddr) -> usize {
        let chain = self.chains.get(&self.probe().bucket(origin.get()));
        chain.into_iter().flatten().filter(|case| case.origin == origin.get()).count()
    }

    /// Whether any case waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        !self.removed.is_empty()
    }

    /// Frees the cases that were removed before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        self.removed.reclaim(epoch, garbage);
        shrink_map(&mut self.chains);
    }
}
