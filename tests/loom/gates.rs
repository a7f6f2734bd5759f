//! Inline slots (rule `slot-bodies`). A receiver is its own class, and its answer is a constant.

use std::sync::Arc;

use picache::model::loom::sync::Mutex;
use picache::model::loom::sync::atomic::{AtomicU64, Ordering};
use picache::model::loom::thread::JoinHandle;
use picache::{
    Action, Attachment, Code, Engine, Epoch, InlineSlot, Key, Scope, Sequence, Site, model,
};

use crate::vm::{SELECTOR, block, call};

fn answer(class: u64, version: u64) -> Action {
    Action::constant(10 * version + class)
}

struct Vm {
    site: Site,
    slot: InlineSlot,
    _call: Attachment,
    code: Code,
    /// The offsets of the gate and of the call, which comes next.
    gate: usize,
    branch: usize,
    version: Arc<AtomicU64>,
    /// Held by a thread that is between safepoints.
    running: Mutex<()>,
}

impl Vm {
    /// The site has already seen `classes`.
    fn new(classes: &[u64]) -> Arc<Vm> {
        let (engine, version) = (Engine::new().unwrap(), Arc::new(AtomicU64::new(0)));
        let current = Arc::clone(&version);
        let family = engine
            .family(Key::arg(0), move |miss| answer(miss.key(), current.load(Ordering::Relaxed)));
        let site = family.build().unwrap().site(SELECTOR);
        classes.iter().for_each(|&class| _ = site.lookup(class));

        let slot = Sequence::slot(0, site.family().slot_len(1, 0, answer(1, 1)).unwrap()).unwrap();
        let fallback = Sequence::call(slot.bytes().len());
        let (gate, branch) = (slot.branch_offset(), slot.bytes().len() + fallback.branch_offset());
        let code = block(&engine, &[slot.bytes(), fallback.bytes()].concat());
        let (slot, _call) =
            (site.attach_slot(&code, gate..branch, branch), site.attach(&code, branch));
        code.publish().unwrap();
        let (slot, _call, running) = (slot.unwrap(), _call.unwrap(), Mutex::new(()));
        Arc::new(Vm { site, slot, _call, code, gate, branch, version, running })
    }

    fn run_slot(&self, class: u64) -> Option<Action> {
        let gate = self.code.start().as_ptr().wrapping_add(self.gate);
        // SAFETY: the key loads nothing.
        unsafe { model::run_slot(self.site.family(), gate, &[class]) }
    }

    #[track_caller]
    fn expect(action: Action, class: u64, versions: &[u64]) {
        let is_right = versions.iter().any(|&version| action == answer(class, version));
        assert!(is_right, "wrong method: {action:?} for class {class}");
    }

    /// The slot, and then perhaps the call.
    #[track_caller]
    fn run(&self, class: u64, versions: &[u64]) {
        let fallback = || call(self.code.start().as_ptr().wrapping_add(self.branch).into(), class);
        Vm::expect(self.run_slot(class).unwrap_or_else(fallback), class, versions);
    }

    /// Another thread runs the slot between two safepoints. Other models cover the call.
    fn caller(self: &Arc<Vm>, class: u64, versions: &'static [u64]) -> JoinHandle<()> {
        let vm = Arc::clone(self);
        model::spawn(move || {
            let _running = vm.running.lock().unwrap();
            vm.run_slot(class).into_iter().for_each(|action| Vm::expect(action, class, versions));
        })
    }

    fn redefine(&self, class: u64) {
        self.version.store(1, Ordering::Relaxed);
        self.site.family().invalidate(Scope::key(class)).unwrap();
    }

    /// Takes an epoch, and waits out its grace period.
    fn grace(&self) -> Epoch {
        let epoch = self.site.family().engine().epoch().unwrap();
        drop(self.running.lock().unwrap());
        epoch
    }

    fn reclaim(&self, epoch: Epoch) {
        // SAFETY: a thread that races with this holds `running` while it is in the slot.
        unsafe { self.site.family().engine().reclaim(epoch) }.unwrap();
    }
}

#[test]
fn arming_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(&[]);
        let caller = vm.caller(0, &[0]);
        vm.run(0, &[0]);
        caller.join().unwrap();
        assert!(vm.slot.is_armed());
    });
}

#[test]
fn disarming_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(&[0]);
        let caller = vm.caller(0, &[0]);
        vm.redefine(0);
        vm.run(0, &[1]);
        caller.join().unwrap();
    });
}

#[test]
fn arming_against_invalidate() {
    model::check(|| {
        let vm = Vm::new(&[]);
        let other = Arc::clone(&vm);
        let miss = model::spawn(move || Vm::expect(other.site.lookup(0), 0, &[0, 1]));
        vm.redefine(0);
        vm.run_slot(0).into_iter().for_each(|action| Vm::expect(action, 0, &[1]));
        miss.join().unwrap();
    });
}

#[test]
fn arming_again_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(&[0]);
        let caller = vm.caller(0, &[0, 1]);
        vm.redefine(0);
        vm.site.lookup(0);
        vm.reclaim(vm.grace());
        caller.join().unwrap();
        assert!(vm.slot.is_armed());
        vm.run(0, &[1]);
    });
}

/// Counting closes the gate with no barrier, so that only the epoch's keeps a stale one from the body.
#[test]
fn arming_again_after_a_closing_with_no_barrier() {
    model::check(|| {
        let vm = Vm::new(&[0]);
        vm.site.set_counting(true);
        let caller = vm.caller(0, &[0]);
        vm.reclaim(vm.grace());
        vm.site.set_counting(false);
        caller.join().unwrap();
        assert!(vm.slot.is_armed());
    });
}

/// The grace period says nothing of a slot that was still open when the epoch was taken.
#[test]
fn closing_after_the_epoch_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(&[0]);
        let epoch = vm.grace();
        let caller = vm.caller(0, &[0, 1]);
        vm.redefine(0);
        vm.site.lookup(0);
        vm.reclaim(epoch);
        caller.join().unwrap();
    });
}

/// The slot has no room for a probe, so it keeps its case.
#[test]
fn turning_polymorphic_against_a_caller() {
    model::check(|| {
        let vm = Vm::new(&[0]);
        let caller = vm.caller(1, &[0]);
        vm.site.lookup(1);
        vm.reclaim(vm.grace());
        caller.join().unwrap();
        vm.run(1, &[0]);
    });
}

/// The model's map of slots is full with one, so a second replaces its table (rule `lasting-slot-map`).
#[test]
fn a_signal_handler_against_a_growing_map_of_slots() {
    model::check(|| {
        let vm = Vm::new(&[0]);
        let engine = vm.site.family().engine().clone();
        let slot = Sequence::slot(0, 32).unwrap();
        let code = block(&engine, &[slot.bytes(), &[0; 8]].concat());
        let (site, pc) = (vm.site.id(), vm.code.start().as_ptr() as usize + vm.gate);

        let handler = model::spawn(move || {
            assert_eq!(engine.faulting_slot(pc).map(|it| it.site), Some(site), "lost a slot");
        });
        let end = slot.bytes().len();
        let _second = vm.site.attach_slot(&code, slot.branch_offset()..end, end + 4).unwrap();
        handler.join().unwrap();
    });
}
