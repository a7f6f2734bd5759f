//! Inline slots, and their fallbacks.

use picache::{BuiltCode, Engine, Scope, Site, SiteState, SlotOptions};
use picache_testkit::asm::{ARGUMENTS, Form, NOP, OwnRegisters, RESULT};
use picache_testkit::numbers;
use picache_testkit::port::{Method, Port, Way};
use picache_testkit::rounds::reclaim;
use picache_testkit::world::{SELECTOR, STATES, World};

use super::{ALIGNMENTS, Jit, calling, engines, run, slot_function};

#[test]
fn a_slot_fits_its_site_in_every_state_and_at_every_alignment() {
    for engine in engines() {
        let world = World::on(engine);
        for nops in 0..ALIGNMENTS {
            for state in STATES {
                let site = world.site_for(state);
                let classes = world.warm(&Port::open(&site, Way::Lookup), state);
                let code = slot_function(&site, &calling(), nops);
                let slot = &code.slots()[0];
                assert_eq!(slot.is_armed(), state != SiteState::Unlinked, "{}", site.dump());
                for class in 0..classes.max(1) {
                    assert_eq!(run(&code, world.receiver(class)), class as u64);
                }
                assert!(slot.is_armed(), "{}", site.dump());
                assert_eq!(world.engine.stats().small_slots, 0, "{}", site.dump());
                assert!(!site.dump().contains("thunk"), "{}", site.dump());

                for result in [99, 0] {
                    world.heap.define(0, result);
                    world.family.invalidate(Scope::selector(SELECTOR)).unwrap();
                    assert_eq!(run(&code, world.receiver(0)), result);
                }
            }
        }
    }
}

#[test]
fn a_site_that_no_slot_would_serve_gets_a_plain_call() {
    let world = World::new();
    let site = world.site_for(SiteState::Monomorphic);
    site.lookup(world.key(3));
    // Its action is a call, which these options rule out.
    let code = slot_function(&site, &SlotOptions::new(), 0);
    assert!(code.slots().is_empty());
    assert_eq!(code.return_addresses().count(), 1);
    assert_eq!(run(&code, world.receiver(3)), 3);
}

#[test]
fn fallbacks_can_be_emitted_early_and_each_is_emitted_once() {
    for engine in engines() {
        let family = numbers::adding(&engine, 1).build().unwrap();
        let sites = [0, 1, 2].map(|selector| family.site(selector));
        let mut jit = Jit::new(&engine);
        assert_eq!(jit.builder.fallbacks(jit.asm.offset()).unwrap(), []);
        for site in &sites[..2] {
            jit.slot(site, &calling());
            jit.asm.result_to_argument();
        }
        jit.fallbacks();
        let early_end = jit.asm.offset();
        assert_eq!(jit.builder.fallbacks(early_end).unwrap(), []);
        jit.slot(&sites[2], &SlotOptions::new());
        let code = jit.finish().unwrap();

        assert_eq!([10, 10, 20].map(|key| run(&code, key)), [13, 13, 23]);
        let is_early = |site: &Site| {
            site.return_addresses().iter().all(|it| it.addr() < code.start().addr() + early_end)
        };
        assert_eq!(sites.each_ref().map(is_early), [true, true, false]);
        assert_eq!(engine.stats().links, 3);
    }
}

#[test]
fn early_fallbacks_let_a_function_be_longer_than_a_guard_reaches() {
    let engine = Engine::new().unwrap();
    let site = numbers::adding(&engine, 1).build().unwrap().site(0);
    let build = |is_early| {
        let mut jit = Jit::new(&engine);
        jit.slot(&site, &calling());
        if is_early {
            jit.fallbacks();
        }
        jit.asm.leave();
        jit.asm.nops((1 << 20) / NOP.len());
        jit.finish()
    };
    assert_eq!(build(false).is_err(), cfg!(target_arch = "aarch64"));
    let code = build(true).unwrap();
    assert_eq!([1, 1, 2].map(|key| run(&code, key)), [2, 2, 3]);
}

/// A function whose slot has registers of its own. Its fallback stores through argument 1.
fn with_own_registers(site: &Site, own: &OwnRegisters, nops: usize) -> BuiltCode {
    let mut jit = Jit::new(site.family().engine());
    jit.asm.copy_to_vector(1, ARGUMENTS[1]);
    jit.asm.copy_register(own.arguments[0], ARGUMENTS[0]);
    jit.asm.nops(nops);
    let fallback = jit.builder.label();
    let options = Form::Own(own.clone()).options();
    let slot = jit.builder.slot_with_fallback(site, jit.asm.offset(), &options, fallback);
    jit.asm.bytes(&slot.unwrap());
    let end = jit.asm.label();
    jit.asm.bind(end);
    jit.asm.copy_register(RESULT, own.result);
    jit.asm.leave();

    jit.bind(fallback);
    jit.asm.copy_register(ARGUMENTS[0], own.arguments[0]);
    jit.asm.copy_from_vector(ARGUMENTS[1], 1);
    jit.asm.mark_through(1, 0);
    jit.call(site);
    jit.asm.copy_register(own.result, RESULT);
    jit.asm.jump_to_label(end);
    jit.finish().unwrap()
}

/// Calls a function from [`with_own_registers`], and returns whether its slot served the call.
fn serves(code: &BuiltCode, key: u64) -> bool {
    let mut mark = 0_u64;
    // SAFETY: the family loads nothing, and the fallback stores only to the mark.
    let result = unsafe { code.start().cast::<Method>()(key, &raw mut mark as u64) };
    assert_eq!(result, key + 1);
    mark == 0
}

#[test]
fn a_slot_with_its_own_registers_falls_back_to_a_label() {
    let mut rng = fastrand::Rng::with_seed(1);
    for engine in engines() {
        let family = numbers::adding(&engine, 1).build().unwrap();
        for nops in 0..2 * ALIGNMENTS {
            let site = family.site(0);
            let own = OwnRegisters::choose(|count| rng.usize(..count));
            let code = with_own_registers(&site, &own, nops);
            assert_eq!([1, 1, 2].map(|key| serves(&code, key)), [false, true, false], "{own:?}");
            reclaim(&engine);
            assert_eq!([1, 2].map(|key| serves(&code, key)), [true, true], "{own:?}");
        }
    }
}

#[test]
fn a_slot_that_would_serve_no_call_only_jumps_to_its_label() {
    for engine in engines() {
        let site = numbers::adding(&engine, 1).build().unwrap().site(0);
        site.set_counting(true);
        site.lookup(1);
        for nops in 0..ALIGNMENTS {
            let code = with_own_registers(&site, &OwnRegisters::choose(|_| 0), nops);
            assert_eq!([1, 1].map(|key| serves(&code, key)), [false, false]);
        }
    }
}
