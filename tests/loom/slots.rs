//! Inline slots that call, and that probe tables (rules `slot-bodies` and `slot-tables`). A
//! receiver is its own class, and each class's method has two versions.

use std::sync::Arc;

use picache::model::loom::sync::Mutex;
use picache::model::loom::sync::atomic::{AtomicU64, Ordering};
use picache::model::loom::thread::JoinHandle;
use picache::{
    Action, Answer, Attachment, Code, Engine, Epoch, InlineSlot, Key, Miss, Scope, Sequence, Site,
    SiteOptions, SiteState, SlotOptions, model,
};

use crate::trials::ROUNDS_TO_REVIEW;
use crate::vm::{SELECTOR, block, call, is_cold, is_on_trial};

const OLD: u64 = 0;
const NEW: u64 = 1;
/// Room for any body.
const SLOT_BYTES: usize = 128;
/// The token of the answer that holds for every receiver.
const NO_OVERRIDE: u64 = 99;

fn method(class: u64, version: u64) -> Action {
    Action::call((0x1000 * (version + 1) + 16 * class) as *const u8)
}

/// How a resolver answers for a class, given the version of the methods.
type Resolve = fn(u64, u64) -> Answer;

fn own_method(class: u64, version: u64) -> Answer {
    method(class, version).into()
}

struct Vm {
    site: Site,
    slot: std::sync::Mutex<Option<InlineSlot>>,
    _call: Attachment,
    code: Code,
    /// The offset of the call, which is out of line. The slot starts the block.
    branch: usize,
    version: Arc<AtomicU64>,
    /// Held by a thread that is between safepoints.
    running: Mutex<()>,
}

impl Vm {
    /// The site has already seen `classes`, and goes megamorphic past `limit` of them.
    fn new(limit: usize, classes: &[u64]) -> Arc<Vm> {
        Vm::in_engine(Engine::new().unwrap(), own_method, limit, classes)
    }

    fn in_engine(engine: Engine, resolve: Resolve, limit: usize, classes: &[u64]) -> Arc<Vm> {
        let version = Arc::new(AtomicU64::new(OLD));
        let current = Arc::clone(&version);
        let resolver = move |miss: &mut Miss| resolve(miss.key(), current.load(Ordering::Relaxed));
        let family = engine.family(Key::arg(0), resolver).build().unwrap();
        let site = family.site_with(SELECTOR, SiteOptions::new().limit(limit)).unwrap();
        for &class in classes {
            site.lookup(class);
        }

        // The VM's code goes on for a little after the slot, and then has the fallback.
        let mut bytes = Sequence::slot(0, SLOT_BYTES).unwrap().bytes().to_vec();
        bytes.extend([0; 8]);
        let fallback = Sequence::call(bytes.len());
        let branch = bytes.len() + fallback.branch_offset();
        bytes.extend(fallback.bytes());
        let code = block(&engine, &bytes);
        let options = SlotOptions::new().may_call(true);
        let slot = site.attach_slot_with(&code, 0..SLOT_BYTES, branch, &options).unwrap();
        let _call = site.attach(&code, branch).unwrap();
        code.publish().unwrap();
        let slot = Some(slot).into();
        Arc::new(Vm { site, slot, _call, code, branch, version, running: Mutex::new(()) })
    }

    fn run_slot(&self, class: u64) -> Option<Action> {
        // SAFETY: the key loads nothing.
        unsafe { model::run_slot(self.site.family(), self.code.start(), &[class]) }
    }

    /// The slot, and then perhaps the call.
    fn run(&self, class: u64) -> Action {
        let fallback = || call(self.code.start().as_ptr().wrapping_add(self.branch).into(), class);
        self.run_slot(class).unwrap_or_else(fallback)
    }

    /// Checks that the slot itself serves the class with this version.
    #[track_caller]
    fn expect_in_slot(&self, class: u64, version: u64) {
        // The barrier ends stale fetches of the closed gate.
        drop(self.epoch());
        assert_eq!(self.run_slot(class), Some(method(class, version)));
    }

