//! Redefinition never leaves a site on the old method.

use std::sync::{Arc, Barrier};

use picache::{Action, Case, Cause, Engine, Key, Report, Scope, Site, SiteOptions, SiteState};
#[cfg(machine_code)]
use picache_testkit::asm;
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{self, CLASSES, SELECTOR, World};

use crate::{MEGAMORPHIC, in_every_state};

const TOKEN: u64 = 0x70;
const CAUSES: [Cause; 8] = [
    Cause::All,
    Cause::Key,
    Cause::Selector,
    Cause::Pair,
    Cause::Target,
    Cause::Token,
    Cause::Site,
    Cause::Matching,
];

/// Invalidates the answer for `key`, which depends on `TOKEN`, by the given kind of scope.
fn invalidate(site: &Site, key: u64, cause: Cause) -> Report {
    let predicate = |case: &Case| case.key == key;
    let scope = match cause {
        Cause::All => Scope::all(),
        Cause::Key => Scope::key(key),
        Cause::Selector => Scope::selector(SELECTOR),
        Cause::Pair => Scope::pair(SELECTOR, key),
        Cause::Target => Scope::target(world::run as *const ()),
        Cause::Token => Scope::token(TOKEN),
        Cause::Site => Scope::site(site),
        _ => Scope::matching(&predicate),
    };
    site.family().invalidate(scope).unwrap()
}

#[test]
fn every_scope_removes_the_old_method() {
    in_every_state(&Way::ALL, |world, port, state, _| {
        world.intercept(|_, action| action.depends_on(1).depends_on(TOKEN));
        for (round, cause) in (1..).zip(CAUSES) {
            port.site.reset().unwrap();
            world.family.invalidate(Scope::all()).unwrap();
            port.site.set_counting(round % 2 == 0);
            let classes = world.warm(port, state);
            // The first class is a case of the site, and the last may be in the hashed table only.
            for class in [0, classes.saturating_sub(1)] {
                let had_case =
                    port.site.profile().cases.iter().any(|case| case.key == world.key(class));
                let before = world.engine.stats().invalidations(cause);
                world.heap.define(class, round * 100 + class as u64);
                let report = invalidate(port.site, world.key(class), cause);
                assert!(
                    !had_case
                        || report.sites.iter().map(|affected| affected.site).eq([port.site.id()])
                );
                assert_eq!(world.engine.stats().invalidations(cause), before + 1);
                assert_eq!(
                    [(); 2].map(|()| world.call(port, class)),
                    [round * 100 + class as u64; 2],
                    "{cause:?}"
                );
            }
        }
    });
}

#[test]
fn a_narrow_scope_leaves_other_answers_alone() {
    in_every_state(&Way::ALL, |world, port, state, classes| {
        let (profile, resolutions) = (port.site.profile(), world.resolutions());
        let (patches, other) = (world.engine.stats().patches, world.family.site(SELECTOR + 1));
        let unrelated = [
            Scope::key(world.key(20)),
            Scope::selector(SELECTOR + 1),
            Scope::pair(SELECTOR + 1, world.key(0)),
            Scope::target(std::ptr::null::<u8>()),
            Scope::token(0),
            Scope::site(&other),
            Scope::matching(&|_| false),
        ];
        for scope in unrelated {
            assert_eq!(world.family.invalidate(scope.clone()).unwrap().sites, [], "{scope:?}");
        }
        assert_eq!((port.site.profile(), world.engine.stats().patches), (profile, patches));
        if classes > 1 {
            world.family.invalidate(Scope::key(world.key(0))).unwrap();
            (1..classes).for_each(|class| assert_eq!(world.call(port, class), class as u64));
            assert_eq!(world.resolutions(), resolutions);
            assert_eq!(
                world.engine.stats().patches == patches,
                state.is_megamorphic() || port.function.is_none()
            );
        }
    });
}

#[test]
fn replacing_overriding_and_defining_a_missing_method() {
    // Classes 1 to 5 inherit from class 0, and their answers depend on each class searched.
    in_every_state(&Way::ALL, |world, port, state, _| {
        const MISSING: u64 = 404;
        let parent = world.key(0);
        world.intercept(move |miss, action| action.depends_on(miss.key()).depends_on(parent));
        let inherit = |result| (0..6).for_each(|class| world.heap.define(class, result));
        let run = || (0..6).rev().map(|class| world.call(port, class)).collect::<Vec<_>>();
        inherit(MISSING);
        world.family.invalidate(Scope::all()).unwrap();
        assert_eq!(run(), [MISSING; 6]);
        for result in [1, 2] {
            inherit(result);
            world.family.invalidate(Scope::token(parent)).unwrap();
            assert_eq!(run(), [result; 6]);
        }
        world.heap.define(5, 3);
        world.family.invalidate(Scope::token(world.key(5))).unwrap();
        assert_eq!(run(), if state == SiteState::Bound { [3; 6] } else { [3, 2, 2, 2, 2, 2] });
    });
}

