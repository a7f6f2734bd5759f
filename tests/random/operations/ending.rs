//! The end of a program. Either way, the memory of the process must then be as it was.

use std::any::Any;

use picache::Scope;
use picache_testkit::world::STATES;

use super::{calls, reclaiming, watchpoints};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::vm::Vm;

pub fn either(vm: &Vm) {
    calls::sweep(vm);
    for handle in vm.sites.all() {
        checks::profile(vm, &handle);
    }
    watchpoints::check_all(vm);
    checks::stats(vm);
    if vm.plan.direct_calls_only || !vm.dice.one_in(3) { orderly(vm) } else { abrupt(vm) }
}

type Handles = Vec<Box<dyn Any>>;

fn boxed<T: Any>(handles: impl IntoIterator<Item = T>) -> impl Iterator<Item = Box<dyn Any>> {
    handles.into_iter().map(|handle| Box::new(handle) as _)
}

fn take_sites_and_gates(vm: &Vm) -> Handles {
    let mut handles: Handles = boxed(vm.sites.take_all()).collect();
    for caller in vm.callers.take_all() {
        handles.extend(boxed(caller.attachment.take()).chain(boxed(caller.code.take())));
        handles.extend(boxed(caller.slot.take()));
    }
    for point in vm.points.take_all() {
        handles.extend(boxed(point.watchpoint.take()).chain(boxed(point.code.take())));
    }
    handles.extend(boxed(vm.watchers.take_all().iter().filter_map(|it| it.handle.take())));
    handles
}

/// An engine that is left with only its families holds nothing else.
fn orderly(vm: &Vm) {
    for handle in vm.sites.all() {
        handle.record.table.handle.replace(Some(handle.site.family().clone()));
    }
    let mut slots = Vec::new();
    for caller in vm.callers.all() {
        let start = caller.function.get().zip(caller.place.as_ref());
        slots.extend(start.map(|(function, place)| function.addr() + place.range.start));
    }
    let mut handles = take_sites_and_gates(vm);
    vm.dice.shuffle(&mut handles);
    drop(handles);
    let mut all_invalidated = true;
    for table in vm.tables.all() {
        match table.family() {
            Some(family) => {
                let report = family.invalidate(Scope::all()).unwrap();
                assert_eq!((report.sites, report.watches), (vec![], vec![]));
            }
            None => all_invalidated = false,
        }
        table.compiled.take_all();
    }
    reclaiming::reclaim_everything(vm);

    assert_eq!(slots.into_iter().find_map(|pc| vm.engine().faulting_slot(pc)), None);
    let stats = vm.engine().stats();
    assert_eq!(STATES.map(|state| stats.sites(state)), [0; STATES.len()]);
    assert_eq!([stats.links, stats.stubs, stats.stub_users, stats.code_bytes], [0; 4], "{stats:?}");
    assert_eq!(stats.small_slots, 0, "a slot that has gone is counted");
    assert!(stats.hashed_answers == 0 || !all_invalidated, "{stats:?}");
    if vm.plan.direct_calls_only {
        let lasting: u64 = vm.tables.all().iter().map(|it| it.lasting_stub_bytes.get()).sum();
        assert_eq!(stats.stub_bytes, lasting, "a stub has leaked");
        coverage::note(Seen::StubMemoryReturned);
    }
}

/// Nothing is invalidated or reclaimed, and any handle may be the last.
fn abrupt(vm: &Vm) {
    let mut handles = take_sites_and_gates(vm);
    for table in vm.tables.all() {
        handles.extend(boxed(table.handle.take()).chain(boxed(table.compiled.take_all())));
    }
    handles.extend(boxed(vm.epochs.take()).chain(boxed(vm.take_engine())));
    vm.dice.shuffle(&mut handles);
    drop(handles);
    coverage::note(Seen::AbruptEnding);
}
