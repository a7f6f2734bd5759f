//! The sites that a report must name, or may name, though their profiles do not change.

use std::collections::BTreeSet;
use std::rc::Rc;

use picache::SiteId;

use crate::oracle::Table;
use crate::recovery;
use crate::scopes::Answers;
use crate::vm::{Handle, Record, Vm};

/// What one report is to say of some sites.
#[derive(Default)]
pub struct Expected {
    /// Each has shown a case that has been selected, whether or not it still had that.
    owed: BTreeSet<SiteId>,
    /// Each may have forgotten a case that has been selected.
    forgetful: BTreeSet<SiteId>,
    /// The families that have been swept.
    tables: Vec<Rc<Table>>,
}

impl Expected {
    /// Adds a sweep for `answers`, which is to be checked at `sites`. Call it before the methods
    /// change.
    pub fn add<'a>(
        &mut self,
        vm: &Vm,
        table: &Rc<Table>,
        answers: &Answers,
        sites: impl Iterator<Item = &'a Rc<Handle>>,
    ) {
        let reach = match answers {
            Answers::Site(handle) => Answers::within_reach_of(&handle.record),
            other => other.clone(),
        };
        for record in sites.map(|it| &it.record).filter(|it| Rc::ptr_eq(&it.table, table)) {
            let is_named = matches!(answers, Answers::Site(it) if it.record.id == record.id);
            if recovery::is_owed_a_report(record, if is_named { &reach } else { answers }) {
                self.owed.insert(record.id);
            }
            if recovery::may_have_forgotten(vm, record, &reach) {
                self.forgetful.insert(record.id);
            }
        }
        self.tables.push(Rc::clone(table));
    }

    /// Whether the report may name the site for a case that it no longer had.
    pub fn excuses(&self, record: &Record) -> bool {
        self.forgetful.contains(&record.id)
    }

    pub fn check(&self, vm: &Vm, reported: &BTreeSet<SiteId>) {
        let silent = Vec::from_iter(self.owed.difference(reported));
        assert!(silent.is_empty(), "{silent:?} showed a case, and got no report of its end");
        for site in reported {
            vm.records_by_id.borrow()[site].past.shown.set(0);
        }
    }

    /// For a report that was never read, and so may have named any site of the families.
    pub fn note_unread(&self, vm: &Vm) {
        for record in vm.records.all() {
            if self.tables.iter().any(|table| Rc::ptr_eq(table, &record.table)) {
                record.past.shown.set(0);
            }
        }
    }
}