    /// Another thread runs the slot between two safepoints. Once it has reached a callee it is at a
    /// safepoint, with the slot's end as its return address.
    fn caller(self: &Arc<Vm>, class: u64, versions: &'static [u64]) -> JoinHandle<()> {
        let vm = Arc::clone(self);
        model::spawn(move || {
            let _running = vm.running.lock().unwrap();
            if let Some(action) = vm.run_slot(class) {
                expect(action, class, versions);
            }
        })
    }

    fn redefine(&self, scope: Scope<'_>) {
        self.version.store(NEW, Ordering::Relaxed);
        self.site.family().invalidate(scope).unwrap();
    }

    fn epoch(&self) -> Epoch {
        self.site.family().engine().epoch().unwrap()
    }

    /// Takes an epoch, and waits out its grace period.
    fn grace(&self) -> Epoch {
        let epoch = self.epoch();
        drop(self.running.lock().unwrap());
        epoch
    }

    fn reclaim(&self, epoch: Epoch) {
        // SAFETY: a thread that races with this holds `running` while it is in the slot.
        unsafe { self.site.family().engine().reclaim(epoch) }.unwrap();
    }

    /// Reclaims until the next epoch is the one that reviews the site.
    fn await_review(&self) {
        for _ in 0..ROUNDS_TO_REVIEW {
            self.reclaim(self.grace());
        }
    }

    /// Gives the site class 1, and leaves it one such call short of being hot.
    fn grow_and_warm(&self) {
        self.site.lookup(1);
        // This barrier ends stale fetches of the call. An epoch's would close the slot too.
        self.site.family().invalidate(Scope::token(NO_OVERRIDE)).unwrap();
        expect(self.run(1), 1, &[OLD]);
        assert!(is_cold(&self.site));
    }
}

#[track_caller]
fn expect(action: Action, class: u64, versions: &[u64]) {
    let is_right = versions.iter().any(|&version| action == method(class, version));
    assert!(is_right, "wrong method: {action:?} for class {class}");
}

#[test]
fn a_guard_becoming_a_probe_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(8, &[0]);
        vm.site.lookup(1);
        let caller = vm.caller(0, &[OLD]);
        vm.reclaim(vm.grace());
        caller.join().unwrap();
        vm.expect_in_slot(1, OLD);
    });
}

#[test]
fn a_probe_growing_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(8, &[0, 1]);
        let caller = vm.caller(1, &[OLD]);
        vm.site.lookup(2);
        vm.reclaim(vm.grace());
        caller.join().unwrap();
        vm.expect_in_slot(2, OLD);
    });
}

/// The miss may come before the epoch, between it and the reclaim, or after both.
#[test]
fn a_miss_against_an_epoch_and_its_reclaim() {
    model::check(|| {
        let vm = Vm::new(8, &[0]);
        vm.site.lookup(1);
        let other = Arc::clone(&vm);
        let miss = model::spawn(move || expect(other.site.lookup(2), 2, &[OLD]));
        vm.reclaim(vm.grace());
        miss.join().unwrap();
        vm.reclaim(vm.grace());
        vm.expect_in_slot(2, OLD);
    });
}

#[test]
fn losing_one_case_of_a_probe_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(8, &[0, 1]);
        let caller = vm.caller(1, &[OLD]);
        vm.redefine(Scope::key(1));
        expect(vm.run(1), 1, &[NEW]);
        caller.join().unwrap();
    });
}

#[test]
fn rewriting_against_invalidate() {
    model::check(|| {
        let vm = Vm::new(8, &[0]);
        vm.site.lookup(1);
        let epoch = vm.grace();
        let other = Arc::clone(&vm);
        let reclaimer = model::spawn(move || other.reclaim(epoch));
        vm.redefine(Scope::key(1));
        assert_eq!(vm.run_slot(1), None, "wrong method");
        reclaimer.join().unwrap();
    });
}

/// The grace period says nothing of a table whose slot was still open when the epoch was taken.
#[test]
fn dropping_a_probe_after_the_epoch_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(8, &[0, 1]);
        let epoch = vm.grace();
        let caller = vm.caller(1, &[OLD]);
        let slot = vm.slot.lock().unwrap().take();
        drop(slot);
        vm.reclaim(epoch);
        caller.join().unwrap();
    });
}