/// Readies `class` to miss, whatever the state.
fn unknown_class(world: &World, port: &Port<'_>, state: SiteState) -> usize {
    if state == SiteState::Bound {
        port.site.reset().unwrap();
    }
    world.heap.hide_from_tables(20);
    20
}

#[test]
fn an_answer_that_its_own_resolver_invalidates_serves_one_call() {
    in_every_state(&Way::ALL, |world, port, state, _| {
        let (class, heap) = (unknown_class(world, port, state), Arc::downgrade(&world.heap));
        world.intercept(move |miss, old| {
            let heap = heap.upgrade().unwrap();
            heap.define(class, 999);
            heap.hide_from_tables(class);
            miss.family().invalidate(Scope::pair(miss.selector(), miss.key())).unwrap();
            old
        });
        assert_eq!(world.call(port, class), class as u64);
        world.intercept(|_, action| action);
        assert_eq!((world.call(port, class), world.engine.stats().overtaken), (999, 1));
    });
}

#[test]
fn an_answer_overtaken_by_another_thread_is_kept_nowhere() {
    for cause in CAUSES {
        in_every_state(&Way::USUAL, |world, port, state, _| {
            let class = unknown_class(world, port, state);
            let gate = Arc::new(Barrier::new(2));
            let held = Arc::clone(&gate);
            world
                .intercept(move |_, action| (held.wait(), held.wait(), action.depends_on(TOKEN)).2);
            std::thread::scope(|scope| {
                scope.spawn(|| world.call(port, class));
                gate.wait();
                world.heap.define(class, 999);
                world.heap.hide_from_tables(class);
                invalidate(port.site, world.key(class), cause);
                gate.wait();
            });
            world.family.visit(|case| assert_ne!(case.key, world.key(class), "{cause:?}"));
            world.intercept(|_, action| action);
            assert_eq!(world.call(port, class), 999);
        });
    }
}

#[test]
fn unrelated_invalidations_do_not_overtake_an_answer_until_too_many_to_remember() {
    for (invalidations, cached) in [(200, 1), (300, 0)] {
        let world = World::new();
        world.intercept(move |miss, action| {
            (0..invalidations)
                .for_each(|token| drop(miss.family().invalidate(Scope::token(token))));
            action
        });
        let site = world.family.site(SELECTOR);
        site.lookup(world.key(0));
        assert_eq!(site.profile().cases.len(), cached);
    }
}

#[test]
fn churn_costs_unrelated_sites_nothing_and_related_ones_stop_relinking() {
    let world = World::new();
    let sites: Vec<_> = (0..10_000).map(|_| world.family.site(SELECTOR)).collect();
    let ways = Way::USUAL.into_iter();
    #[cfg(machine_code)]
    let ways = ways.chain([Way::Tail]);
    let ports: Vec<_> =
        sites.iter().zip(ways.cycle()).map(|(site, way)| Port::open(site, way)).collect();
    let call_all =
        |expected| ports.iter().for_each(|port| assert_eq!(world.call(port, 0), expected));
    call_all(0);
    let hot = world.engine.stats();
    for (round, port) in ports.iter().enumerate() {
        world.heap.define(1, round as u64);
        assert_eq!(world.family.invalidate(Scope::key(world.key(1))).unwrap().sites, []);
        assert_eq!(world.call(port, 0), 0);
    }
    assert_eq!(
        (world.engine.stats().misses, world.engine.stats().patches),
        (hot.misses, hot.patches)
    );

    let churn = |rounds: std::ops::Range<u64>| {
        for round in rounds {
            world.heap.define(0, round);
            world.family.invalidate(Scope::key(world.key(0))).unwrap();
            call_all(round);
        }
        world.engine.stats()
    };
    let (stormed, later) = (churn(0..16), churn(16..32));
    assert_eq!((stormed.storms, stormed.sites(SiteState::Hashed)), (10_000, 10_000));
    assert_eq!((later.patches, later.stub_bytes), (stormed.patches, stormed.stub_bytes));
    assert_eq!(later.misses - stormed.misses, 16, "one miss fills the table for all");
}

