//! The way from a selector to its table, for a lookup that has no site and takes no lock.
//!
//! The directory is itself a lookup table. Its keys are selectors, and the action of each entry is
//! a constant: the address of that selector's [`TableCell`].

use std::num::NonZeroU64;

use super::buckets::TableCell;
use super::garbage::TableGarbage;
use super::lookup_table::{LookupTable, TableAnswer, TableAnswers};
use crate::id::AnswerId;
use crate::stubs::action::{Action, Operand};
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::sync::{Garbage, Retired, Tick};

/// The directory, as its one writer has it.
pub struct Directory {
    table: LookupTable,
    /// The entries that the table points to, and those that wait in `removed`.
    entries: TableAnswers,
    removed: Retired<AnswerId>,
}

impl Directory {
    pub fn new() -> Directory {
        Directory {
            table: LookupTable::new(),
            entries: TableAnswers::default(),
            removed: Retired::default(),
        }
    }

    pub fn reader(&self) -> DirectoryReader {
        DirectoryReader(self.table.address())
    }

    /// Adds a selector that has no table yet.
    pub fn insert(&mut self, selector: u64, table: NonZeroU64, garbage: &mut TableGarbage) {
        let id = self.entries.insert(entry(selector, Action::constant(table.get())));
        self.table.insert(id, &self.entries, garbage);
    }

    pub fn remove(&mut self, selector: u64, garbage: &mut TableGarbage) {
        let id =
            self.table.get(selector.into(), &self.entries).expect("a selector that has a table");
        self.table.remove(id, &self.entries, garbage);
        self.removed.push(id, size_of::<TableAnswer>(), &garbage.engine);
    }

    pub fn has_garbage(&self) -> bool {
        !self.removed.is_empty()
    }

    /// Frees the entries that were removed before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        for id in self.removed.reclaim(epoch, garbage) {
            self.entries.remove(id);
        }
        self.entries.shrink();
    }
}

fn entry(selector: u64, table: Action) -> TableAnswer {
    TableAnswer {
        case: CachedCase { key: selector.into(), action: table, counter: None },
        selector,
        tokens: Box::default(),
    }
}

/// The directory, for a reader with no lock: the address of its cell.
#[derive(Clone, Copy)]
pub struct DirectoryReader(NonZeroU64);

impl DirectoryReader {
    /// The answer for a selector and a key, if the family's tables have it.
    ///
    /// # Safety
    /// The family is alive, and nothing is reclaimed while the result is in use.
    #[inline(always)]
    pub unsafe fn lookup<'a>(self, selector: u64, key: Keys) -> Option<&'a CachedCase> {
        // SAFETY: both addresses are of cells, which stay allocated until a reclaim.
        let find = |cell: u64, key| unsafe { (*(cell as *const TableCell)).find(key) };
        let entry = find(self.0.get(), selector.into())?;
        find(entry.action.get(Operand::Second), key)
    }
}
