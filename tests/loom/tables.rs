//! Tables that stubs bake in (rule `table-generations`). The keys are wide, so that a key and its
//! value are two loads.

use std::sync::Arc;

use picache::model::loom::sync::atomic::{AtomicU64, Ordering};
use picache::{Action, CodePtr, Engine, Family, Key, Scope, Site, SiteOptions, model};

use crate::vm::{SELECTOR, call};

/// Among so many later classes, some want the first one's slot and some a free one.
const LATER: std::ops::Range<u64> = 2..14;
/// Its action is unlike the others', so it starts another generation.
const ODD: u64 = 99;

fn key(class: u64) -> u64 {
    (class + 1).wrapping_mul(0x0123_4567_89ab_cdef) << 8 | class
}

fn method(class: u64, version: u64) -> Action {
    match class {
        ODD => Action::constant(version),
        _ => Action::call((0x10_0000 * (version + 1) + 16 * class) as *const u8),
    }
}

/// A megamorphic site whose stub has a table of classes 0 and 1.
struct Vm {
    engine: Engine,
    family: Family,
    _site: Site,
    entry: CodePtr,
    version: Arc<AtomicU64>,
}

impl Vm {
    fn new() -> Arc<Vm> {
        let (engine, version) = (Engine::new().unwrap(), Arc::new(AtomicU64::new(0)));
        let current = Arc::clone(&version);
        let resolver = move |miss: &mut picache::Miss<'_>| {
            method(miss.key() & 0xff, current.load(Ordering::Relaxed))
        };
        let family = engine.family(Key::arg(0), resolver).build().unwrap();
        let site = family.site_with(SELECTOR, SiteOptions::new().limit(1)).unwrap();
        [0, 1, 0].into_iter().for_each(|class| _ = site.lookup(key(class)));
        let entry = site.entry().unwrap();
        drop(engine.epoch().unwrap());
        Arc::new(Vm { engine, family, _site: site, entry, version })
    }

    #[track_caller]
    fn call(&self, class: u64, versions: &[u64]) {
        let action = call(self.entry, key(class));
        let is_right = versions.iter().any(|&version| action == method(class, version));
        assert!(is_right, "wrong method: {action:?} for class {class}");
    }

    /// Adds the class to the table, and leaves the site's word alone.
    fn add(&self, class: u64) {
        self.family.lookup(SELECTOR, key(class));
    }

    /// Runs `ours` against `theirs` on another thread.
    fn race(self: &Arc<Vm>, theirs: impl FnOnce(&Vm) + Send + 'static, ours: impl FnOnce(&Vm)) {
        let vm = Arc::clone(self);
        let other = model::spawn(move || theirs(&vm));
        ours(self);
        other.join().unwrap();
    }

    fn redefine(&self, class: u64) {
        self.version.store(1, Ordering::Relaxed);
        self.family.invalidate(Scope::key(key(class))).unwrap();
    }
}

#[test]
fn adding_a_key_against_its_reader() {
    for class in LATER.take(3) {
        model::check(move || Vm::new().race(move |vm| vm.call(class, &[0]), |vm| vm.add(class)));
    }
}

#[test]
fn reusing_a_slot_against_a_reader_of_its_old_key() {
    for class in LATER.chain([0]) {
        model::check(move || {
            let replace = |vm: &Vm| {
                vm.redefine(0);
                vm.add(class);
            };
            Vm::new().race(|vm| vm.call(0, &[0, 1]), replace);
        });
    }
}

/// Nothing relinks the word, as when memory is full.
#[test]
fn a_superseded_table_against_invalidate() {
    model::check(|| {
        let vm = Vm::new();
        vm.race(|vm| vm.add(ODD), |vm| vm.redefine(0));
        vm.call(0, &[1]);
    });
}

/// The old table's stub is still in use, and the new table gets one too.
#[test]
fn a_stub_for_the_next_table_against_invalidate() {
    model::check(|| {
        let vm = Vm::new();
        let other = vm.family.site_with(SELECTOR, SiteOptions::new().limit(1)).unwrap();
        [1, ODD].into_iter().for_each(|class| _ = other.lookup(key(class)));
        // It outlives the race, or its end would multiply the runs.
        let other = Arc::new(other);
        let own = Arc::clone(&other);
        vm.race(move |_| _ = own.entry().unwrap(), |vm| vm.redefine(0));
        vm.call(0, &[1]);
        assert_eq!(call(other.entry().unwrap(), key(0)), method(0, 1), "wrong method");
    });
}

#[test]
fn a_superseded_table_against_reclaim() {
    model::check(|| {
        let vm = Vm::new();
        let other = vm.family.site_with(SELECTOR, SiteOptions::new().limit(1)).unwrap();
        [0, 1, ODD].into_iter().for_each(|class| _ = other.lookup(key(class)));
        // Once the new table has a stub, only the old stub keeps the old table.
        let mut epoch = None;
        vm.race(move |_| _ = other.entry().unwrap(), |vm| epoch = vm.engine.epoch().ok());
        // SAFETY: the other thread has ended.
        unsafe { vm.engine.reclaim(epoch.unwrap()) }.unwrap();
        vm.call(0, &[0]);
    });
}
