//! What one lock for everything would give for nothing. Under loom a family has two shards, which
//! take new sites in turn, and a sweep's step is one site.

use std::sync::Arc;

use picache::{Key, Scope, SiteOptions, model};

use crate::vm::{Door, NEW, OLD, SELECTOR, Vm, Way, call};

/// A megamorphic site that will copy class 0's answer from the table, since it is counting.
fn about_to_copy() -> Arc<Vm> {
    let vm = Vm::with(Way::Call, SiteOptions::new().limit(1).counting(true), &[1, 0]);
    vm.invalidate(1);
    vm
}

#[test]
fn an_answer_that_moves_to_a_site_against_invalidate() {
    model::check(|| {
        let vm = about_to_copy();
        let copier = vm.spawn(|vm| vm.expect(vm.site.lookup(0), 0, &[OLD, NEW]));
        vm.redefine();
        vm.invalidate(0);
        copier.join().unwrap();
        vm.call(0, &[NEW]);
    });
}

#[test]
fn an_answer_that_moves_to_a_site_against_visit() {
    model::check(|| {
        let vm = about_to_copy();
        let other = vm.family.site(SELECTOR);
        let mover = vm.spawn(move |vm| {
            vm.site.lookup_with(0, |_| -> picache::Action { panic!("it was in the table") });
            vm.family.invalidate(Scope::site(&other)).unwrap();
        });
        let mut shown = 0;
        vm.family.visit(|case| shown += usize::from(case.key == 0));
        mover.join().unwrap();
        assert_eq!(shown, 1, "the visit lost an answer");
    });
}

#[test]
fn a_miss_for_the_table_against_invalidate() {
    model::check(|| {
        let vm = Vm::with(Way::Call, SiteOptions::new().limit(1), &[1, 2]);
        let other = vm.spawn(|vm| vm.expect(vm.site.lookup(0), 0, &[OLD, NEW]));
        vm.redefine();
        vm.invalidate(0);
        other.join().unwrap();
        vm.call(0, &[NEW]);
    });
}

#[test]
fn a_new_shard_against_invalidate() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[]);
        let family = vm.family.clone();
        let maker = model::spawn(move || {
            let site = family.site(SELECTOR);
            site.lookup(0);
            site
        });
        vm.redefine();
        vm.invalidate(0);
        vm.expect(maker.join().unwrap().lookup(0), 0, &[NEW]);
    });
}

/// Whoever has seen the new target can invalidate it, and then free it.
#[test]
fn a_retarget_against_the_invalidation_of_its_new_target() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[0]);
        // The rule is about answers, and patching a call would multiply the runs.
        drop(vm.take_door());
        vm.settle();
        let in_other_shard = vm.family.site(SELECTOR);
        in_other_shard.lookup(0);
        let [old, new] = [OLD, NEW].map(|it| vm.method(0, it).code().unwrap());
        let retargeter = vm.spawn(move |vm| drop(vm.family.retarget(old, new).unwrap()));
        let has_seen_it = vm.site.peek(0) == Some(vm.method(0, NEW));
        vm.family.invalidate(Scope::target(new)).unwrap();
        retargeter.join().unwrap();
        vm.expect(in_other_shard.lookup(0), 0, if has_seen_it { &[OLD] } else { &[OLD, NEW] });
    });
}

#[test]
fn sites_that_change_between_the_steps_of_a_sweep() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[]);
        let [a, b, c, d] = [(); 4].map(|()| vm.family.site(SELECTOR));
        [&a, &b, &c, &d].iter().for_each(|site| _ = site.lookup(0));
        let other = model::spawn(move || {
            drop(d);
            c.lookup(1);
            c
        });
        vm.redefine();
        vm.invalidate(0);
        for site in [a, b, other.join().unwrap()] {
            vm.expect(site.lookup(0), 0, &[NEW]);
        }
    });
}

