//! A site's way from unlinked to megamorphic.

use picache::{Action, ActionKind, Convention, Engine, Key, Scope, SiteOptions, SiteState, Tables};
#[cfg(machine_code)]
use picache_testkit::asm;
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{CLASSES, INTERFACE, SELECTOR, World};

use crate::{MEGAMORPHIC, in_every_state};

#[test]
fn a_warm_site_runs_the_right_method_without_the_resolver() {
    in_every_state(&Way::ALL, |world, port, _, classes| {
        let before = (world.resolutions(), world.engine.stats().patches);
        for class in 0..classes {
            assert_eq!(world.call(port, class), class as u64);
        }
        assert_eq!((world.resolutions(), world.engine.stats().patches), before);
    });
}

#[test]
fn each_limit_gives_that_many_cases_and_at_most_three_patches() {
    for (way, limit) in Way::ALL.into_iter().flat_map(|way| (1..=16).map(move |n| (way, n))) {
        let world = World::new();
        let site = world.family.site_with(SELECTOR, SiteOptions::new().limit(limit)).unwrap();
        let port = Port::open(&site, way);
        let attached = world.engine.stats().patches;
        for met in 1..=CLASSES {
            (0..met).for_each(|class| assert_eq!(world.call(&port, class), class as u64));
            let expected = match met {
                _ if met > limit => SiteState::Hashed,
                1 => SiteState::Monomorphic,
                _ => SiteState::Polymorphic,
            };
            assert_eq!(site.profile().state, expected);
        }
        let changes = limit as u64 + 1;
        assert_eq!((site.profile().misses, site.profile().patches), (changes, changes));
        assert_eq!(world.resolutions(), (CLASSES + limit) as u64, "cases again, for the table");
        // The call goes to a stub for one case, to the cold stub, and to a stub for the table.
        let stores = if port.function.is_some() { changes.min(3) } else { 0 };
        assert_eq!(world.engine.stats().patches - attached, stores);
    }
}

#[test]
fn the_default_limit_is_eight() {
    let world = World::new();
    let site = world.family.site(SELECTOR);
    let states: Vec<_> =
        (0..9).map(|class| (site.lookup(world.key(class)), site.profile().state).1).collect();
    assert_eq!(states[7..], [SiteState::Polymorphic, SiteState::Hashed]);
}

#[test]
fn every_kind_of_action_works_on_a_miss_and_on_a_hit() {
    extern "C-unwind" fn plain(_: u64, argument: u64) -> u64 {
        argument + 1
    }
    for kind in 0..5 {
        in_every_state(&Way::ALL, |world, port, state, _| {
            let (action, expected) = match kind {
                0 => (Action::call(plain as *const ()), 41),
                1 => (Action::call_with(plain as *const (), u64::MAX - 1), u64::MAX),
                2 => (Action::constant(0xfeed_0000_beef), 0xfeed_0000_beef),
                3 => (Action::field64(0), world.key(0)),
                _ => (Action::field32(8), 1000),
            };
            world.intercept(move |_, _| action);
            world.heap.hide_from_tables(0);
            world.family.invalidate(Scope::key(world.key(0))).unwrap();
            let before = world.resolutions();
            for _ in 0..3 {
                // SAFETY: the object has both fields, and `plain` is a method.
                assert_eq!(unsafe { port.call(world.receiver(0), 40) }, expected, "{action:?}");
            }
            assert_eq!(world.resolutions() - before, 1);
            assert_eq!(port.site.profile().state.is_megamorphic(), state.is_megamorphic());
        });
    }
}

#[test]
fn an_answer_given_once_is_never_cached() {
    in_every_state(&Way::ALL, |world, port, state, _| {
        if state == SiteState::Bound {
            port.site.reset().unwrap();
        }
        world.intercept(|_, action| action.once());
        world.heap.hide_from_tables(20);
        let before = (world.resolutions(), port.site.profile());
        (0..3).for_each(|_| assert_eq!(world.call(port, 20), 20));
        assert_eq!(world.resolutions() - before.0, 3);
        assert_eq!(port.site.profile().cases, before.1.cases);
    });
}

