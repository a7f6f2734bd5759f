//! Memory is reused only once no thread can reach it.

use picache::{Action, Code, Engine, Key, Scope, SiteOptions, model};

use crate::eviction::ROUNDS_TO_EVICT;
use crate::vm::{Door, GUARDED_WAYS, NEW, OLD, SELECTOR, Vm, Way, block, call, check_each};

/// A miss unlinks a stub with no barrier, so that only the epoch's keeps a stale word from it.
#[test]
fn reclaim_and_reuse_against_a_caller() {
    check_each(GUARDED_WAYS, |way| {
        let vm = Vm::new(way, &[0]);
        let neighbour = vm.family.site(SELECTOR);
        let _door = Door::new(&neighbour, way);
        vm.site.lookup(1);
        let garbage = vm.engine.stats().garbage_bytes;

        let caller = vm.spawn(|vm| vm.between_safepoints(|| vm.call(0, &[OLD])));
        vm.reclaim(|| ());
        // The same guard with another callee goes where the old stub was, unless that was a prefix.
        vm.redefine();
        neighbour.lookup(0);
        caller.join().unwrap();

        assert!(vm.engine.stats().garbage_bytes < garbage, "nothing was reclaimed");
    });
}

/// The grace period says nothing of a stub that was still linked when the epoch was taken.
#[test]
fn unlinking_after_the_epoch_against_a_caller() {
    check_each(GUARDED_WAYS, |way| {
        let vm = Vm::new(way, &[0]);
        let caller = vm.spawn(|vm| vm.between_safepoints(|| vm.call(0, &[OLD])));
        vm.reclaim(|| vm.expect(vm.site.lookup(1), 1, &[OLD]));
        caller.join().unwrap();
    });
}

/// A caller takes up the unlinked stub again, perhaps between the epoch and its reclaim.
#[test]
fn reclaim_against_a_stub_being_revived() {
    check_each([Way::Entry, Way::Prefix], |way| {
        let vm = Vm::new(way, &[0]);
        vm.invalidate(0);
        let caller = vm.spawn(|vm| vm.between_safepoints(|| vm.call(0, &[OLD])));
        vm.reclaim(|| ());
        caller.join().unwrap();

        vm.settle();
        vm.call_cached(0, OLD);
    });
}

/// The VM holds the old method through the grace period, and then frees it at once.
#[test]
fn freeing_a_method_now_against_a_caller() {
    check_each([Way::Prefix, Way::Direct], |way| {
        let vm = Vm::new(way, &[0]);
        let old = vm.take_old_block();
        let caller = vm.spawn(|vm| vm.between_safepoints(|| vm.call(0, &[OLD, NEW])));
        vm.redefine();
        vm.family.replace(vm.method(0, OLD), vm.method(0, NEW)).unwrap();
        let before = vm.engine.stats().code_bytes;
        vm.reclaim(|| {
            // SAFETY: no way has led into it since before the epoch, whose grace period is over.
            unsafe { old.free_now() };
            assert!(vm.engine.stats().code_bytes < before);
        });
        caller.join().unwrap();
        vm.call(0, &[NEW]);
    });
}

#[test]
fn freeing_a_method_against_a_caller() {
    check_each([Way::Prefix, Way::Direct], |way| {
        let vm = Vm::new(way, &[0]);
        let old = vm.take_old_block();
        let address = old.start();
        let caller = vm.spawn(|vm| vm.between_safepoints(|| vm.call(0, &[OLD, NEW])));
        vm.redefine();
        vm.family.invalidate(Scope::target(address)).unwrap();
        drop(old);
        vm.reclaim(|| ());
        caller.join().unwrap();

        assert_eq!(block(&vm.engine, Code::landing_pad()).start(), address);
    });
}

/// An entry that is handed out again gets no barrier of its own.
#[test]
fn a_reused_entry_forgets_its_old_site() {
    check_each([Way::Entry], |way| {
        let vm = Vm::new(way, &[]);
        let bound_to = |class| {
            let options = SiteOptions::new().bound_to_key(class);
            let site = vm.family.site_with(SELECTOR, options).unwrap();
            site.lookup(class);
            site
        };
        let entry = bound_to(1).entry().unwrap();
        vm.reclaim(|| ());
        let successor = bound_to(2);
        assert_eq!(successor.entry().unwrap(), entry);

        let caller = vm.spawn(move |vm| vm.expect(call(entry, 0), 2, &[OLD]));
        vm.expect(call(entry, 0), 2, &[OLD]);
        caller.join().unwrap();
    });
}

/// A reclaim takes a shard off the worklist while another thread makes garbage in it (rule `worklist`).
#[test]
fn new_garbage_in_a_shard_against_a_reclaim() {
    model::check(|| {
        let vm = Vm::new(Way::Entry, &[]);
        let site = vm.family.site(SELECTOR);
        site.lookup(0);
        let dropper = model::spawn(move || drop(site));
        vm.reclaim(|| ());
        dropper.join().unwrap();

        vm.reclaim(|| ());
        assert_eq!(vm.engine.stats().garbage_bytes, 0, "lost garbage");
    });
}

/// The same for a stub, which belongs to the family. Its site lives on, so the shard has no garbage
/// of its own.
#[test]
fn a_newly_idle_stub_against_a_reclaim() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[0]);
        let site = vm.family.site(SELECTOR);
        site.lookup(1);
        let door = Door::new(&site, Way::Call);
        let stubs_before = vm.engine.stats().stubs;
        let epoch = vm.engine.epoch().unwrap();
        let dropper = model::spawn(move || drop(door));
        // SAFETY: no call runs meanwhile.
        unsafe { vm.engine.reclaim(epoch) }.unwrap();
        dropper.join().unwrap();

        vm.reclaim(|| ());
        let stats = vm.engine.stats();
        assert_eq!(stats.stubs, stubs_before - 1);
        assert_eq!(stats.garbage_bytes, 0, "lost garbage");
    });
}

/// The same for the hashed tables. They do not recover here, since a review would list them again.
#[test]
fn new_garbage_in_a_table_against_a_reclaim() {
    model::check(|| {
        let engine = Engine::for_lookups().unwrap();
        let family = engine.family(Key::arg(0), |_| Action::constant(1));
        let family = family.recovery(false).build().unwrap();
        family.lookup(SELECTOR, 0);
        // SAFETY: no lookup runs meanwhile.
        let reclaim = || unsafe { engine.reclaim(engine.epoch().unwrap()) }.unwrap();
        let invalidator = model::spawn(move || drop(family.invalidate(Scope::all()).unwrap()));
        reclaim();
        invalidator.join().unwrap();

        reclaim();
        assert_eq!(engine.stats().garbage_bytes, 0, "lost garbage");
    });
}

/// A new answer is no garbage. But its table must stay listed until a reclaim has set its alarm, or
/// no epoch would ever hide the answer, and then evict it.
#[test]
fn a_new_answer_to_review_against_a_reclaim() {
    model::check(|| {
        let engine = Engine::for_lookups().unwrap();
        let family = engine.family(Key::arg(0), |_| Action::constant(1)).build().unwrap();
        // SAFETY: the lookup finds no table, and so reads nothing that a reclaim frees.
        let reclaim = || unsafe { engine.reclaim(engine.epoch().unwrap()) }.unwrap();
        let adder = model::spawn(move || family.lookup(SELECTOR, 0));
        reclaim();
        adder.join().unwrap();

        for _ in 0..=ROUNDS_TO_EVICT {
            reclaim();
        }
        assert_eq!(engine.stats().evictions, 1, "lost an alarm");
    });
}
