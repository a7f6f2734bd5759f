//! The tables that the inline slots of polymorphic sites probe.
//!
//! Such a table has some of one site's cases, and never changes. A family's slots that have the
//! same cases share it, so that it is more often in the cache.
//!
//! # Rule `slot-tables`
//!
//! **A slot's body keeps its table allocated** until the slot is vacant, or until a grace period
//! after the slot is dropped. That holds for both kinds of table that a body may have:
//!
//! - A polymorphic site's body has one of this module's tables, which is written before the body is
//!   flushed. If the site loses any of the table's cases, the slot is disarmed.
//! - A megamorphic site's body has one generation of its selector's table, as a stub does
//!   (rule `table-generations`). An invalidation edits that table, and leaves the slot open. If the
//!   generation has been emptied, the slot takes its fallback. The miss that follows has the next
//!   `epoch` look at the slot.
//!
//! A *mixed* table, whose actions have nothing in common, leads to the handlers' code through
//! pointers. That code is made when a slot that may call is attached, so that the VM's `publish`
//! covers it (rule `barrier-before-pointer`).

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::pool::TablePool;
use crate::stubs::arrange::{Needs, arrange};
use crate::stubs::plan::{CachedCase, Layout};
use crate::stubs::record::ActionRecord;
use crate::stubs::table::{Payload, Probe};
use crate::util::shrink::shrink_map;

/// A table in the pool.
pub struct SlotTable {
    /// Its cases, sorted by key.
    pub cases: Arc<[CachedCase]>,
    pub probe: Probe,
    /// The actions that do not fit a bucket. Buckets point to them.
    records: Box<[ActionRecord]>,
}

impl SlotTable {
    /// The heap memory that freeing the table may give back.
    pub fn heap_bytes(&self) -> usize {
        size_of::<SlotTable>() + size_of_val(&*self.cases) + size_of_val(&*self.records)
    }
}

/// All of one family's tables for slots, found by their cases.
#[derive(Default)]
pub struct SlotTables {
    /// Each reference to a table besides this one is a user. Only [`share`](Self::share) makes one.
    by_cases: FxHashMap<Arc<[CachedCase]>, Arc<SlotTable>>,
    pool: TablePool,
}

impl SlotTables {
    /// The table of `cases`, which are sorted by key. It is made if there is none. The caller must
    /// [release](Self::release) it. `None` if no hash suits the keys.
    pub fn share(&mut self, layout: &Layout, cases: &[CachedCase]) -> Option<Arc<SlotTable>> {
        if let Some(existing) = self.by_cases.get(cases) {
            return Some(Arc::clone(existing));
        }
        let table = Arc::new(self.make(layout, cases)?);
        self.by_cases.insert(Arc::clone(&table.cases), Arc::clone(&table));
        Some(table)
    }

    fn make(&mut self, layout: &Layout, cases: &[CachedCase]) -> Option<SlotTable> {
        let payload = Payload::of_fixed(cases);
        let actions = cases.iter().map(|case| case.action);
        let records: Box<[ActionRecord]> = actions
            .filter(|&action| payload.needs_record(action))
            .map(|action| ActionRecord::new(action, &layout.handlers))
            .collect();

        let mut unused_records = records.iter();
        let mut entries = Vec::with_capacity(cases.len());
        for case in cases {
            let value = payload.value(case.action).unwrap_or_else(|| {
                let record = unused_records.next().expect("a record for each action with no value");
                payload.value_of_record(std::ptr::from_ref(record) as u64)
            });
            entries.push((case.key, value));
        }
        let (probe, words) = arrange(&entries, Needs::fixed(layout, payload))?;
        let probe = Probe { buckets: self.pool.store(&words), ..probe };
        Some(SlotTable { cases: cases.into(), probe, records })
    }

    /// Takes a user from the table, and frees it if that was the last. No thread can be reading it
    /// on that user's behalf.
    pub fn release(&mut self, table: Arc<SlotTable>) {
        if Arc::strong_count(&table) == 2 {
            self.by_cases.remove(&table.cases);
            self.pool.free(table.probe.buckets);
            shrink_map(&mut self.by_cases);
        }
    }
}
