//! Sites that go on trial, and forget cases (rule `trials`). `slots.rs` has the models of their
//! slots.

use std::sync::Arc;

use picache::{Scope, SiteOptions, SiteState, model};

use crate::vm::{NEW, OLD, SELECTOR, Vm, Way, is_on_trial};

/// The reclaims before a site's first trial, and between its last new receiver and the verdict.
pub const ROUNDS_TO_REVIEW: usize = 4;
/// The limit with which a site of two classes compares both.
const POLYMORPHIC: usize = 2;
/// The limit with which it uses a table.
const MEGAMORPHIC: usize = 1;

/// A site that has met classes 1 and 0, and has an attached call.
fn attached_site(limit: usize) -> Arc<Vm> {
    Vm::with(Way::Call, SiteOptions::new().limit(limit), &[1, 0])
}

/// The same with no call, whose patches would multiply the runs of a model that is about answers.
fn unattached_site(limit: usize) -> Arc<Vm> {
    let vm = attached_site(limit);
    drop(vm.take_door());
    vm
}

/// Reclaims until the next epoch is the one that starts the trial.
fn await_trial(vm: &Vm) {
    vm.pass_rounds(ROUNDS_TO_REVIEW);
    assert_eq!(vm.engine.stats().trials, 0);
}

fn start_trial(vm: &Vm) {
    vm.pass_rounds(ROUNDS_TO_REVIEW + 1);
    assert!(is_on_trial(&vm.site));
}

/// Holds a trial in which the site sees only class 0. The next epoch has it forget class 1.
fn await_verdict(vm: &Vm) {
    start_trial(vm);
    vm.site.lookup(0);
    vm.pass_rounds(ROUNDS_TO_REVIEW);
    assert!(is_on_trial(&vm.site));
}

/// Runs `model` once for a polymorphic site, and once for a megamorphic one.
fn check_each_limit(model: fn(usize)) {
    for limit in [POLYMORPHIC, MEGAMORPHIC] {
        println!("with a limit of {limit}");
        model::check(move || model(limit));
    }
}

#[test]
fn the_start_of_a_trial_against_a_caller() {
    check_each_limit(|limit| {
        let vm = attached_site(limit);
        await_trial(&vm);
        let caller = vm.spawn(|vm| vm.between_safepoints(|| vm.call(0, &[OLD])));
        vm.reclaim(|| ());
        caller.join().unwrap();
        assert!(is_on_trial(&vm.site));
    });
}

#[test]
fn the_start_of_a_trial_against_a_lookup() {
    check_each_limit(|limit| {
        let vm = unattached_site(limit);
        await_trial(&vm);
        let reader = vm.spawn(|vm| vm.between_safepoints(|| vm.look_up(0, &[OLD])));
        vm.reclaim(|| ());
        reader.join().unwrap();
        assert!(is_on_trial(&vm.site));
    });
}

#[test]
fn a_verdict_against_a_call_and_a_lookup_that_hit() {
    model::check(|| {
        let vm = attached_site(MEGAMORPHIC);
        await_verdict(&vm);
        let caller = vm.spawn(|vm| {
            vm.between_safepoints(|| {
                vm.look_up(0, &[OLD]);
                vm.call(0, &[OLD]);
            });
        });
        vm.reclaim(|| ());
        caller.join().unwrap();
        assert_eq!(vm.site.profile().state, SiteState::Monomorphic);
    });
}

/// The call either saves its case just in time, or brings it back.
#[test]
fn a_verdict_against_a_call_for_the_unseen_case() {
    model::check(|| {
        let vm = attached_site(POLYMORPHIC);
        await_verdict(&vm);
        let caller = vm.spawn(|vm| vm.call(1, &[OLD]));
        vm.settle();
        caller.join().unwrap();
        assert!(!is_on_trial(&vm.site));
        assert_eq!(vm.site.profile().cases.len(), 2);
    });
}

/// A polymorphic site takes the answer from its own cases. A megamorphic one copies it from the table,
/// and then has it only among those that it has seen.
#[test]
fn seeing_a_receiver_against_invalidate() {
    for (limit, class) in [(POLYMORPHIC, 1), (MEGAMORPHIC, 2)] {
        model::check(move || {
            let vm = unattached_site(limit);
            start_trial(&vm);
            vm.family.lookup(SELECTOR, class);
            let reader = vm.spawn(move |vm| vm.look_up(class, &[OLD, NEW]));
            vm.redefine();
            vm.invalidate(class);
            reader.join().unwrap();
            vm.look_up(class, &[NEW]);
        });
    }
}

/// The sweep finds the case in the site or, if the verdict came first, among the conditions.
#[test]
fn a_verdict_against_the_invalidation_of_a_case_that_was_shown() {
    check_each_limit(|limit| {
        let vm = unattached_site(limit);
        await_verdict(&vm);
        assert!(vm.site.profile().cases.iter().any(|case| case.key == 1));
        let reviewer = vm.spawn(Vm::settle);
        vm.redefine();
        let report = vm.family.invalidate(Scope::pair(SELECTOR, 1)).unwrap();
        reviewer.join().unwrap();
        assert_eq!(report.sites.len(), 1, "lost a redefinition");
        vm.look_up(1, &[NEW]);
    });
}

/// The verdict comes between the reading of the case and its watching, or else after both.
#[test]
fn watching_a_case_around_a_verdict_against_invalidate() {
    for is_forgotten_first in [false, true] {
        model::check(move || {
            let vm = unattached_site(POLYMORPHIC);
            await_verdict(&vm);
            let watch = vm.engine.watch(0);
            let invalidator = vm.spawn(|vm| vm.invalidate(1));
            let case = vm.site.profile().cases.into_iter().find(|case| case.key == 1);
            if is_forgotten_first {
                vm.settle();
            }
            let is_watched = case.is_some_and(|case| watch.add_case(&vm.site, &case).is_ok());
            if !is_forgotten_first {
                vm.settle();
            }
            invalidator.join().unwrap();
            assert_eq!(watch.has_fired(), is_watched, "lost a redefinition");
        });
    }
}

/// A counting site forgets a rare case in a miss, which makes no barrier. The redefinition stands for
/// a collector that frees whatever it was not shown.
#[test]
fn forgetting_a_rare_case_against_visit() {
    /// The calls after which a sample shows that their receiver is common.
    const CALLS_TO_DISPLACE: usize = 65;

    model::check(|| {
        let vm = Vm::with(Way::Call, SiteOptions::new().limit(1).counting(true), &[0]);
        for _ in 1..CALLS_TO_DISPLACE {
            vm.site.lookup(1);
        }
        vm.settle();
        let displacer = vm.spawn(|vm| vm.look_up(1, &[OLD]));
        let mut is_shown = false;
        vm.family.visit(|case| is_shown |= case.key == 0);
        displacer.join().unwrap();
        assert_eq!(vm.site.profile().cases[0].key, 1, "the rare case was not forgotten");
        if !is_shown {
            vm.redefine();
            vm.call(0, &[NEW]);
        }
    });
}
