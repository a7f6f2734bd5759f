//! Retiring a family, whose place and id another then takes.

use std::rc::Rc;
use std::sync::Arc;

use picache::Error;

use super::{reclaiming, sites, watchpoints};
use crate::coverage::{self, Seen};
use crate::vm::Vm;

/// A family with more sites is kept, so that a crowded program stays so.
const MOST_SITES: usize = 64;

pub fn retire(vm: &Vm) -> Option<()> {
    let table = vm.tables.any(&vm.dice)?;
    if vm.calls.borrow().iter().any(|call| Rc::ptr_eq(&call.table, &table)) {
        return None;
    }
    let mut family = table.handle.take()?;
    let mut records = vm.records.all();
    records.retain(|record| record.is_alive() && Rc::ptr_eq(&record.table, &table));
    if !records.is_empty() {
        // SAFETY: no call through the family is under way.
        let refusal = unsafe { family.retire() }.expect_err("a family with sites was retired");
        assert!(matches!(refusal.error, Error::FamilyInUse { .. }), "{refusal:?}");
        coverage::note(Seen::RetiringRefused);
        family = refusal.family;
    }
    if records.len() > MOST_SITES || vm.dice.one_in(2) {
        table.handle.replace(Some(family));
        return Some(());
    }

    let discarded = sites::discard(vm, &table, |_| true);
    // SAFETY: likewise, and its detached calls have been discarded too.
    unsafe { family.retire() }.unwrap();
    assert_eq!(Arc::strong_count(&table.identity), 1, "the resolver was not dropped");
    vm.tables.remove(&table);
    table.compiled.take_all();
    vm.watchers.all().iter().for_each(|watcher| watcher.forget(&table));
    watchpoints::check_all(vm);

    let is_freed = vm.dice.one_in(2) && reclaiming::reclaim_now(vm).is_some();
    coverage::note(Seen::Retired { is_freed });
    sites::replenish(vm, &sites::add_family(vm), discarded);
    Some(())
}
