//! Profiles, counting, visits and statistics.

use std::collections::HashSet;
use std::rc::Rc;

use picache::{Case, Reason, SiteState};

use crate::oracle::Table;
use crate::scopes::Answers;
use crate::vm::{Binding, Handle, Vm};
use crate::{assumptions, checks, recovery};

pub fn set_counting(vm: &Vm) -> Option<()> {
    set_counting_at(vm, &*vm.any_site()?, !vm.dice.one_in(3));
    Some(())
}

pub fn set_counting_at(vm: &Vm, handle: &Handle, on: bool) {
    let before = checks::profile(vm, handle);
    let reviews = recovery::reviews(vm, &handle.record);
    handle.record.is_counting.set(on);
    handle.record.past.has_counted.update(|has_counted| has_counted || on);
    handle.site.set_counting(on);
    checks::reasons(vm, &[Reason::Counting]);
    let after = checks::profile(vm, handle);
    assert_eq!(checks::calls_counted(&after), checks::calls_counted(&before));
    // Tidying may have brought a site that does not count to a verdict.
    if on || recovery::reviews(vm, &handle.record) == reviews {
        assert_eq!(
            (after.state, checks::answers(&after)),
            (before.state, checks::answers(&before))
        );
    }
}

pub fn reorder(vm: &Vm) -> Option<()> {
    let handle = vm.any_site()?;
    let before = checks::profile(vm, &handle);
    let reviews = recovery::reviews(vm, &handle.record);
    handle.site.reorder();
    checks::reasons(vm, &[Reason::Reorder]);
    let after = checks::profile(vm, &handle);
    // Tidying may have brought the site to a verdict.
    if recovery::reviews(vm, &handle.record) != reviews {
        return Some(());
    }
    assert_eq!((after.state, after.cases.len()), (before.state, before.cases.len()));
    assert!(before.cases.iter().all(|case| after.cases.contains(case)), "{before:x?} {after:x?}");
    if after.state == SiteState::Polymorphic && vm.plan.is_roomy() {
        assert!(after.cases.is_sorted_by(|a, b| a.calls >= b.calls), "{after:x?}");
    }
    Some(())
}

pub fn profile(vm: &Vm) -> Option<()> {
    checks::profile(vm, &*vm.any_site()?);
    Some(())
}

pub fn dump(vm: &Vm) -> Option<()> {
    let handle = vm.any_site()?;
    let before = handle.site.profile();
    assert!(!handle.site.dump().is_empty());
    assert_eq!(handle.site.profile(), before);
    Some(())
}

pub fn visit(vm: &Vm) -> Option<()> {
    visit_family(vm, &vm.any_send().0)
}

/// A collector is shown every cached answer once, and nothing stale.
pub fn visit_family(vm: &Vm, table: &Rc<Table>) -> Option<()> {
    let engine = vm.engine();
    let (mut shown, mut cases) = (HashSet::new(), Vec::new());
    let name = |case: &Case| (case.selector, case.key, case.second_key, case.action);
    table.family()?.visit(|case| {
        // This would deadlock if the visitor ran with a lock held.
        if shown.is_empty() {
            engine.stats();
        }
        assert!(shown.insert(name(case)), "{case:x?} is shown twice");
        cases.push(*case);
    });
    assumptions::disturb(vm, table, Answers::All);
    let watched = Vec::from_iter(assumptions::watched_cases(vm, table).iter().map(name));
    assert!(watched.iter().all(|it| shown.contains(it)), "one of {watched:x?} is hidden");

    let mut records = vm.records.all();
    records.retain(|record| record.is_alive() && Rc::ptr_eq(&record.table, table));
    for handle in records.iter().filter_map(|record| record.handle.upgrade()) {
        for case in handle.site.profile().cases {
            assert!(shown.contains(&name(&case)), "{case:x?} is hidden");
        }
    }
    // A bound site that counts has its one action under each receiver's key.
    records.retain(|record| record.binding != Binding::None);
    // So has a watch on such a case, which is checked against the table after each change.
    for answer @ Case { selector, action, .. } in cases {
        let (selector, class) = (table.selector_of(selector), table.class_of(&answer));
        let mut bound = records.iter().filter(|record| record.selector == selector);
        let is_current = checks::cacheable(table, selector, 1 << class).contains(&action)
            || bound.any(|record| checks::cacheable_at(record, class).contains(&action))
            || watched.contains(&name(&answer));
        assert!(is_current, "{answer:x?} is stale");
    }
    Some(())
}

pub fn stats(vm: &Vm) -> Option<()> {
    checks::stats(vm);
    Some(())
}
