//! Families that come and go (rule `retiring-families`).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use picache::{Action, Engine, Error, Family, Key, Program, Scope, SiteOptions, Value};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::grid::reclaim;
use picache_testkit::port::{Port, Way};

use crate::heap::heap_bytes;
use crate::process::{Child, isolated};

fn keyed_by(engine: &Engine, argument: usize) -> Family {
    engine.family(Key::arg(argument), |miss| Action::constant(miss.key() + 1)).build().unwrap()
}

fn call(port: &Port<'_>, first: u64, second: u64) -> u64 {
    // SAFETY: the key is an argument, and every action is a constant.
    unsafe { port.call(first, second) }
}

#[track_caller]
fn retire(family: Family) {
    // SAFETY: these tests retire a family on the only thread that calls through it, between calls.
    unsafe { family.retire() }.unwrap();
}

#[track_caller]
fn refused(family: Family) -> Family {
    // SAFETY: as in `retire`.
    let refused = unsafe { family.retire() }.unwrap_err();
    assert!(matches!(refused.error, Error::FamilyInUse { .. }), "{refused}");
    refused.family
}

/// Gives a family shards, tables, miss entries, thunks, a handler and stubs, and retires it.
fn one_realm(engine: &Engine) {
    let family = keyed_by(engine, 0);
    family.handler(&Program::new().returns(Value::arg(0).load64(0))).unwrap();
    for way in Way::ALL {
        let site = family.site_with(way as u64, SiteOptions::new().limit(2)).unwrap();
        let port = Port::open(&site, way);
        (0..6).for_each(|key| assert_eq!(call(&port, key, 0), key + 1));
    }
    retire(family);
}

#[test]
fn all_of_its_memory_comes_back_and_its_counts_stay() {
    isolated(|| {
        let engine = Engine::new().unwrap();
        let heap_after = |realms| {
            for _ in 0..realms {
                one_realm(&engine);
                let misses = engine.stats().misses;
                reclaim(&engine);
                let stats = engine.stats();
                assert_eq!((stats.stub_bytes, stats.garbage_bytes), (0, 0));
                assert_eq!((stats.hashed_answers, stats.misses), (0, misses));
            }
            (heap_bytes(), engine.stats().committed_bytes)
        };
        let (warm, later) = (heap_after(50), heap_after(200));
        assert!(later.0 < warm.0 + 8192 && later.1 == warm.1, "{warm:?}, and then {later:?}");
    });
}

#[test]
fn the_limit_is_on_live_families() {
    let engine = Engine::for_lookups().unwrap();
    let mut all = Vec::from_iter((0..u16::MAX).map(|_| keyed_by(&engine, 0)));
    let another = || engine.family(Key::arg(0), |_| Action::constant(0)).build();
    assert!(matches!(another(), Err(Error::OutOfRange { .. })));
    all.drain(100..400).for_each(retire);
    reclaim(&engine);
    all.extend((0..300).map(|_| another().unwrap()));
    assert!(matches!(another(), Err(Error::OutOfRange { .. })));
}

#[test]
fn it_is_refused_while_anything_holds_the_family() {
    let engine = Engine::new().unwrap();
    let family = keyed_by(&engine, 0);
    let clone = family.clone();
    let family = refused(family);
    drop(clone);

    let mut from_a_miss = None;
    family.lookup_with(0, 0, |miss| {
        from_a_miss = Some(miss.family());
        Action::constant(1)
    });
    let family = refused(family);
    drop(from_a_miss);

    let (site, forwarder) = (family.site(0), Forwarder::aligned());
    let family = refused(family);
    let code = asm::install(&engine, &forwarder.bytes).unwrap();
    let attachment = site.attach(&code, forwarder.branch).unwrap();
    drop(site);
    let family = refused(family);
    drop(code);
    let family = refused(family);
    drop(attachment);
    assert_eq!(family.lookup(0, 4), Action::constant(5));
    retire(family);
}

#[test]
fn the_resolver_is_dropped_at_once_and_may_use_the_engine() {
    struct Busy(Engine, Arc<AtomicBool>);
    impl Drop for Busy {
        fn drop(&mut self) {
            reclaim(&self.0);
            one_realm(&self.0);
            self.1.store(true, Ordering::Relaxed);
        }
    }
    let (engine, is_dropped) = (Engine::new().unwrap(), Arc::default());
    let busy = Busy(engine.clone(), Arc::clone(&is_dropped));
    let family = engine.family(Key::arg(0), move |_| Action::constant((&raw const busy) as u64));
    retire(family.build().unwrap());
    assert!(is_dropped.load(Ordering::Relaxed));
}

#[test]
fn a_later_family_inherits_no_stub() {
    for (way, is_early) in Way::MACHINE.into_iter().flat_map(|way| [(way, true), (way, false)]) {
        let engine = Engine::new().unwrap();
        let (old, early) = (keyed_by(&engine, 0), engine.epoch().unwrap());
        assert_eq!(call(&Port::open(&old.site(0), way), 3, 0), 4);
        retire(old);
        // SAFETY: this is the only thread, and it is in no call.
        unsafe { engine.reclaim(if is_early { early } else { engine.epoch().unwrap() }) }.unwrap();

        let site = keyed_by(&engine, 1).site(0);
        let port = Port::open(&site, way);
        assert_eq!([call(&port, 0, 3), call(&port, 3, 8)], [4, 9], "{way:?}");
    }
}

#[test]
fn a_watch_outlives_a_family_and_leaves_the_next_alone() {
    let engine = Engine::new().unwrap();
    let (old, stale, fresh) = (keyed_by(&engine, 0), engine.watch(0), engine.watch(1));
    stale.add_token(&old, 5).unwrap();
    retire(old);
    reclaim(&engine);
    let new = keyed_by(&engine, 0);
    fresh.add_token(&new, 5).unwrap();
    assert!(!stale.has_fired());
    drop(stale);
    new.invalidate(Scope::token(5)).unwrap();
    assert!(fresh.has_fired());
}

#[test]
fn forks_and_stats_go_on_while_families_come_and_go() {
    isolated(|| {
        let (engine, is_done) = (Engine::new().unwrap(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    one_realm(&engine);
                    reclaim(&engine);
                }
            });
            let totals = Vec::from_iter((0..20).map(|_| {
                let child = Child::start(|| {
                    one_realm(&engine);
                    reclaim(&engine);
                });
                (child.wait().success(), engine.stats().misses)
            }));
            is_done.store(true, Ordering::Relaxed);
            assert!(totals.iter().all(|it| it.0) && totals.is_sorted(), "{totals:?}");
        });
    });
}

#[test]
fn a_freed_familys_entry_is_not_a_stub() {
    let engine = Engine::new().unwrap();
    let family = engine.family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
    let entry = family.site(1).entry().unwrap().addr();
    assert!(engine.is_stub(entry));
    // SAFETY: no call has been made through it.
    unsafe { family.retire() }.unwrap();
    reclaim(&engine);
    assert!(!engine.is_stub(entry));
}

#[test]
fn a_family_takes_its_names_with_it() {
    for engine in [Engine::new(), Engine::for_lookups()].map(Result::unwrap) {
        for _the_same_id in 0..2 {
            let family = keyed_by(&engine, 0);
            assert!(!family.site(7).dump().contains("area"));
            family.name_selector(7, "area").unwrap();
            assert!(family.site(7).dump().contains("area"));
            retire(family);
            reclaim(&engine);
        }
    }
}