#[test]
fn a_bound_site_in_a_storm_still_answers_for_its_own_key() {
    for way in Way::ALL {
        let world = World::new();
        let options = SiteOptions::new().bound_to_key(world.key(9)).vtable(1).counting(true);
        let site = world.family.site_with(SELECTOR, options).unwrap();
        let port = Port::open(&site, way);
        for round in 0..20 {
            world.heap.define(9, round);
            world.family.invalidate(Scope::key(world.key(9))).unwrap();
            (0..3).for_each(|class| assert_eq!(world.call(&port, class), round));
        }
        assert_eq!(site.profile().state, SiteState::Hashed);
        site.reset().unwrap();
        assert_eq!((world.call(&port, 0), site.profile().state), (19, SiteState::Bound));
    }
}

#[test]
fn the_relink_limit_can_be_lowered_or_turned_off() {
    for (limit, expected) in
        [(1, SiteState::Hashed), (255, SiteState::Hashed), (0, SiteState::Unlinked)]
    {
        let family = Engine::new().unwrap().family(Key::arg(0), |_| Action::constant(0));
        let site = family.relink_limit(limit).build().unwrap().site(0);
        for round in 1..=if limit == 0 { 300 } else { limit } {
            site.lookup(1);
            assert_eq!(site.profile().state, SiteState::Monomorphic, "round {round}");
            site.family().invalidate(Scope::all()).unwrap();
        }
        assert_eq!(site.profile().state, expected);
    }
}

#[test]
fn a_reset_brings_back_a_megamorphic_site_and_an_invalidation_does_not() {
    for (way, state) in Way::ALL.into_iter().flat_map(|way| MEGAMORPHIC.map(|state| (way, state))) {
        let world = World::new();
        let site = world.site_for(state);
        let port = Port::open(&site, way);
        world.warm(&port, state);
        let before = (site.profile().patches, world.engine.stats().patches);
        world.family.invalidate(Scope::all()).unwrap();
        (0..CLASSES).for_each(|class| assert_eq!(world.call(&port, class), class as u64));
        assert_eq!((site.profile().patches, world.engine.stats().patches), before);
        assert_eq!(site.reset().unwrap().sites.len(), 1);
        assert_eq!((world.call(&port, 7), site.profile().state), (7, SiteState::Monomorphic));
    }
}

#[test]
fn retargeting_keeps_cases_data_words_and_counts() {
    extern "C-unwind" fn compiled(receiver: u64, definition: world::DefinitionWord) -> u64 {
        500 + world::run(receiver, definition)
    }
    in_every_state(&Way::ALL, |world, port, state, _| {
        port.site.reset().unwrap();
        port.site.set_counting(true);
        (0..CLASSES).for_each(|class| world.heap.hide_from_tables(class));
        let classes = world.warm(port, state);
        let (before, resolutions) = (port.site.profile(), world.resolutions());
        let report = world.family.retarget(world::run as *const (), compiled as *const ()).unwrap();
        assert_eq!(report.sites.len(), classes.min(1));
        let counts =
            |cases: &[Case]| cases.iter().map(|case| (case.key, case.calls)).collect::<Vec<_>>();
        let after = port.site.profile();
        assert_eq!((after.state, counts(&after.cases)), (before.state, counts(&before.cases)));
        (0..classes).for_each(|class| assert_eq!(world.call(port, class), 500 + class as u64));
        assert_eq!(world.resolutions(), resolutions);
    });
}

#[test]
#[cfg(machine_code)]
fn replacing_one_action_leaves_others_with_the_same_code() {
    in_every_state(&Way::ALL, |world, port, _, classes| {
        let compiled = asm::install(&world.engine, &asm::returning(321)).unwrap();
        world.heap.hide_from_tables(0);
        assert_eq!(world.call(port, 0), 0);
        world.family.replace(world.heap.action(0), Action::call(compiled.start())).unwrap();
        assert_eq!(world.call(port, 0), 321);
        (1..classes).for_each(|class| assert_eq!(world.call(port, class), class as u64));
    });
}

#[test]
fn a_batch_spans_families_and_reports_each_site_once() {
    let first = World::new();
    let worlds = [World::on(first.engine.clone()), first];
    let sites = [0, 1].map(|n| {
        worlds[n].family.site_with(SELECTOR, SiteOptions::new().user_word(n as u64)).unwrap()
    });
    let mut batch = worlds[0].engine.batch();
    for (world, site) in worlds.iter().zip(&sites) {
        for class in 0..3 {
            site.lookup(world.key(class));
            batch.invalidate(&world.family, Scope::key(world.key(class))).unwrap();
        }
    }
    let affected = batch.finish().unwrap().sites;
    let affected: Vec<_> =
        affected.iter().map(|affected| (affected.site, affected.user_word)).collect();
    assert_eq!(affected, [(sites[0].id(), 0), (sites[1].id(), 1)]);
}

