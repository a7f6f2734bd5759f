//! Profiles, counting, events, statistics and dumps.

use std::sync::{Arc, Mutex, OnceLock};

use picache::{Action, Cause, Engine, Profile, Reason, Scope, Site, SiteState};
use picache_testkit::port::{Port, Way, heat};
use picache_testkit::world::{SELECTOR, STATES, World};

use crate::in_every_state;

/// Calls by class, in the order of the guards, and the rest.
fn counts(world: &World, site: &Site) -> (Vec<(usize, u64)>, u64) {
    let Profile { cases, other_calls, .. } = site.profile();
    let class = |key| (0..).find(|&class| world.key(class) == key).unwrap();
    (
        cases.iter().map(|case| (class(case.key), case.calls.unwrap())).collect(),
        other_calls.unwrap(),
    )
}

fn call_times(world: &World, port: &Port<'_>, calls: &[(usize, usize)]) {
    for &(class, times) in calls {
        (0..times).for_each(|_| _ = world.call(port, class));
    }
}

#[test]
fn a_random_life_gives_the_right_methods_and_the_same_profile_by_every_way() {
    for (seed, state) in (0..42).zip(STATES.into_iter().cycle()) {
        let world = World::new();
        let sites = Way::ALL.map(|_| world.site_for(state));
        let ports: Vec<_> =
            sites.iter().zip(Way::ALL).map(|(site, way)| Port::open(site, way)).collect();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut results: Vec<_> = (0..8).collect();
        world.heap.hide_from_tables(5);
        for step in 0..400 {
            let class = random.usize(..2 + seed as usize % 7);
            match random.u8(..40) {
                0 | 1 => sites.iter().for_each(|site| site.set_counting(step % 3 > 0)),
                2 => sites.iter().for_each(Site::reorder),
                3 if seed % 2 == 0 => sites.iter().for_each(|site| drop(site.reset())),
                4..7 => {
                    results[class] = step;
                    world.heap.define(class, step);
                    world.family.invalidate(Scope::key(world.key(class))).unwrap();
                }
                // SAFETY: no call is under way.
                7 => unsafe { world.engine.reclaim(world.engine.epoch().unwrap()) }.unwrap(),
                _ => {
                    let returned: Vec<_> =
                        ports.iter().map(|port| world.call(port, class)).collect();
                    let is_bound = sites[0].profile().state == SiteState::Bound;
                    assert!(results.contains(&returned[0]));
                    assert_eq!(
                        returned,
                        [if is_bound { returned[0] } else { results[class] }; Way::ALL.len()]
                    );
                }
            }
            for (site, way) in sites.iter().zip(Way::ALL) {
                assert_eq!(site.profile(), sites[0].profile(), "seed {seed}, step {step}, {way:?}");
            }
        }
    }
}

#[test]
fn every_call_is_counted_once_in_every_state() {
    for (way, state) in Way::ALL.into_iter().flat_map(|way| STATES.map(|state| (way, state))) {
        let world = World::new();
        let site =
            world.family.site_with(SELECTOR, World::options_for(state).counting(true)).unwrap();
        let port = Port::open(&site, way);
        assert_eq!(counts(&world, &site), (vec![], 0));
        world.heap.hide_from_tables(6);
        call_times(&world, &port, &[(2, 5), (0, 3), (1, 1)]);
        assert_eq!(counts(&world, &site), (vec![(0, 3), (1, 1), (2, 5)], 0));
        call_times(&world, &port, &[(3, 2), (4, 7), (5, 4), (6, 2), (0, 1)]);
        assert_eq!(
            counts(&world, &site),
            (vec![(0, 4), (1, 1), (2, 5), (3, 2)], 13),
            "{way:?}, {state}"
        );
    }
}

#[test]
fn counting_can_be_paused_and_then_costs_nothing() {
    in_every_state(&Way::ALL, |world, port, state, classes| {
        let stub = || {
            port.site
                .dump()
                .lines()
                .skip_while(|line| !line.contains("stub at"))
                .collect::<String>()
        };
        // Pausing gives a site its own stub, even if it was cold before it counted.
        if state == SiteState::Polymorphic {
            heat(|| world.call(port, 0));
        }
        let plain = stub();
        assert_eq!(port.site.profile().other_calls, None);
        let calls: Vec<_> = (0..classes.min(4)).map(|class| (class, 3)).collect();
        for round in 1..=2 {
            port.site.set_counting(true);
            call_times(world, port, &calls);
            assert_eq!(stub() == plain, port.function.is_none() || state == SiteState::Unlinked);
            port.site.set_counting(false);
            call_times(world, port, &calls);
            assert_eq!(stub(), plain);
            let expected = calls.iter().map(|&(class, _)| (class, 3 * round)).collect();
            assert_eq!(counts(world, port.site), (expected, 0));
        }
    });
}

#[test]
fn the_calls_of_an_invalidated_class_join_the_remainder() {
    let world = World::new();
    let site = world.family.site(SELECTOR);
    let port = Port::open(&site, Way::FASTEST);
    site.set_counting(true);
    call_times(&world, &port, &[(0, 5), (1, 2)]);
    world.family.invalidate(Scope::key(world.key(0))).unwrap();
    call_times(&world, &port, &[(2, 1), (1, 1)]);
    assert_eq!(counts(&world, &site), (vec![(1, 3), (2, 1)], 5));
}

