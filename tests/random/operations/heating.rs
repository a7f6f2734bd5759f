//! Runs of calls that are long enough to make a site hot, or to have it take a sample.

use std::rc::Rc;

use picache::SiteState;

use super::{calls, changes, observing, slots, warming};
use crate::call::{self, Mischief};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::CLASSES;
use crate::recovery;
use crate::scopes::Answers;
use crate::served;
use crate::slot::{self, Moment};
use crate::vm::{Binding, Handle, Vm};

/// The calls that a growing site serves for one key before it gets a stub of its own.
const COLD_CALLS: usize = 128;
/// A counting site takes a sample after 61 calls of receivers that it does not name. A receiver that
/// then makes 4 is common.
const CALLS_TO_BE_NAMED: usize = 61 + 4;

/// Some classes whose answers may be cached, in any order.
pub fn cacheable_classes(vm: &Vm, handle: &Handle) -> Vec<usize> {
    let record = &handle.record;
    let mut classes = Vec::from_iter(0..CLASSES);
    classes.retain(|&class| !record.table.method(record.selector, class).once);
    vm.dice.shuffle(&mut classes);
    classes
}

/// A site that has grown gets a stub once it is hot, and no sooner. With one thread, its slot follows
/// at once.
pub fn make_hot(vm: &Vm) -> Option<()> {
    let any = || if vm.plan.single_threaded { slots::any_with_slot(vm) } else { vm.any_caller() };
    let caller = (0..4).filter_map(|_| any()).find(|it| {
        it.is_attached.get() && it.record.limit > 1 && it.record.binding == Binding::None
    })?;
    let (handle, target) = (caller.record.handle.upgrade()?, calls::target_of(&caller)?);
    warming::restart(vm, &handle);
    let mut classes = cacheable_classes(vm, &handle);
    classes.truncate(2 + vm.dice.below(handle.record.limit.min(4) - 1));
    warming::look_up(vm, &handle, classes.iter().copied());
    let profile = checks::profile(vm, &handle);
    if profile.state != SiteState::Polymorphic || recovery::is_on_trial(&handle) {
        return None;
    }

    // A call that a slot serves never comes to the patch point.
    let class = *classes.last()?;
    let stub_users = vm.engine().stats().stub_users;
    for _ in 0..COLD_CALLS {
        if caller.place.is_none() {
            call::perform(vm, &target, caller.way, class, Mischief::none());
        } else if served::is_served(vm, &caller, &target, class) {
            return None;
        }
    }
    let cold_stub_users = vm.engine().stats().stub_users;
    let answer = call::perform(vm, &target, caller.way, class, Mischief::none());
    assert!(answer.is_none(), "a site asked again as it became hot");
    // With no room for the cold stub, a site gets its own whenever there is room for that.
    if !vm.plan.is_roomy() {
        return Some(());
    }
    assert_eq!(cold_stub_users, stub_users, "a cold site got a stub");
    // Tidying may put this site or another on trial, which takes its stub away.
    if !vm.plan.tidies {
        assert_eq!(vm.engine().stats().stub_users, stub_users + 1, "a hot site got no stub");
        assert_eq!(checks::profile(vm, &handle), profile);
    }
    coverage::note(Seen::BecameHot);
    if vm.plan.single_threaded && slot::check(vm, &caller, Moment::Hot)?.is_best {
        slots::call_through(vm, &caller, Moment::Hot);
        coverage::note(Seen::SlotOfAHotSite);
    }
    Some(())
}

/// Calls one receiver for long enough to make its site hot, with other operations among the calls.
pub fn long_run(vm: &Vm) -> Option<()> {
    let caller = Rc::downgrade(&vm.any_caller().filter(|_| vm.focus.borrow().is_none())?);
    let record = Rc::clone(&caller.upgrade()?.record);
    let (class, way) = (record.any_class(&vm.dice), caller.upgrade()?.way);
    let _focus = vm.focus_on(&record);
    for _ in 0..3 {
        let target = calls::target_of(&*caller.upgrade()?)?;
        for _ in 0..=COLD_CALLS / 2 {
            call::perform(vm, &target, way, class, Mischief::none());
        }
        super::any(vm);
    }
    Some(())
}

/// A counting site whose profile is full names a receiver that comes late and proves common.
pub fn sample(vm: &Vm) -> Option<()> {
    let handle = vm.any_site().filter(|_| vm.plan.is_roomy())?;
    let record = &handle.record;
    let classes = cacheable_classes(vm, &handle);
    let (early, &late) = (classes.get(..record.limit)?, classes.get(record.limit)?);
    if matches!(record.binding, Binding::Class(own) if !classes.contains(&own)) {
        return None;
    }
    warming::restart(vm, &handle);
    observing::set_counting_at(vm, &handle, true);
    // The first receiver has a second call, so that another is the rarest.
    warming::look_up(vm, &handle, early.iter().copied().chain([early[0]]));

    let (target, way) = calls::any_way_into(vm, &handle);
    for _ in 1..CALLS_TO_BE_NAMED {
        call::perform(vm, &target, way, late, Mischief::none());
    }
    let before = checks::profile(vm, &handle);
    call::perform(vm, &target, way, late, Mischief::none());
    let after = checks::profile(vm, &handle);
    let [old, new] = [&before, &after].map(|it| recovery::classes_of(&record.table, it));
    if !record.table.recovers {
        assert_eq!(old, new, "{way:?}: recovery is off");
        return Some(());
    }
    assert!(!old.contains(&late) && new.contains(&late), "{way:?}: {before:x?} became {after:x?}");
    assert_eq!((after.state, new.len()), (before.state, record.limit));
    assert_eq!(checks::calls_counted(&after), (record.limit + 1 + CALLS_TO_BE_NAMED) as u64);
    let is_bound = after.state == SiteState::Bound;
    coverage::note(Seen::Sampled { is_bound });

    // The forgotten case of a bound site is a copy of its first answer, and must end with that.
    if is_bound {
        let table = &record.table;
        let asked = if let Binding::Class(own) = record.binding { own } else { early[0] };
        changes::redefine_all(
            vm,
            table,
            &Answers::Pair(record.selector, table.guard.first(asked)),
        )?;
        observing::visit_family(vm, table)?;
    }
    Some(())
}
