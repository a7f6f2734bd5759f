//! The cold stub and its table (rule `cold-table`). Under loom a cold case serves one call, and a
//! table has two buckets and takes three patch points.

use std::sync::Arc;

use picache::model;

use crate::vm::{Door, NEW, OLD, Vm, Way, call, check_each, is_cold};

/// A site that goes to the cold stub with classes 0 and 1, by `way` and by this many more calls.
fn cold_site(way: Way, more_calls: usize) -> (Arc<Vm>, Vec<Door>) {
    let vm = Vm::new(way, &[0]);
    let doors = (0..more_calls).map(|_| Door::new(&vm.site, Way::Call)).collect();
    vm.site.lookup(1);
    vm.settle();
    assert!(is_cold(&vm.site));
    (vm, doors)
}

/// The call either looks for the new case, or passes it on the way to an older one.
#[test]
fn a_growing_site_against_a_caller() {
    fn race(way: Way, class: u64) {
        let (vm, _) = cold_site(way, 0);
        let caller = vm.spawn(move |vm| vm.call(class, &[OLD]));
        vm.site.lookup(2);
        caller.join().unwrap();
        vm.call_cached(2, OLD);
    }
    check_each([Way::Entry, Way::Call, Way::Jump], |way| race(way, 0));
    check_each([Way::Call], |way| race(way, 2));
}

#[test]
fn becoming_hot_and_reclaiming_against_a_caller() {
    model::check(|| {
        let (vm, _) = cold_site(Way::Call, 0);
        vm.call(0, &[OLD]);
        let caller = vm.spawn(|vm| vm.between_safepoints(|| vm.call(1, &[OLD])));
        vm.call(0, &[OLD]);
        vm.reclaim(|| ());
        caller.join().unwrap();
        assert!(!is_cold(&vm.site));
    });
}

/// The lookup sends the patch point back to the cold stub, where its old case must not be waiting.
#[test]
fn invalidate_against_a_caller() {
    model::check(|| {
        let (vm, _) = cold_site(Way::Call, 0);
        let caller = vm.spawn(|vm| vm.call(0, &[OLD, NEW]));
        vm.redefine();
        vm.invalidate(0);
        caller.join().unwrap();

        vm.look_up(0, &[NEW]);
        vm.settle();
        vm.call(0, &[NEW]);
    });
}

/// Of three calls, two must share a chain. A call that lost its way there would miss, and get a stub.
#[test]
fn unlinking_cases_against_a_caller_that_passes_them() {
    for dropped in 0..3 {
        model::check(move || {
            let (vm, mut doors) = cold_site(Way::Call, 2);
            doors.insert(0, vm.take_door());
            let mut door = doors.remove(dropped);
            let addresses = Vec::from_iter(doors.iter().map(|door| door.address));
            let caller = vm.spawn(move |vm| {
                vm.between_safepoints(|| {
                    for address in addresses {
                        vm.expect(call(address, 0), 0, &[OLD]);
                    }
                });
            });
            drop(door.attachment.take());
            vm.reclaim(|| ());
            caller.join().unwrap();
            assert_eq!(vm.engine.stats().stubs, 0, "a call missed its cold case");
        });
    }
}

/// The fourth call has a table of its own.
#[test]
fn invalidate_against_a_caller_in_a_second_table() {
    model::check(|| {
        let (vm, doors) = cold_site(Way::Call, 3);
        let addresses = Vec::from_iter(doors.iter().map(|door| door.address));
        let caller = vm.spawn(|vm| vm.call(0, &[OLD, NEW]));
        vm.redefine();
        vm.invalidate(0);
        caller.join().unwrap();
        vm.settle();
        for address in addresses {
            vm.expect(call(address, 0), 0, &[NEW]);
        }
    });
}