#[test]
fn reordering_puts_hot_guards_first_and_keeps_them_there() {
    for way in Way::ALL {
        let world = World::new();
        let site = world.site_for(SiteState::Vtable);
        let port = Port::open(&site, way);
        site.set_counting(true);
        call_times(&world, &port, &[(1, 1), (2, 3), (3, 30)]);
        site.reorder();
        call_times(&world, &port, &[(0, 1)]);
        assert_eq!(counts(&world, &site).0, [(3, 30), (2, 3), (1, 1), (0, 1)]);

        // In front of a vtable only the hot class keeps a guard, which a change to it must remove.
        call_times(&world, &port, &[(4, 5)]);
        site.reorder();
        site.set_counting(false);
        let patches = site.profile().patches;
        for (class, expected) in [(2, patches), (3, patches + 1)] {
            world.heap.define(class, 99);
            world.family.invalidate(Scope::key(world.key(class))).unwrap();
            assert_eq!((world.call(&port, class), site.profile().patches), (99, expected));
        }
    }
}

#[test]
fn the_hook_hears_each_transition_with_its_reason_and_no_lock_held() {
    use SiteState::{Hashed, Monomorphic, Polymorphic, Unlinked};
    for way in Way::USUAL {
        let (log, engine) = (Arc::new(Mutex::new(Vec::new())), Arc::new(OnceLock::<Engine>::new()));
        let (sink, weak) = (Arc::clone(&log), Arc::downgrade(&engine));
        let hooked = Engine::builder().on_event(move |event| {
            assert_eq!(weak.upgrade().unwrap().get().unwrap().stats().sites(event.to), 1);
            sink.lock().unwrap().push(*event);
        });
        let world = World::on(engine.get_or_init(|| hooked.build().unwrap()).clone());
        let site = world
            .family
            .site_with(SELECTOR, picache::SiteOptions::new().limit(2).user_word(6))
            .unwrap();
        let port = Port::open(&site, way);
        call_times(&world, &port, &[(0, 2), (1, 2)]);
        world.family.invalidate(Scope::key(world.key(0))).unwrap();
        world.family.replace(world.heap.action(1), Action::constant(1)).unwrap();
        call_times(&world, &port, &[(1, 1), (2, 1), (3, 1), (4, 1)]);
        site.set_counting(true);
        site.reset().unwrap();
        let log = log.lock().unwrap();
        assert!(log.iter().all(|e| (e.site, e.user_word, e.selector) == (site.id(), 6, SELECTOR)));
        let expected = [
            (Unlinked, Monomorphic, Reason::Miss),
            (Monomorphic, Polymorphic, Reason::Miss),
            (Polymorphic, Monomorphic, Reason::Invalidated(Cause::Key)),
            (Monomorphic, Monomorphic, Reason::Retarget),
            (Monomorphic, Polymorphic, Reason::Miss),
            (Polymorphic, Hashed, Reason::Miss),
            (Hashed, Hashed, Reason::Counting),
            (Hashed, Unlinked, Reason::Reset),
        ];
        assert_eq!(log.iter().map(|e| (e.from, e.to, e.reason)).collect::<Vec<_>>(), expected);
    }
}

#[test]
#[cfg(machine_code)]
fn statistics_follow_sites_up_and_down() {
    let world = World::new();
    let sites = STATES.map(|state| world.site_for(state));
    let ports = sites.each_ref().map(|site| Port::open(site, Way::Attached));
    ports.iter().zip(STATES).for_each(|(port, state)| _ = world.warm(port, state));
    let stats = world.engine.stats();
    assert_eq!(STATES.map(|state| stats.sites(state)), [1; 7]);
    assert_eq!((stats.links, stats.stubs, stats.misses), (7, 6, world.resolutions()));
    assert!(stats.stub_bytes > 0 && stats.stub_bytes + stats.code_bytes <= stats.committed_bytes);

    drop(ports);
    drop(sites);
    world.family.invalidate(Scope::all()).unwrap();
    // SAFETY: no call is under way.
    unsafe { world.engine.reclaim(world.engine.epoch().unwrap()) }.unwrap();
    let stats = world.engine.stats();
    assert_eq!(STATES.map(|state| stats.sites(state)), [0; 7]);
    assert_eq!([stats.links, stats.stubs, stats.stub_users, stats.hashed_answers], [0; 4]);
    assert_eq!([stats.code_bytes, stats.garbage_bytes], [0; 2]);
}

#[test]
#[cfg(machine_code)]
fn a_dump_names_the_state_and_shows_the_code() {
    in_every_state(&Way::MACHINE, |world, port, state, classes| {
        let dump = port.site.dump();
        assert!(dump.lines().next().unwrap().contains(&state.to_string()), "{dump}");
        assert_eq!(dump.contains(&format!("key {:#x}", world.key(0))), classes > 0);
        let compares = !matches!(state, SiteState::Unlinked | SiteState::Bound);
        let is_cold = dump.contains("goes to the cold stub, with 3 cases");
        assert_eq!(dump.contains("cmp"), compares && !is_cold, "{dump}");
    });
}
