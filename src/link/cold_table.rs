//! One shard's cold tables, each with the cases of the patch points that go to its cold stub.
//! `stubs/cold.rs` says what they are for, and defines their format.
//!
//! A table never grows, since its stub has its address. It takes as many patch points as it has
//! buckets, which keeps its chains short, and the shard then starts another.
//!
//! # Rule `cold-table`
//!
//! **A site that is still gaining cases has no stub of its own.** Each of its patch points goes to
//! a *cold stub*, which searches one of the shard's cold tables for the call's origin and key. Each
//! bucket of the table has a chain of *cold cases*. The stub reads them with no lock, and only the
//! holder of the shard's lock edits them.
//!
//! - A cold case is complete before one store, with release, links it into its chain. After that,
//!   only its count of calls and its link to the next case change.
//! - A patch point has cold cases only while it goes to the cold stub, and only cases that its site
//!   has. It leaves the cold stub by a patch, and its cases are then unlinked. Both steps are
//!   edits, which an invalidation waits for (rule `invalidation-completes`).
//! - An unlinked case keeps its own link, for a reader that is in it. It is freed after a grace
//!   period (rule `grace-period`).
//! - If a call does not see a case yet, or the case has served its last call, the call only misses.
//!   That miss makes the site's own stub.

use std::sync::Arc;

use memoffset::offset_of;
use rustc_hash::FxHashMap;

use crate::address::ExecAddr;
use crate::id::{ColdTableId, Id};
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
const BUCKETS: usize = 1 << BUCKET_BITS;
/// The patch points that a table takes. Under loom it is one more, so that two share a chain.
const MOST_USERS: usize = if Host::IS_MODEL { BUCKETS + 1 } else { BUCKETS };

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

/// One table, as its writer has it.
struct ColdTable {
    buckets: Vec<AtomicU64>,
    /// The cases of each bucket that has any. The chain starts at the last, and ends at the first.
    chains: FxHashMap<usize, Vec<Arc<ColdCase>>>,
    /// The number of patch points that have cases here.
    users: usize,
}

impl ColdTable {
    fn new() -> ColdTable {
        let buckets = (0..BUCKETS).map(|_| AtomicU64::new(0)).collect();
        ColdTable { buckets, chains: FxHashMap::default(), users: 0 }
    }

    #[inline]
    fn probe(&self) -> ColdProbe {
        ColdProbe { buckets: self.buckets.as_ptr() as u64, bits: BUCKET_BITS }
    }

    /// The number of the bucket that has the cases of the patch point at `origin`.
    #[inline]
    fn bucket(&self, origin: ExecAddr) -> usize {
        self.probe().bucket(origin.get())
    }
}

/// All of one shard's cold tables. They last as long as it does, and its lock makes its holder their
/// one writer.
#[derive(Default)]
pub struct ColdTables {
    all: Vec<ColdTable>,
    /// The tables that can take another patch point. The last takes the next.
    with_room: Vec<ColdTableId>,
    removed: Retired<Arc<ColdCase>>,
}

impl ColdTables {
    /// The table for the next patch point, which is made if all are full.
    pub fn next(&mut self) -> ColdTableId {
        if let Some(&id) = self.with_room.last() {
            return id;
        }
        let id = ColdTableId::at(self.all.len());
        self.all.push(ColdTable::new());
        self.with_room.push(id);
        id
    }

    /// What a cold stub for the table must know. It never changes.
    pub fn probe(&self, id: ColdTableId) -> ColdProbe {
        self.all[id.index()].probe()
    }

    /// Gives the patch point at `origin` those of `cases` that it lacks. It has no others. All of
    /// them then have their whole number of calls left. The table is the patch point's own, or else
    /// the [next](Self::next).
    pub fn serve(
        &mut self,
        id: ColdTableId,
        origin: ExecAddr,
        cases: &[CachedCase],
        handlers: &Handlers,
    ) {
        let table = &mut self.all[id.index()];
        let bucket = table.bucket(origin);
        let chain = table.chains.entry(bucket).or_default();
        if !chain.iter().any(|own| own.origin == origin.get()) {
            table.users += 1;
            if table.users == MOST_USERS {
                self.with_room.pop();
            }
        }
        for case in cases {
            match chain.iter().find(|own| own.origin == origin.get() && own.key == case.key) {
                Some(own) => own.calls.store(0, Ordering::Relaxed),
                None => chain.push(ColdCase::new(origin, case, link_to(chain.last()), handlers)),
            }
        }
        let order =
            safeguard!("cold-case-linked-relaxed", Ordering::Release, mutant = Ordering::Relaxed);
        table.buckets[bucket].store(link_to(chain.last()), order);
    }

    /// Removes the cases of the patch point at `origin`, which the table has. Its cold stub sees
    /// that only after the next barrier.
    pub fn remove(&mut self, id: ColdTableId, origin: ExecAddr, garbage: &Garbage) {
        let table = &mut self.all[id.index()];
        let bucket = table.bucket(origin);
        let mut chain = table.chains.remove(&bucket).expect("a patch point that has cold cases");
        let removed = Vec::from_iter(chain.extract_if(.., |case| case.origin == origin.get()));
        // A removed case keeps its own link, for a reader that is in it.
        let links = chain.iter().map(|case| &case.next).chain([&table.buckets[bucket]]);
        let targets = [None].into_iter().chain(chain.iter().map(Some));
        for (link, target) in links.zip(targets) {
            link.store(link_to(target), Ordering::Release);
        }
        if chain.is_empty() {
            shrink_map(&mut table.chains);
        } else {
            table.chains.insert(bucket, chain);
        }
        if table.users == MOST_USERS {
            self.with_room.push(id);
        }
        table.users -= 1;

        garbage.clock.note_edit();
        mutant!("cold-case-freed-at-once", { return });
        self.removed.extend(removed.into_iter(), size_of::<ColdCase>(), garbage);
    }

    /// Replaces each of the VM's words, in the cases of the patch point at `origin`, by what
    /// `mapper` gives. No thread may be in the cold stub (rule `stopped-world`).
    pub fn map_words(
        &mut self,
        id: ColdTableId,
        origin: ExecAddr,
        handlers: &Handlers,
        mapper: &mut WordMapper<'_>,
    ) {
        let table = &mut self.all[id.index()];
        let chain = table.chains.get_mut(&table.bucket(origin)).into_iter().flatten();
        for case in chain.filter(|case| case.origin == origin.get()) {
            let case = Arc::get_mut(case).expect("a case that only its chain owns");
            case.key = mapper.keys(case.key);
            case.record = ActionRecord::new(mapper.action(case.record.action()), handlers);
            case.set_value();
        }
    }

    /// The number of cases that the patch point at `origin` has.
    pub fn count_of(&self, id: ColdTableId, origin: ExecAddr) -> usize {
        let table = &self.all[id.index()];
        let chain = table.chains.get(&table.bucket(origin)).into_iter().flatten();
        chain.filter(|case| case.origin == origin.get()).count()
    }

    /// Whether any case waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        !self.removed.is_empty()
    }

    /// Frees the cases that were removed before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        self.removed.reclaim(epoch, garbage);
    }
}
