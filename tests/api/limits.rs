//! What is bounded in a VM that runs for long.

use picache::{Action, Engine, Error, Key, Scope, SiteOptions};
use picache_testkit::port::{Port, Way};

#[test]
fn full_hashed_tables_cache_no_more_until_there_is_room() {
    for way in Way::ALL {
        let engine = Engine::new().unwrap();
        let family = engine.family(Key::arg(0), |miss| Action::constant(miss.key() + 1));
        let family = family.hashed_limit(10).build().unwrap();
        let site = family.site_with(0, SiteOptions::new().limit(1)).unwrap();
        let port = Port::open(&site, way);
        // SAFETY: the key is the argument, and every action is a constant.
        let call = |key| assert_eq!(unsafe { port.call(key, 0) }, key + 1);
        (0..50).chain(0..50).for_each(call);
        assert_eq!(family.lookup(1, 7), Action::constant(8));
        assert_eq!(engine.stats().hashed_answers, 10, "{way:?}");

        family.invalidate(Scope::key(5)).unwrap();
        let misses = engine.stats().misses;
        [40, 40, 40].into_iter().for_each(call);
        assert_eq!(engine.stats().misses, misses + 1, "{way:?}");
    }
}

#[test]
fn an_impossible_hashed_limit_is_refused() {
    for limit in [0, (1 << 28) + 1] {
        let family = Engine::new().unwrap().family(Key::arg(0), |_| Action::constant(0));
        assert!(matches!(family.hashed_limit(limit).build(), Err(Error::OutOfRange { .. })));
    }
}

#[test]
#[cfg(machine_code)]
fn a_detached_call_is_garbage_until_it_is_reclaimed() {
    let engine = Engine::new().unwrap();
    let family = engine.family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
    // The call is never made, and is not in the engine's memory, so it leaves nothing else.
    drop(Port::open(&family.site(0), Way::Foreign));
    assert!(engine.stats().garbage_bytes > 0);
    // SAFETY: there is no other thread, and this one is in no call.
    unsafe { engine.reclaim(engine.epoch().unwrap()) }.unwrap();
    assert_eq!(engine.stats().garbage_bytes, 0);
}