#[test]
fn a_collector_sees_each_cached_word_once_and_none_from_dropped_sites() {
    let world = World::new();
    world.intercept(
        |miss, action| if miss.selector() == 1 { Action::constant(0xc0) } else { action },
    );
    let sites = [SiteState::Polymorphic, SiteState::Bound, SiteState::Hashed].map(|state| {
        let site = world.site_for(state);
        world.warm(&Port::open(&site, Way::FASTEST), state);
        site
    });
    world.family.lookup(1, world.key(10));
    world.family.site(2).lookup(world.key(11));
    let mut seen = Vec::new();
    world.family.visit(|case| {
        seen.push((case.selector, case.key, case.action));
        sites[0].profile();
    });
    let methods = (0..6).map(|class| (SELECTOR, world.key(class), world.heap.action(class)));
    let expected: Vec<_> =
        [(1, world.key(10), Action::constant(0xc0))].into_iter().chain(methods).collect();
    assert_eq!(seen, expected);
}

#[test]
fn an_answer_that_a_collector_could_not_see_is_not_cached() {
    let world = World::new();
    world.intercept(|miss, action| (miss.family().visit(|_| {}), action).1);
    let site = world.family.site(SELECTOR);
    site.lookup(world.key(0));
    assert_eq!(site.profile().state, SiteState::Unlinked);
}

#[test]
fn invalidating_a_site_is_not_undone_by_what_other_sites_know() {
    in_every_state(&Way::ALL, |world, port, state, _| {
        world.heap.hide_from_tables(0);
        let other = world.site_for(SiteState::Hashed);
        let other = Port::open(&other, Way::Lookup);
        world.warm(&other, SiteState::Hashed);
        world.heap.define(0, 999);
        world.heap.hide_from_tables(0);
        world.family.invalidate(Scope::site(port.site)).unwrap();
        world.call(&other, 0);
        assert_eq!(world.call(port, 0), 999);
        (10..20).for_each(|class| _ = world.call(port, class));
        assert_eq!([world.call(port, 0), world.call(port, 0)], [999; 2], "{state}");
    });
}

#[test]
fn a_reset_overtakes_an_answer() {
    let world = World::new();
    let site = world.site_for(SiteState::Bound);
    site.lookup_with(world.key(0), |_| (site.reset().unwrap(), Action::constant(1)).1);
    assert_eq!(site.lookup(world.key(0)), world.heap.action(0));
}

#[test]
fn only_relinking_leads_to_a_storm() {
    let world = World::new();
    let wide = world.family.site(SELECTOR);
    let options = SiteOptions::new().bound_to_key(world.key(20)).counting(true);
    let counted = world.family.site_with(SELECTOR, options).unwrap();
    for _ in 0..8 {
        for class in 0..8 {
            wide.lookup(world.key(class));
        }
        for class in 0..8 {
            counted.lookup(world.key(class));
            world.family.invalidate(Scope::key(world.key(class))).unwrap();
        }
    }
    world.family.invalidate(Scope::all()).unwrap();
    assert_eq!([wide.profile().state, counted.profile().state], [SiteState::Unlinked; 2]);
}

#[test]
fn garbage_stops_growing_at_the_budget_whatever_makes_it() {
    const BUDGET: u64 = 1 << 20;
    let churns: [fn(&World, &Site, u64); 3] = [
        |world, site, round| {
            let (old, new) = (Action::constant(round), Action::constant(round + 1));
            assert_eq!(site.lookup_with(0, |_| old), old);
            assert_eq!(world.family.lookup_with(0, 0, |_| old), old);
            world.family.replace(old, new).unwrap();
        },
        |world, _, round| {
            let site = world.family.site_with(round, SiteOptions::new().counting(true)).unwrap();
            site.lookup(world.key(0));
        },
        |_, site, round| {
            site.lookup_with(round, |_| Action::constant(0));
            site.reset().unwrap();
        },
    ];
    for churn in churns {
        let world = World::on(Engine::builder().budget(BUDGET as usize).build().unwrap());
        let site = world.family.site(SELECTOR);
        (0..10_000).for_each(|round| churn(&world, &site, round));
        assert!((BUDGET..BUDGET + 4096).contains(&world.engine.stats().garbage_bytes));
    }
}
