//! Engines that reclaim by themselves, and those that must not (rule `one-thread`). `slots.rs` has
//! the models of their slots.

use std::sync::Arc;

use picache::{Answer, Engine, EngineBuilder, SiteOptions, model};

use crate::vm::{OLD, Vm, Way, check_each};

/// A budget with which the least garbage is worth a reclaim.
const BUDGET: usize = 1 << 20;
/// A case with this many tokens takes up more memory than that garbage.
const TOKENS: u64 = 200;

/// A site with a stub for class 0. Its next case unlinks that, and makes a reclaim worthwhile.
fn site_with_large_case(engine: EngineBuilder, way: Way) -> Arc<Vm> {
    let engine = engine.budget(BUDGET).build().unwrap();
    let vm = Vm::in_engine(engine, |family| family, way, SiteOptions::new(), &[]);
    let answer = (0..TOKENS).fold(vm.method(0, OLD).into(), Answer::depends_on);
    vm.site.lookup_with(0, |_| answer);
    vm.settle();
    vm
}

/// There is no race, but the thread may have fetched the branch to the stub that its miss frees.
#[test]
fn the_only_thread_runs_no_stub_that_it_has_freed() {
    check_each([Way::Entry, Way::Call, Way::Prefix], |way| {
        // SAFETY: this model has one thread.
        let vm = site_with_large_case(unsafe { Engine::builder().single_threaded() }, way);
        vm.call(1, &[OLD]);
        assert_eq!(vm.engine.stats().garbage_bytes, 0, "the miss did not reclaim");
        vm.call_cached(0, OLD);
    });
}

#[test]
fn a_miss_that_leaves_much_garbage_against_a_caller() {
    model::check(|| {
        let vm = site_with_large_case(Engine::builder(), Way::Call);
        let miss = vm.spawn(|vm| vm.look_up(1, &[OLD]));
        vm.call(0, &[OLD]);
        miss.join().unwrap();
    });
}
