//! Which addresses are generated code, so that a wild jump is not taken for a null receiver.

use std::collections::BTreeSet;

use picache::{Action, Code, Engine, Key, Scope, SiteState};
use picache_testkit::asm;
use picache_testkit::port::{Port, Way, heat};
use picache_testkit::world::{Stage, World};

fn reclaim(engine: &Engine) {
    // SAFETY: no call is under way.
    unsafe { engine.reclaim(engine.epoch().unwrap()) }.unwrap();
}

/// Those in the pages around an engine's first block, used or not.
fn generated(engine: &Engine, first: &Code) -> BTreeSet<usize> {
    let start = first.start().addr() - 32;
    (start..start + (128 << 10)).filter(|&pc| engine.is_stub(pc)).collect()
}

#[test]
fn free_space_and_the_vms_code_are_not() {
    let engine = Engine::new().unwrap();
    let first = engine.allocate(100).unwrap();
    let others = [engine.allocate_packed(5000).unwrap(), engine.allocate(2 << 20).unwrap()];
    assert_eq!(generated(&engine, &first), [].into());
    drop(others);
    reclaim(&engine);
    assert_eq!(generated(&engine, &first), [].into());
    for pc in [1 << 20, 20 << 20].map(|offset| first.start().addr() + offset) {
        // SAFETY: with no stub there, the other registers are not looked at.
        assert!(unsafe { engine.faulting_caller(pc, 0, 0) }.is_none());
    }
}

#[test]
fn a_stub_is_until_it_is_reclaimed_and_the_rest_of_its_run_is_not() {
    let world = World::new();
    let (engine, first) = (&world.engine, world.engine.allocate(1).unwrap());
    let site = world.site_for(SiteState::Polymorphic);
    let port = Port::open(&site, Way::Entry);
    // The cold stub lasts as long as its family, like the entry.
    world.warm_to(&port, Stage::COLD);
    site.reset().unwrap();
    reclaim(engine);
    let lasting = generated(engine, &first);
    assert!(lasting.contains(&site.entry().unwrap().addr()));
    let before = engine.stats().stub_bytes;
    for class in 0..4 {
        world.call(&port, class);
        heat(|| world.call(&port, class));
        let dump = site.dump();
        let digits = dump.split_once("stub at 0x").unwrap().1;
        let digits = digits.split(|c: char| !c.is_ascii_hexdigit()).next().unwrap();
        assert!(engine.is_stub(usize::from_str_radix(digits, 16).unwrap()));
        let added = generated(engine, &first).len() - lasting.len();
        assert!(added as u64 <= engine.stats().stub_bytes - before);
    }
    let linked = generated(engine, &first);
    world.family.invalidate(Scope::all()).unwrap();
    assert_eq!(generated(engine, &first), linked, "a thread may still be in one");
    reclaim(engine);
    assert_eq!(generated(engine, &first), lasting);
}

#[test]
fn a_prefix_is_only_while_it_has_a_guard() {
    for allocate in [Engine::allocate, Engine::allocate_packed] {
        for callee_goes_first in [false, true] {
            let engine = Engine::new().unwrap();
            let first = engine.allocate(1).unwrap();
            let mut callee = allocate(&engine, 64).unwrap();
            callee.write(0, &asm::returning(5)).unwrap();
            let start = callee.publish().unwrap();
            let family = engine.family(Key::arg(0).load32(0), move |_| Action::call(start));
            let site = family.build().unwrap().site(0);
            let port = Port::open(&site, Way::Attached);
            let lasting = generated(&engine, &first);
            assert!(!lasting.contains(&(start.addr() - 1)));

            // SAFETY: the object has a key.
            assert_eq!(unsafe { port.call([1_u32].as_ptr() as u64, 0) }, 5);
            let guard = &generated(&engine, &first) - &lasting;
            if site.dump().contains("falling through") {
                assert!(guard.iter().copied().eq(start.addr() - guard.len()..start.addr()));
            }
            assert!(!guard.is_empty());
            if callee_goes_first {
                drop(callee);
                reclaim(&engine);
                assert_eq!(&generated(&engine, &first) - &lasting, guard);
            }
            site.reset().unwrap();
            reclaim(&engine);
            assert_eq!(generated(&engine, &first), lasting);
        }
    }
}