/// Each encodes it with the stubs unlocked.
#[test]
fn two_shards_make_one_stub() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[0]);
        let site = vm.family.site(SELECTOR);
        site.lookup(0);
        let door = Door::new(&site, Way::Call);
        vm.site.lookup(1);
        site.lookup(1);
        vm.settle();
        // Each cold case serves its one call, so the next makes the stub.
        vm.call(1, &[OLD]);
        call(door.address, 1);
        let other = vm.spawn(|vm| vm.call(1, &[OLD]));
        vm.expect(call(door.address, 1), 1, &[OLD]);
        other.join().unwrap();

        vm.settle();
        let stats = vm.engine.stats();
        assert_eq!((stats.stubs, stats.stub_users), (1, 2), "the stub is not shared");
        vm.expect(call(door.address, 1), 1, &[OLD]);
        vm.call_cached(1, OLD);
    });
}

/// Their guards differ, and their callee is the same. Within one family the stubs' lock keeps
/// two such misses apart, but two families share no lock.
#[test]
fn two_families_want_one_prefix() {
    model::check(|| {
        let vm = Vm::new(Way::Prefix, &[]);
        let method = vm.method(0, OLD);
        let site = vm.engine.family(Key::arg(0), move |_| method).build().unwrap().site(SELECTOR);
        let first = vm.take_door();
        let second = Door::new(&site, Way::Prefix);
        let other = vm.spawn(|vm| vm.expect(vm.site.lookup(0), 0, &[OLD]));
        site.lookup(1);
        other.join().unwrap();

        vm.settle();
        vm.expect(call(first.address, 0), 0, &[OLD]);
        vm.expect(call(second.address, 1), 0, &[OLD]);
        let in_prefix = [&vm.site, &site].map(|site| site.dump().contains("falling through"));
        assert!(in_prefix[0] != in_prefix[1], "one prefix has two guards");
    });
}

/// The miss has found its patch point by origin, and has yet to lock the shard.
#[test]
fn a_patch_point_that_is_used_again_against_its_miss() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[]);
        let mut door = vm.take_door();
        let _in_the_other_shard = vm.family.site(SELECTOR);
        let successor = vm.family.site_with(SELECTOR, SiteOptions::new().bound_to_key(1)).unwrap();
        let caller = vm.spawn(|vm| vm.call(0, &[OLD]));
        drop(door.attachment.take());
        let _door = Door::new(&successor, Way::Call);
        caller.join().unwrap();
    });
}

/// As above, where the miss may find its patch point among the family's recent origins. Only a
/// megamorphic site's are put there.
#[test]
fn a_remembered_patch_point_that_is_used_again_against_its_miss() {
    model::check(|| {
        let vm = Vm::with(Way::Call, SiteOptions::new().limit(1), &[2, 3]);
        vm.call(2, &[OLD]);
        let mut door = vm.take_door();
        let _in_the_other_shard = vm.family.site(SELECTOR);
        let successor = vm.family.site_with(SELECTOR, SiteOptions::new().bound_to_key(1)).unwrap();
        drop(door.attachment.take());
        vm.settle();
        let caller = vm.spawn(|vm| vm.call(0, &[OLD]));
        let _door = Door::new(&successor, Way::Call);
        caller.join().unwrap();
    });
}

/// No lock keeps an epoch out of the middle of a transition.
#[test]
fn an_epoch_against_a_transition() {
    for is_megamorphic in [false, true] {
        model::check(move || {
            let classes: &[u64] = if is_megamorphic { &[0, 1] } else { &[0] };
            let vm = Vm::with(Way::Call, SiteOptions::new().limit(1), classes);
            // Only the site now keeps its table.
            vm.invalidate(1);
            let resetter = vm.spawn(|vm| {
                let mut batch = vm.engine.batch();
                batch.reset(&vm.site).unwrap();
                // Its barrier would hide the stale word.
                std::mem::forget(batch);
            });
            vm.reclaim(|| resetter.join().unwrap());
            vm.call(0, &[OLD]);
        });
    }
}
