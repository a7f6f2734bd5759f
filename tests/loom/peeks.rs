//! Peeks (rule `lock-free-lookups`). The allocator overwrites what is freed, so reading that gives
//! a wrong answer.

use std::sync::Arc;

use picache::model::loom::sync::Mutex;
use picache::model::loom::sync::atomic::{AtomicU64, Ordering};
use picache::model::loom::thread::JoinHandle;
use picache::{Action, Engine, Key, Scope, Site, SiteOptions, model};

use crate::vm::SELECTOR;

/// The classes that a site has met: it is monomorphic, polymorphic or megamorphic. It has the last.
const STATES: [&[u64]; 3] = [&[1], &[0, 1], &[0, 2, 3, 1]];

struct Vm {
    site: Site,
    version: Arc<AtomicU64>,
    /// Held by a thread that is between safepoints.
    running: Mutex<()>,
}

impl Vm {
    fn new(classes: &[u64]) -> Arc<Vm> {
        let version = Arc::new(AtomicU64::new(0));
        let current = Arc::clone(&version);
        let family = Engine::for_lookups().unwrap().family(Key::arg(0), move |miss| {
            Action::constant(100 * current.load(Ordering::Relaxed) + miss.key())
        });
        let site =
            family.build().unwrap().site_with(SELECTOR, SiteOptions::new().limit(2)).unwrap();
        classes.iter().for_each(|&class| _ = site.lookup(class));
        Arc::new(Vm { site, version, running: Mutex::new(()) })
    }

    /// Returns whether it found anything.
    #[track_caller]
    fn peek(&self, class: u64, versions: &[u64]) -> bool {
        let found = self.site.peek(class);
        let is_right =
            |action| versions.iter().any(|it| action == Action::constant(100 * it + class));
        assert!(found.is_none_or(is_right), "wrong method: {found:?} for class {class}");
        found.is_some()
    }

    fn peeker(self: &Arc<Vm>, class: u64, versions: &'static [u64]) -> JoinHandle<bool> {
        let vm = Arc::clone(self);
        model::spawn(move || {
            let _running = vm.running.lock().unwrap();
            vm.peek(class, versions)
        })
    }

    fn redefine(&self, class: u64) {
        self.version.store(1, Ordering::Relaxed);
        self.site.family().invalidate(Scope::key(class)).unwrap();
    }

    fn reclaim(&self) {
        let engine = self.site.family().engine();
        let epoch = engine.epoch().unwrap();
        drop(self.running.lock().unwrap());
        // SAFETY: a thread that races with this holds `running` while it peeks.
        unsafe { engine.reclaim(epoch) }.unwrap();
    }
}

#[test]
fn a_peek_against_invalidate_and_reclaim() {
    for classes in STATES {
        model::check(move || {
            let vm = Vm::new(classes);
            let peeker = vm.peeker(1, &[0, 1]);
            vm.redefine(1);
            assert!(!vm.peek(1, &[]));
            vm.site.lookup(1);
            vm.reclaim();
            peeker.join().unwrap();
            assert!(vm.peek(1, &[1]));
        });
    }
}

/// The table is replaced as it grows, and its old buckets are freed.
#[test]
fn a_peek_against_a_growing_table() {
    model::check(|| {
        // With one key the table is as small as can be, and four more outgrow it under any hash.
        let vm = Vm::new(&[0, 2, 1]);
        let peeker = vm.peeker(1, &[0]);
        (3..7).for_each(|class| _ = vm.site.lookup(class));
        vm.reclaim();
        assert!(peeker.join().unwrap(), "wrong method: a cached answer was not found");
    });
}

/// An invalidation that has returned is seen by any thread that learns of it.
#[test]
fn a_peek_after_another_threads_invalidate() {
    for classes in STATES {
        model::check(move || {
            let (vm, is_done) = (Vm::new(classes), Arc::new(AtomicU64::new(0)));
            let (other, done) = (Arc::clone(&vm), Arc::clone(&is_done));
            let invalidator = model::spawn(move || {
                other.redefine(1);
                done.store(1, Ordering::Release);
            });
            vm.peek(1, if is_done.load(Ordering::Acquire) == 1 { &[] } else { &[0] });
            invalidator.join().unwrap();
        });
    }
}
