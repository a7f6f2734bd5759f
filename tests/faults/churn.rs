//! Memory under endless churn: it levels off if the VM reclaims, and is bounded if it never does.

use picache::{Action, Engine, Error, Family, Key, Scope, SiteOptions};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::grid::{Grid, reclaim};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::World;

use crate::heap::heap_bytes;
use crate::process::{isolated, mappings};

/// Every key is a class of its own, whose method returns the key plus the selector.
fn endless_classes(engine: &Engine) -> Family {
    let resolver = |miss: &mut picache::Miss<'_>| {
        Action::constant(miss.key() + miss.selector()).depends_on(miss.key())
    };
    engine.family(Key::arg(0), resolver).build().unwrap()
}

#[track_caller]
fn call(port: &Port<'_>, selector: u64, key: u64) {
    // SAFETY: the key is the argument, and every action is a constant.
    assert_eq!(unsafe { port.call(key, 0) }, key + selector);
}

/// Uses a selector, classes, a site, a way in and a block of code that were never seen before.
fn churn_once(family: &Family, round: u64) {
    let (selector, first_key) = (round, round * 16);
    let options = SiteOptions::new().limit(2).counting(round.is_multiple_of(2));
    let site = family.site_with(selector, options).unwrap();
    let way = Way::ALL[round as usize % Way::ALL.len()];
    let port = Port::try_open(&site, way).unwrap_or_else(|error| {
        assert!(matches!(error, Error::BudgetExhausted { .. }), "{error}");
        Port::open(&site, Way::Lookup)
    });
    let _method = family.engine().allocate(1 + round as usize % 5 * 100);
    let keys = first_key..first_key + 1 + round % 5;
    keys.clone().chain(keys.clone()).for_each(|key| call(&port, selector, key));
    site.reorder();
    site.set_counting(round.is_multiple_of(3));
    assert_eq!(family.lookup(selector, first_key), Action::constant(first_key + selector));
    let mut batch = family.engine().batch();
    for key in keys {
        let scope = [Scope::key(key), Scope::token(key), Scope::selector(selector)];
        batch.invalidate(family, scope[round as usize % 3].clone()).unwrap();
    }
    batch.finish().unwrap();
}

#[test]
fn memory_levels_off_when_the_vm_reclaims() {
    // Every mix of options comes up in this many rounds.
    const PERIOD: u64 = 210;
    isolated(|| {
        let engine = Engine::new().unwrap();
        let family = endless_classes(&engine);
        let usage_after = |periods: std::ops::Range<u64>| {
            for round in periods.start * PERIOD..periods.end * PERIOD {
                churn_once(&family, round);
                if round % 30 == 29 {
                    reclaim(&engine);
                }
            }
            // The allocator's own mappings are private, and come and go.
            let mapped = mappings().iter().filter(|region| region.is_shared()).count();
            let stats = engine.stats();
            (heap_bytes(), stats.committed_bytes, (stats.stub_bytes, mapped))
        };
        let [early, middle, late] = [0..2, 2..6, 6..10].map(usage_after);
        // Less than the smallest allocation for each round.
        assert!(late.0 - early.0 < 8 * PERIOD as isize * 4, "{early:?}, then {late:?}");
        assert_eq!(late.2, early.2);
        // Pages are a high-water mark, which the shifting of holes may yet raise once.
        assert!(middle.1 == early.1 || late.1 == middle.1, "{early:?}, {middle:?}, {late:?}");
        let stats = engine.stats();
        assert_eq!((stats.garbage_bytes, stats.code_bytes, stats.hashed_answers), (0, 0, 0));
    });
}

#[test]
fn memory_is_bounded_when_the_vm_never_reclaims() {
    const BUDGET: usize = 64 << 10;
    const GARBAGE_LIMIT: u64 = 1 << 20;
    isolated(|| {
        let engine = Engine::builder().budget(BUDGET).build().unwrap();
        let family = endless_classes(&engine);
        let forwarder = Forwarder::aligned();
        let code = asm::install(&engine, &forwarder.bytes).unwrap();
        let old =
            family.site_with(u64::MAX / 2, SiteOptions::new().limit(16).counting(true)).unwrap();
        drop(old.attach(&code, forwarder.branch).unwrap());
        let counted = Port::open(&old, Way::Entry);
        (0..16).for_each(|key| call(&counted, u64::MAX / 2, key));
        let moving = engine.family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
        let moved = moving.site(0);
        assert_eq!([moved.lookup(0), moving.lookup(0, 0)], [Action::constant(0); 2]);

        let mut rounds = 0..;
        while engine.stats().garbage_bytes <= GARBAGE_LIMIT {
            churn_once(&family, rounds.next().unwrap());
        }
        // Each dropped entry is a little garbage, and how many are ready made depends on the arenas.
        while family.site(0).entry().is_ok() {}
        let mut random = fastrand::Rng::with_seed(1);
        let churns: [(&str, &mut dyn FnMut(u64)); 4] = [
            ("sites", &mut |_| churn_once(&family, rounds.next().unwrap())),
            ("attaching", &mut |_| drop(old.attach(&code, forwarder.branch).unwrap())),
            ("replacing", &mut |n| {
                moving.replace(Action::constant(n), Action::constant(n + 1)).unwrap();
            }),
            ("reordering", &mut |_| {
                (0..4).for_each(|_| call(&counted, u64::MAX / 2, random.u64(0..16)));
                old.reorder();
            }),
        ];
        let mut growing = Vec::new();
        for (name, churn) in churns {
            (0..400).for_each(&mut *churn);
            let before = (heap_bytes(), engine.stats().garbage_bytes);
            (400..800).for_each(churn);
            let growth = (heap_bytes() - before.0, engine.stats().garbage_bytes - before.1);
            growing.extend((growth.0 > 1024 || growth.1 > 1024).then_some((name, growth)));
        }
        assert_eq!(growing, []);
        assert!(engine.stats().committed_bytes <= BUDGET as u64);

        reclaim(&engine);
        let site = family.site(1);
        let stubs = engine.stats().stubs;
        call(&Port::open(&site, Way::Entry), 1, 1);
        assert_eq!(engine.stats().stubs, stubs + 1, "sites link again");
    });
}

#[test]
fn dropped_engines_leave_nothing_behind() {
    isolated(|| {
        let live_and_die = || {
            for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
                let world = World::on(builder.build().unwrap());
                Grid::with(&world, &Way::ALL, |grid| grid.relink(100));
            }
            let mapped: usize = mappings().iter().map(|region| region.len()).sum();
            (heap_bytes(), mapped, std::fs::read_dir("/proc/self/fd").unwrap().count())
        };
        let first = live_and_die();
        assert!(!mappings().iter().any(|region| region.is_shared()));
        assert_eq!([(); 3].map(|()| live_and_die()), [first; 3]);
    });
}
