//! Races between calls that link, and with detaching.

use picache::{SiteOptions, SiteState};

use crate::vm::{Door, GUARDED_WAYS, NEW, OLD, SELECTOR, Vm, WAYS, Way, call, check_each};

#[test]
fn racing_misses_for_one_class() {
    check_each(WAYS, |way| {
        let vm = Vm::new(way, &[]);
        let other = vm.spawn(|vm| vm.call(0, &[OLD]));
        vm.call(0, &[OLD]);
        other.join().unwrap();

        vm.settle();
        vm.call_cached(0, OLD);
        assert_eq!(vm.site.profile().patches, 1);
    });
}

#[test]
fn racing_misses_for_two_classes() {
    check_each(GUARDED_WAYS, |way| {
        let vm = Vm::new(way, &[]);
        let other = vm.spawn(|vm| vm.call(1, &[OLD]));
        vm.call(0, &[OLD]);
        other.join().unwrap();

        vm.settle();
        vm.call_cached(0, OLD);
        vm.call_cached(1, OLD);
        assert_eq!(vm.site.profile().state, SiteState::Polymorphic);
    });
}

#[test]
fn racing_to_megamorphic() {
    check_each([Way::Entry, Way::Call, Way::Jump], |way| {
        let vm = Vm::with(way, SiteOptions::new().limit(1), &[0]);
        let other = vm.spawn(|vm| vm.call(1, &[OLD]));
        vm.call(2, &[OLD]);
        other.join().unwrap();

        vm.settle();
        vm.call_cached(1, OLD);
        vm.call_cached(2, OLD);
        // The first case is now only history, and is resolved again.
        vm.call(0, &[OLD]);
        let profile = vm.site.profile();
        assert_eq!((profile.state, profile.patches), (SiteState::Hashed, 2));
    });
}

#[test]
fn detach_against_a_call_that_patches() {
    check_each([Way::Call, Way::TailCall, Way::Jump, Way::Prefix, Way::Direct], |way| {
        let vm = Vm::new(way, &[]);
        let mut door = vm.take_door();
        let caller = vm.spawn(|vm| vm.call(0, &[OLD]));
        drop(door.attachment.take());
        let patches = vm.engine.stats().patches;
        caller.join().unwrap();

        // No invalidation knows of the word any more, so it had better lead to the resolver.
        vm.redefine();
        vm.invalidate(0);
        vm.call(0, &[NEW]);
        assert_eq!(vm.engine.stats().patches, patches, "a detached word was written");
    });
}

#[test]
fn freeing_code_against_a_patch() {
    check_each([Way::Call, Way::TailCall, Way::Jump], |way| {
        let vm = Vm::new(way, &[]);
        let Door { address, code, attachment: _still_held } = vm.take_door();
        let successor = vm.family.site_with(SELECTOR, SiteOptions::new().bound_to_key(1)).unwrap();
        let patcher =
            vm.spawn(|vm| vm.between_safepoints(|| vm.expect(vm.site.lookup(0), 0, &[OLD])));
        drop(code);
        vm.reclaim(|| ());
        let reused = Door::new(&successor, way);
        patcher.join().unwrap();

        assert_eq!(reused.address, address);
        vm.expect(call(address, 0), 1, &[OLD]);
    });
}
