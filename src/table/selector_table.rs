//! The table of one selector, in both of its forms.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::garbage::TableGarbage;
use super::lookup_table::{LookupTable, TableAnswers};
use super::stub_table::StubTable;
use super::stub_table_writer::StubTableWriter;
use crate::id::AnswerId;
use crate::stubs::plan::Layout;

/// One selector's answers, in the form for lookups and the form for stubs. It exists while it has
/// an answer or a user. The answers themselves are in a slab that is passed in as `all`.
pub struct SelectorTable {
    pub for_lookups: LookupTable,
    /// The answers that are not hidden, in the form that machine code reads, once a stub has needed
    /// that.
    pub for_stubs: Option<Box<StubTableWriter>>,
    /// The number of sites that probe it.
    pub users: usize,
    /// The number of answers that it has lost because their keys were invalidated.
    pub deaths: usize,
}

impl SelectorTable {
    pub fn new() -> SelectorTable {
        SelectorTable { for_lookups: LookupTable::new(), for_stubs: None, users: 0, deaths: 0 }
    }

    /// The address of its cell.
    pub fn address(&self) -> NonZeroU64 {
        self.for_lookups.address()
    }

    /// The generation that a new stub should probe. `None` if that would have no answer.
    pub fn stub_table(
        &mut self,
        layout: &Arc<Layout>,
        all: &TableAnswers,
        garbage: &mut TableGarbage,
    ) -> Option<Arc<StubTable>> {
        let writer = self.for_stubs.get_or_insert_with(|| {
            let mut writer = Box::new(StubTableWriter::new(Arc::clone(layout)));
            for id in self.for_lookups.shown_ids() {
                writer.insert(all[id].case.key, all[id].case.action, garbage);
            }
            writer
        });
        writer.generation().cloned()
    }

    /// Adds an answer whose key the table does not have.
    #[inline]
    pub fn insert(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) {
        self.for_lookups.insert(id, all, garbage);
        self.insert_for_stubs(id, all, garbage);
    }

    /// Removes an answer that the table has.
    #[inline]
    pub fn remove(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) {
        self.for_lookups.remove(id, all, garbage);
        self.remove_for_stubs(id, all, garbage);
    }

    /// Has the calls and lookups that need an answer miss. Returns false if it is hidden already.
    pub fn hide(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) -> bool {
        let was_shown = self.for_lookups.hide(id, all);
        if was_shown {
            self.remove_for_stubs(id, all, garbage);
        }
        was_shown
    }

    /// Undoes a [`hide`](Self::hide). Returns false if the answer was not hidden.
    pub fn show(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) -> bool {
        let was_hidden = self.for_lookups.show(id, all);
        if was_hidden {
            self.insert_for_stubs(id, all, garbage);
        }
        was_hidden
    }

    fn insert_for_stubs(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) {
        if let Some(writer) = &mut self.for_stubs {
            writer.insert(all[id].case.key, all[id].case.action, garbage);
        }
    }

    fn remove_for_stubs(&mut self, id: AnswerId, all: &TableAnswers, garbage: &mut TableGarbage) {
        if let Some(writer) = &mut self.for_stubs {
            writer.remove(all[id].case.key, garbage);
        }
    }
}