/// The slot stays open, since it is the selector's table that loses the answer.
#[test]
fn a_megamorphic_probe_against_invalidate() {
    model::check(|| {
        let vm = Vm::new(1, &[0, 1, 2]);
        let caller = vm.caller(1, &[OLD]);
        vm.redefine(Scope::key(1));
        assert_eq!(vm.run_slot(1), None, "wrong method");
        caller.join().unwrap();
        vm.expect_in_slot(2, OLD);
    });
}

/// Invalidating another site empties the selector's table, and does not come to this site.
#[test]
fn a_slot_keeps_no_case_that_its_megamorphic_site_has_only_for_its_profile() {
    model::check(|| {
        let vm = Vm::new(1, &[0]);
        vm.site.lookup(1);
        vm.redefine(Scope::site(&vm.site.family().site(SELECTOR)));
        expect(vm.run(0), 0, &[NEW]);
    });
}

/// Until the redefinition every class inherits the method of class 0.
#[test]
fn an_answer_for_every_receiver_against_an_override() {
    model::check(|| {
        let resolve: Resolve = |class, version| match version {
            OLD => method(0, OLD).for_every_receiver(NO_OVERRIDE),
            _ => method(class, NEW).into(),
        };
        let vm = Vm::in_engine(Engine::new().unwrap(), resolve, 8, &[]);
        let other = Arc::clone(&vm);
        let miss = model::spawn(move || expect(other.site.lookup(0), 0, &[OLD, NEW]));
        vm.redefine(Scope::token(NO_OVERRIDE));
        if let Some(action) = vm.run_slot(1) {
            expect(action, 1, &[NEW]);
        }
        miss.join().unwrap();
        assert_ne!(vm.site.profile().state, SiteState::Bound);
    });
}

/// The site may come to forget any case, and no invalidation would then look for it in the slot.
#[test]
fn the_start_of_a_trial_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(8, &[0, 1]);
        vm.await_review();
        let caller = vm.caller(1, &[OLD]);
        let epoch = vm.epoch();
        assert!(is_on_trial(&vm.site));
        assert_eq!(vm.run_slot(1), None, "a slot served a case that its site does not compare");
        drop(vm.running.lock().unwrap());
        vm.reclaim(epoch);
        caller.join().unwrap();
    });
}

#[test]
fn a_verdict_against_a_caller() {
    for limit in [8, 1] {
        model::check(move || {
            let vm = Vm::new(limit, &[1, 0]);
            vm.await_review();
            vm.reclaim(vm.grace());
            vm.site.lookup(0);
            vm.await_review();
            let caller = vm.caller(0, &[OLD]);
            vm.reclaim(vm.grace());
            caller.join().unwrap();
            assert_eq!(vm.site.profile().state, SiteState::Monomorphic);

            vm.expect_in_slot(0, OLD);
            vm.redefine(Scope::key(1));
            assert_eq!(vm.run_slot(1), None, "wrong method");
        });
    }
}

/// With several threads, a hot site's slot must wait for a reclaim (rule `one-thread`).
#[test]
fn becoming_hot_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(8, &[0]);
        vm.grow_and_warm();
        let caller = vm.caller(0, &[OLD]);
        expect(vm.run(1), 1, &[OLD]);
        caller.join().unwrap();
        assert!(!is_cold(&vm.site));
    });
}

/// There is no race, but the thread may have fetched the gate of the body that its miss replaces.
#[test]
fn the_only_thread_runs_no_body_that_it_has_replaced() {
    model::check(|| {
        // SAFETY: this model has one thread.
        let engine = unsafe { Engine::builder().single_threaded() }.build().unwrap();
        let vm = Vm::in_engine(engine, own_method, 8, &[0]);
        vm.grow_and_warm();
        expect(vm.run(1), 1, &[OLD]);
        expect(vm.run(0), 0, &[OLD]);
        vm.expect_in_slot(1, OLD);
    });
}