#[test]
fn a_bound_site_serves_every_receiver_from_one_answer() {
    for way in Way::ALL {
        let world = World::new();
        let options = SiteOptions::new();
        let at_first_call = world.family.site_with(SELECTOR, options.bound()).unwrap();
        let to_key = world.family.site_with(SELECTOR, options.bound_to_key(world.key(9))).unwrap();
        let at_once = world.family.site_with(SELECTOR, options.bound()).unwrap();
        at_once.lookup_with(world.key(5), |_| Action::constant(55));
        for (site, expected) in [(&at_first_call, 3), (&to_key, 9), (&at_once, 55)] {
            let port = Port::open(site, way);
            (3..CLASSES).for_each(|class| assert_eq!(world.call(&port, class), expected));
            assert_eq!(site.profile().state, SiteState::Bound);
        }
        assert_eq!(world.resolutions(), 2);
    }
}

#[test]
#[cfg(machine_code)]
fn a_bound_call_in_range_needs_no_stub() {
    let world = World::new();
    let callee = asm::install(&world.engine, &asm::returning(12)).unwrap();
    let site = world.site_for(SiteState::Bound);
    site.lookup_with(world.key(0), |_| Action::call(callee.start()));
    let port = Port::open(&site, Way::Attached);
    assert_eq!(world.call(&port, 1), 12);
    assert_eq!(world.engine.stats().stubs, 0);
}

#[test]
fn table_stubs_read_the_vms_tables_and_fall_through_to_the_resolver() {
    for way in Way::by_receiver() {
        for state in [SiteState::Vtable, SiteState::Itable] {
            let world = World::new();
            let site = world.site_for(state);
            let port = Port::open(&site, way);
            world.warm(&port, state);
            let before = world.resolutions();
            world.heap.define(20, 2000);
            assert_eq!((world.call(&port, 20), world.resolutions()), (2000, before));
            world.heap.hide_from_tables(21);
            assert_eq!([world.call(&port, 21), world.call(&port, 21)], [21, 21]);
            assert_eq!(world.resolutions(), before + 1);
        }
        let world = World::new();
        let unimplemented = SiteOptions::new().limit(1).itable(INTERFACE + 2, 1);
        let site = world.family.site_with(SELECTOR, unimplemented).unwrap();
        let port = Port::open(&site, way);
        (0..2 * CLASSES).for_each(|n| assert_eq!(world.call(&port, n / 2), n as u64 / 2));
        assert_eq!(world.resolutions(), CLASSES as u64);
    }
}

#[test]
fn a_vtable_is_found_through_compressed_and_indexed_classes() {
    extern "C-unwind" fn seven(_: u64, _: u64) -> u64 {
        7
    }
    let slots = [0, seven as *const () as u64];
    // Classes 0 and 1 have no table; class 2 points one word before its slot 0.
    let classes = [0, 0, slots.as_ptr() as u64 - 8];
    let array = classes.each_ref().map(|class| std::ptr::from_ref(class) as u64);
    let compressed = Tables::new().compressed_classes(classes.as_ptr() as u64, 3);
    for tables in [compressed, Tables::new().class_array(array.as_ptr() as u64)] {
        let key = Key::arg(0).immediate(0x100, 0x100, 2);
        let family = Engine::new().unwrap().family(key, |miss| Action::constant(100 + miss.key()));
        let family = family.tables(tables.vtable_behind(0, 8)).build().unwrap();
        for way in Way::by_receiver() {
            let site = family.site_with(way as u64, SiteOptions::new().limit(1).vtable(1)).unwrap();
            let port = Port::open(&site, way);
            // SAFETY: the receivers are class numbers or immediates, and `seven` is a method.
            let results = [0, 1, 2, 0x100, 0].map(|receiver| unsafe { port.call(receiver, 0) });
            assert_eq!(results, [100, 101, 7, 102, 100], "an immediate skips the table");
        }
    }
}

