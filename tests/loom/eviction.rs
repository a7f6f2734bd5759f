//! Answers that a table hides, shows again and evicts (rule `eviction`). Under loom an answer is
//! hidden after one reclaim, and evicted after another.

use std::sync::Arc;

use picache::{Action, Engine, Scope, SiteOptions, model};

use crate::vm::{NEW, OLD, SELECTOR, Vm, Way};

/// The class whose answer is the table's oldest.
const OLDEST: u64 = 1;
/// The reclaims after which the next epoch hides the answers.
const ROUNDS_TO_HIDE: usize = 1;
/// The reclaims after which the next epoch evicts them.
pub const ROUNDS_TO_EVICT: usize = 2;

/// Dispatches on a class, and checks that it gets one of these versions of its method.
type Dispatch = fn(&Vm, u64, &[usize]);

/// Runs `model` once for each form of the table: that which stubs read, and that which lookups do.
fn check_each_form(model: fn(Dispatch)) {
    for dispatch in [Vm::call, Vm::look_up] {
        model::check(move || model(dispatch));
    }
}

/// A megamorphic site, whose table is full with the answers for classes 1 and 0.
fn megamorphic_site() -> Arc<Vm> {
    let engine = Engine::new().unwrap();
    let options = SiteOptions::new().limit(1);
    Vm::in_engine(engine, |family| family.hashed_limit(2), Way::Call, options, &[0, OLDEST, 0])
}

/// Asks for the oldest answer's class under another selector. A full table takes that answer the
/// second time, and evicts the oldest.
fn ask_for_newcomer(vm: &Vm) {
    vm.family.lookup_with(SELECTOR + 1, OLDEST, |_| Action::constant(0));
}

#[test]
fn hiding_against_a_reader() {
    check_each_form(|dispatch| {
        let vm = megamorphic_site();
        vm.pass_rounds(ROUNDS_TO_HIDE);
        let misses = vm.engine.stats().misses;
        let reader = vm.spawn(move |vm| vm.between_safepoints(|| dispatch(vm, OLDEST, &[OLD])));
        vm.reclaim(|| ());
        reader.join().unwrap();
        assert_eq!(vm.site.peek(0), None, "the other answer was not hidden");
        assert_eq!(vm.engine.stats().misses, misses, "the resolver was asked for a hidden answer");
    });
}

/// The reader either shows the answer just in time, or has it resolved again.
#[test]
fn evicting_a_hidden_answer_against_a_reader() {
    check_each_form(|dispatch| {
        let vm = megamorphic_site();
        vm.pass_rounds(ROUNDS_TO_EVICT);
        let misses = vm.engine.stats().misses;
        let reader = vm.spawn(move |vm| dispatch(vm, OLDEST, &[OLD]));
        vm.settle();
        reader.join().unwrap();
        let stats = vm.engine.stats();
        assert_eq!((stats.hashed_answers, stats.evictions), (1, 1 + stats.misses - misses));
    });
}

/// The newcomer has the same key, so a reader would not notice if it took the evicted one's memory.
#[test]
fn evicting_from_a_full_table_against_a_reader() {
    check_each_form(|dispatch| {
        let vm = megamorphic_site();
        ask_for_newcomer(&vm);
        let reader = vm.spawn(move |vm| dispatch(vm, OLDEST, &[OLD]));
        ask_for_newcomer(&vm);
        reader.join().unwrap();
        assert_eq!(vm.engine.stats().evictions, 1);
    });
}

/// The invalidation may find nothing, and must still be complete when it returns.
#[test]
fn evicting_against_invalidate() {
    check_each_form(|dispatch| {
        let vm = megamorphic_site();
        ask_for_newcomer(&vm);
        let evictor = vm.spawn(ask_for_newcomer);
        vm.redefine();
        vm.invalidate(OLDEST);
        dispatch(&vm, OLDEST, &[NEW]);
        evictor.join().unwrap();
    });
}

/// A sweep finds a pair through its table, and a key through the index.
#[test]
fn showing_a_hidden_answer_against_invalidate() {
    fn race(dispatch: Dispatch, scope: Scope<'_>) {
        let vm = megamorphic_site();
        vm.pass_rounds(ROUNDS_TO_HIDE + 1);
        assert_eq!((vm.site.peek(OLDEST), vm.engine.stats().hashed_answers), (None, 2));
        let reader = vm.spawn(|vm| vm.look_up(OLDEST, &[OLD, NEW]));
        vm.redefine();
        vm.family.invalidate(scope).unwrap();
        reader.join().unwrap();
        dispatch(&vm, OLDEST, &[NEW]);
    }
    check_each_form(|dispatch| race(dispatch, Scope::key(OLDEST)));
    check_each_form(|dispatch| race(dispatch, Scope::pair(SELECTOR, OLDEST)));
}
