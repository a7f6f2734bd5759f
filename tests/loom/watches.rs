//! Watches (rule `watches`). The answer never changes, as when a constant is redefined in place:
//! only the watch can tell the compiler that what it read is old.

use std::sync::Arc;

use picache::model::loom::sync::atomic::{AtomicU64, Ordering};
use picache::model::loom::thread::JoinHandle;
use picache::{
    Action, Code, CodePtr, Engine, Key, Scope, Sequence, Site, Watch, Watchpoint, model,
};

use crate::vm::{SELECTOR, block};

const TOKEN: u64 = 5;

struct Vm {
    site: Site,
    watch: Watch,
    version: AtomicU64,
}

impl Vm {
    fn new() -> Arc<Vm> {
        let engine = Engine::new().unwrap();
        let family = engine.family(Key::arg(0), |_| Action::field64(0).depends_on(TOKEN));
        let site = family.build().unwrap().site(SELECTOR);
        site.lookup(0);
        Arc::new(Vm { site, watch: engine.watch(0), version: AtomicU64::new(0) })
    }

    /// Returns how many watches that fired. Relaxed, so that only the engine orders the store.
    fn redefine(&self) -> usize {
        self.version.store(1, Ordering::Relaxed);
        self.site.family().invalidate(Scope::token(TOKEN)).unwrap().watches.len()
    }

    fn spawn<T: Send + 'static>(self: &Arc<Vm>, body: fn(&Vm) -> T) -> JoinHandle<T> {
        let vm = Arc::clone(self);
        model::spawn(move || body(&vm))
    }

    fn gate(&self) -> Code {
        block(
            self.site.family().engine(),
            &[Sequence::gate(0).bytes(), Code::landing_pad()].concat(),
        )
    }

    /// With the gate's address.
    fn attach(&self, code: &Code) -> (Watchpoint, CodePtr) {
        let target = code.start().as_ptr().wrapping_add(Sequence::gate(0).bytes().len());
        (self.watch.attach(code, 0, target).unwrap(), code.publish().unwrap())
    }
}

#[test]
fn watching_a_case_against_invalidate() {
    for relinks in [false, true] {
        model::check(move || {
            let vm = Vm::new();
            let invalidator = match relinks {
                false => vm.spawn(Vm::redefine),
                true => vm.spawn(|vm| (vm.redefine(), vm.site.lookup(0)).0),
            };
            let case = vm.site.profile().cases.first().copied();
            let seen = vm.version.load(Ordering::Relaxed);
            let is_watched = case.is_some_and(|case| vm.watch.add_case(&vm.site, &case).is_ok());
            let fired = invalidator.join().unwrap();
            // With no second lookup, any case that was read is the old one.
            let is_old = seen == 0 || !relinks;
            assert!(!is_watched || !is_old || vm.watch.has_fired(), "lost a redefinition");
            assert_eq!(fired, vm.watch.has_fired().into());
        });
    }
}

#[test]
fn watching_a_token_against_invalidate() {
    model::check(|| {
        let vm = Vm::new();
        let invalidator = vm.spawn(Vm::redefine);
        vm.watch.add_token(vm.site.family(), TOKEN).unwrap();
        let seen = vm.version.load(Ordering::Relaxed);
        invalidator.join().unwrap();
        assert!(seen == 1 || vm.watch.has_fired(), "lost a redefinition");
    });
}

#[test]
fn attaching_a_watchpoint_against_invalidate() {
    model::check(|| {
        let vm = Vm::new();
        vm.watch.add_token(vm.site.family(), TOKEN).unwrap();
        let code = vm.gate();
        let invalidator = vm.spawn(Vm::redefine);
        let (_watchpoint, gate) = vm.attach(&code);
        invalidator.join().unwrap();
        assert!(!model::passes(gate), "passed a fired watchpoint");
    });
}

/// A function's pointer is sent on in this way: the drop closes the gate, and any later invalidation
/// completes that.
#[test]
fn dropping_a_watchpoint_and_invalidating_against_a_caller() {
    model::check(|| {
        let vm = Vm::new();
        let code = vm.gate();
        let (watchpoint, gate) = vm.attach(&code);
        assert!(model::passes(gate));
        let redefiner = model::spawn({
            let vm = Arc::clone(&vm);
            move || {
                drop(watchpoint);
                vm.redefine()
            }
        });
        model::passes(gate);
        redefiner.join().unwrap();
        assert!(!model::passes(gate), "passed a dropped watchpoint");
    });
}

/// The one that finds nothing left to fire must still wait for the other's gates.
#[test]
fn two_invalidators_fire_a_watch_once() {
    model::check(|| {
        let vm = Vm::new();
        vm.watch.add_token(vm.site.family(), TOKEN).unwrap();
        let code = vm.gate();
        let (_watchpoint, gate) = vm.attach(&code);
        assert!(model::passes(gate));
        let other = vm.spawn(Vm::redefine);
        let fired = vm.redefine();
        assert!(vm.watch.has_fired() && !model::passes(gate), "passed a fired watchpoint");
        assert_eq!(fired + other.join().unwrap(), 1);
    });
}