#[test]
fn the_hashed_table_grows_and_is_shared_by_sites_and_reflective_sends() {
    let answer = |selector: u64, key: u64| selector << 32 ^ key;
    let engine = Engine::new().unwrap();
    let resolver =
        move |miss: &mut picache::Miss| Action::constant(answer(miss.selector(), miss.key()));
    let family = engine.family(Key::arg(0), resolver).build().unwrap();
    let keys = || (0..1500_u64).map(|n| n.wrapping_mul(0x1_0001_0001_0040));
    for (selector, way) in [1, 2, 1, 2].into_iter().zip(Way::ALL.into_iter().cycle()) {
        let site = family.site_with(selector, SiteOptions::new().limit(1)).unwrap();
        let port = Port::open(&site, way);
        for key in keys().chain(keys()) {
            // SAFETY: the key loads nothing, and every action is a constant.
            assert_eq!(unsafe { port.call(key, 0) }, answer(selector, key));
        }
    }
    let before = engine.stats();
    assert_eq!(before.hashed_answers, 3000);
    assert_eq!(before.misses, 3000 + 6, "and two on each site's way to megamorphic");
    for key in keys() {
        assert_eq!(family.lookup(2, key).kind(), ActionKind::Constant(answer(2, key)));
    }
    assert_eq!(engine.stats().misses, before.misses);
    assert_eq!(
        family.lookup_with(3, 0, |miss| Action::constant(miss.site().map_or(8, u64::from))),
        Action::constant(8)
    );
    assert_eq!(family.lookup(3, 0), Action::constant(8));
}

#[test]
fn families_keep_their_answers_apart() {
    let engine = Engine::new().unwrap();
    let families = [10, 20].map(|value| {
        let family = engine.family(Key::arg(0), move |_| Action::constant(value));
        family.convention(Convention::c()).build().unwrap()
    });
    let sites =
        families.each_ref().map(|family| family.site_with(1, SiteOptions::new().limit(2)).unwrap());
    let ports = sites.each_ref().map(|site| Port::open(site, Way::FASTEST));
    for key in 0..6 {
        // SAFETY: the key loads nothing, and every action is a constant.
        assert_eq!(ports.each_ref().map(|port| unsafe { port.call(key, 0) }), [10, 20]);
    }
    families[0].invalidate(Scope::all()).unwrap();
    assert_eq!(sites.each_ref().map(|site| site.profile().cases.len()), [0, 2]);
}

#[test]
#[cfg(machine_code)]
fn the_resolver_may_call_through_the_site_that_missed() {
    for state in MEGAMORPHIC.into_iter().chain([SiteState::Polymorphic]) {
        let world = World::new();
        let site = world.site_for(state);
        let port = Port::open(&site, Way::Attached);
        let function = port.function.unwrap();
        let receivers: Vec<_> =
            (0..CLASSES).map(|class| (world.key(class), world.receiver(class))).collect();
        world.intercept(move |miss, action| {
            let class = receivers.iter().position(|&(key, _)| key == miss.key()).unwrap();
            if let Some(&(_, next)) = receivers.get(class + 1) {
                // SAFETY: the port and the objects outlive every call.
                let result = unsafe { function.cast::<picache_testkit::port::Method>()(next, 0) };
                assert_eq!(result, class as u64 + 1);
            }
            action
        });
        assert_eq!(world.call(&port, 0), 0);
        assert!(site.profile().state.is_megamorphic());
    }
}

#[test]
fn threads_racing_to_megamorphic_all_get_their_own_methods() {
    for (way, state) in Way::ALL.into_iter().zip(MEGAMORPHIC.into_iter().cycle()) {
        let world = World::new();
        for _ in 0..20 {
            let site = world.site_for(state);
            let port = Port::open(&site, way);
            std::thread::scope(|scope| {
                for thread in 0..4 {
                    let (world, port) = (&world, &port);
                    scope.spawn(move || {
                        for class in (0..200).map(|n| (n * 5 + thread) % CLASSES) {
                            assert_eq!(world.call(port, class), class as u64);
                        }
                    });
                }
            });
            assert_eq!((site.profile().state, site.profile().patches), (state, 5));
        }
    }
}
