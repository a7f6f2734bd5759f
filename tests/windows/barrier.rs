//! `FlushProcessWriteBuffers` is called where the protocol says. Under Wine it does nothing, so the
//! calls are all that can be checked.

use std::cell::RefCell;
use std::rc::Rc;

use picache::{Action, Engine, Key, Program, Scope, SiteState};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::block::Memory;
use picache_testkit::gates::{Gated, Inlined, SETTINGS};
use picache_testkit::grid::{Grid, OWN_WAYS, before_each_miss, reclaim, redefine};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{SELECTOR, Stage, World};

use crate::imports::{Call, calls_during, with_policy};

const BARRIER: [Call; 1] = [Call::Barrier];

/// Asserts that `change` alters the `len` bytes at `code`, and does so before its one barrier.
#[track_caller]
fn assert_barrier_follows_edit(code: *const u8, len: usize, change: impl FnOnce()) {
    // SAFETY: each test keeps its code mapped, and no other thread patches it.
    let read = move || unsafe { std::slice::from_raw_parts(code, len) }.to_vec();
    let (before, at_barriers) = (read(), Rc::new(RefCell::new(Vec::new())));
    let seen = Rc::clone(&at_barriers);
    let record = move |call| {
        seen.borrow_mut().extend((call == Call::Barrier).then(read));
        None
    };
    with_policy(record, change);
    assert_ne!(read(), before);
    assert_eq!(at_barriers.take(), [read()]);
}

#[test]
fn rule_3_a_miss_makes_no_system_call_but_to_flush() {
    before_each_miss(&Way::ALL, |world, site, approach, class| {
        let (port, resolutions) = (approach.open(&site), world.resolutions());
        assert_eq!(calls_during(|| _ = world.call(&port, class)), []);
        assert_eq!(world.resolutions(), resolutions + 1);
    });
}

#[test]
fn rule_5_code_is_covered_before_its_pointer_is_given_out() {
    let world = World::new();
    let [first, second] = [1, 2].map(|selector| world.family.site(selector));
    assert_eq!(calls_during(|| _ = first.entry().unwrap()), BARRIER);
    assert_eq!(calls_during(|| _ = second.entry().unwrap()), [], "thunks come in batches");
    let program = Program::new().returns(5);
    assert_eq!(calls_during(|| _ = world.family.handler(&program).unwrap()), BARRIER);

    let mut code = world.engine.allocate(16).unwrap();
    code.write(0, &asm::returning(5)).unwrap();
    assert_eq!(calls_during(|| _ = code.publish().unwrap()), BARRIER);
    // SAFETY: the range is mapped.
    let publish = || unsafe { world.engine.publish(code.start().as_ptr(), 16) }.unwrap();
    assert_eq!(calls_during(publish), BARRIER);
}

#[test]
fn rule_6_an_invalidation_patches_and_then_waits() {
    let len = Forwarder::aligned().bytes.len();
    for way in [Way::Attached, Way::Foreign] {
        let states = [SiteState::Monomorphic, SiteState::Polymorphic, SiteState::Bound];
        for stage in states.map(Stage::hot).into_iter().chain([Stage::COLD]) {
            let world = World::new();
            let site = world.site_for(stage.state);
            let port = Port::open(&site, way);
            world.warm_to(&port, stage);
            let invalidate = || redefine(&world, 100).unwrap();
            assert_barrier_follows_edit(port.function.unwrap().as_ptr(), len, invalidate);
            assert_eq!(calls_during(invalidate), [], "a finished barrier covers every edit");
        }
    }
}

#[test]
fn rule_7_removing_a_key_from_a_table_is_an_edit() {
    let world = World::new();
    let site = world.site_for(SiteState::Hashed);
    let port = Port::open(&site, Way::Attached);
    world.warm(&port, SiteState::Hashed);
    reclaim(&world.engine);
    let invalidate = || _ = world.family.invalidate(Scope::key(world.key(5))).unwrap();
    assert_eq!(calls_during(invalidate), BARRIER);
}

#[test]
fn rule_8_an_epoch_covers_what_was_unlinked() {
    let world = World::new();
    let site = world.site_for(SiteState::Polymorphic);
    let port = Port::open(&site, Way::Attached);
    world.warm(&port, SiteState::Polymorphic);
    assert_eq!(calls_during(|| drop(world.engine.epoch().unwrap())), BARRIER);
}

#[test]
fn rules_11_and_12_gates_close_before_the_barrier() {
    let engine = Engine::new().unwrap();
    let family = engine.family(Key::arg(0), |_| Action::constant(5)).build().unwrap();
    let invalidate = |scope| _ = family.invalidate(scope).unwrap();
    for setting in SETTINGS {
        let site = family.site(SELECTOR);
        let inlined = Inlined::new(&site, 48, setting);
        // SAFETY: nothing is loaded.
        assert!(unsafe { inlined.call(1, 0) } == 5 && inlined.is_armed());
        let gate = inlined.start.as_ptr().wrapping_add(inlined.layout.slot.start);
        assert_barrier_follows_edit(gate, 4, || invalidate(Scope::selector(SELECTOR)));
    }
    for memory in [Memory::Ours, Memory::Foreign] {
        let watch = engine.watch(0);
        watch.add_token(&family, 9).unwrap();
        let gated = Gated::new(&engine, &watch, memory);
        let gate = gated.start.as_ptr().wrapping_add(gated.layout.gate);
        assert_barrier_follows_edit(gate, 4, || invalidate(Scope::token(9)));
    }
}

#[test]
fn a_single_threaded_engine_has_none() {
    let calls = calls_during(|| {
        // SAFETY: only this thread uses the engine.
        let world = World::on(unsafe { Engine::builder().single_threaded() }.build().unwrap());
        Grid::with(&world, &OWN_WAYS, |grid| {
            grid.relink(100);
            reclaim(&world.engine);
        });
    });
    assert!(!calls.is_empty() && !calls.contains(&Call::Barrier), "{calls:?}");
}
