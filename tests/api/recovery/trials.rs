//! What a trial does to each kind of site, and what the VM sees of it.

use std::sync::{Arc, Mutex};

use picache::{Action, Engine, Key, Reason, Scope, SiteOptions, SiteState};
use picache_testkit::numbers::{self, check};
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::{TRIAL_RECLAIMS, reclaim, reclaim_times};
use picache_testkit::world::World;

use super::{LIMIT, family, keys, narrow_to, run, site, trials};
use crate::MEGAMORPHIC;

/// The numbers of receivers that make a site polymorphic and megamorphic.
const WIDTHS: [(u64, SiteState); 2] = [(LIMIT, SiteState::Polymorphic), (32, SiteState::Hashed)];

#[test]
fn a_site_forgets_what_it_no_longer_meets_with_one_event_and_no_question() {
    for way in Way::USUAL_AND_SLOT {
        for (width, state) in WIDTHS {
            let log = Arc::new(Mutex::new(Vec::new()));
            let sink = Arc::clone(&log);
            let engine = Engine::builder()
                .on_event(move |it| sink.lock().unwrap().push((it.from, it.to, it.reason)))
                .build()
                .unwrap();
            let family = numbers::summing(&engine).build().unwrap();
            let site = site(&family);
            let port = Port::open(&site, way);
            check(&port, (0..width).chain(0..width));
            let (cases, misses) = (site.profile().cases, engine.stats().misses);
            log.lock().unwrap().clear();

            for reclaims in 1..2 * TRIAL_RECLAIMS {
                run(&port, [2], 1);
                assert_eq!(trials(&family), u64::from(reclaims >= TRIAL_RECLAIMS));
                assert_eq!((site.profile().state, &site.profile().cases), (state, &cases));
                assert_eq!(engine.stats().sites(state), 1);
            }
            assert_eq!(*log.lock().unwrap(), []);
            run(&port, [2], 1);
            assert_eq!(*log.lock().unwrap(), [(state, SiteState::Monomorphic, Reason::Relearn)]);
            assert_eq!((keys(&site), site.peek(1)), (vec![2], None), "{way:?}");

            // The site has its best code, and no more trials.
            let patches = engine.stats().patches;
            run(&port, [2; 10], 50);
            let stats = engine.stats();
            assert_eq!((stats.misses, stats.patches, stats.trials), (misses, patches, 1));
            check(&port, [1]);
            assert_eq!(keys(&site), [1, 2]);
        }
    }
}

#[test]
fn on_trial_a_peek_fails_until_its_receiver_has_missed_once() {
    for (width, _) in WIDTHS {
        let family = family();
        let site = site(&family);
        check(&Port::open(&site, Way::Lookup), (0..width).chain(0..width));
        reclaim_times(family.engine(), TRIAL_RECLAIMS);
        assert!(site.dump().contains("on trial"), "{}", site.dump());
        for key in 0..2 {
            assert_eq!(site.peek(key), None);
            let action = site.lookup_with(key, |_| -> Action { panic!("the answer is cached") });
            assert_eq!(site.peek(key), Some(action));
        }
    }
}

#[test]
fn receivers_that_a_site_first_meets_on_trial_are_kept() {
    for way in Way::USUAL_AND_SLOT {
        // The middle one has no room for them, and goes megamorphic on trial.
        for width in [2, LIMIT, 32] {
            let family = family();
            let site = site(&family);
            let port = Port::open(&site, way);
            check(&port, 0..width);
            reclaim_times(family.engine(), TRIAL_RECLAIMS);
            run(&port, [101, 100], TRIAL_RECLAIMS);
            assert_eq!(keys(&site), [100, 101], "{way:?}, {width}");
            assert_eq!(site.profile().state, SiteState::Polymorphic);
            assert_eq!(family.engine().stats().misses, width + 2);
        }
    }
}

#[test]
fn a_site_leaves_each_megamorphic_route_and_can_return_to_it() {
    for way in Way::USUAL_AND_SLOT {
        for state in MEGAMORPHIC {
            let world = World::new();
            let site = world.site_for(state);
            let port = Port::open(&site, way);
            for class in [20, 5] {
                world.warm(&port, state);
                for _ in 0..2 * TRIAL_RECLAIMS {
                    assert_eq!(world.call(&port, class), class as u64);
                    reclaim(&world.engine);
                }
                assert_eq!(keys(&site), [world.key(class)], "{way:?}, {state}");
                assert_eq!(site.profile().state, SiteState::Monomorphic);
                world.heap.define(class, 99);
                world.family.invalidate(Scope::key(world.key(class))).unwrap();
                assert_eq!(world.call(&port, class), 99);
                world.heap.define(class, class as u64);
                world.family.invalidate(Scope::key(world.key(class))).unwrap();
            }
        }
    }
}

#[test]
fn a_trial_tells_apart_keys_that_differ_only_in_their_second_word() {
    for way in Way::USUAL_AND_SLOT {
        for (width, _) in WIDTHS {
            let family = numbers::summing(&Engine::new().unwrap()).second_key(Key::arg(1));
            let family = family.build().unwrap();
            let site = site(&family);
            let port = Port::open(&site, way);
            // SAFETY: nothing is loaded, and every action is a constant.
            let call = |it| assert_eq!(unsafe { port.call(7, it) }, numbers::sum(0, 7, it));
            (0..width).for_each(call);
            for _ in 0..2 * TRIAL_RECLAIMS {
                [3, 1].into_iter().for_each(call);
                reclaim(family.engine());
            }
            let pairs = site.profile().cases.into_iter().map(|case| (case.key, case.second_key));
            assert_eq!(Vec::from_iter(pairs), [(7, 1), (7, 3)], "{way:?}, {width}");
            (0..width).for_each(call);
        }
    }
}

#[test]
fn a_case_keeps_its_tokens_at_every_point_of_a_trial() {
    for way in Way::USUAL_AND_SLOT {
        // The last key is in the table alone.
        for (width, key) in [(LIMIT, 1), (32, 1), (32, 20)] {
            for rounds in 0..=2 * TRIAL_RECLAIMS + 1 {
                let family = Engine::new().unwrap().family(Key::arg(0), |miss| {
                    numbers::answer(0, miss.key(), 0).depends_on(1000 + miss.key())
                });
                let family = family.build().unwrap();
                let site = site(&family);
                let port = Port::open(&site, way);
                check(&port, (0..width).chain(0..width));
                run(&port, [key], rounds);
                let misses = family.engine().stats().misses;
                family.invalidate(Scope::token(1000 + key)).unwrap();
                assert_eq!(site.peek(key), None);
                check(&port, [key]);
                assert_eq!(family.engine().stats().misses, misses + 1, "{way:?}, {rounds}");
            }
        }
    }
}

#[test]
fn a_replaced_action_reaches_seen_and_unseen_cases_at_every_point_of_a_trial() {
    for way in Way::USUAL_AND_SLOT {
        for (width, _) in WIDTHS {
            for rounds in 0..2 * TRIAL_RECLAIMS {
                let family = family();
                let site = site(&family);
                let port = Port::open(&site, way);
                check(&port, (0..width).chain(0..width));
                run(&port, [1], rounds);
                for key in [1, 2] {
                    family.replace(numbers::answer(0, key, 0), Action::constant(key)).unwrap();
                    // SAFETY: nothing is loaded, and every action is a constant.
                    assert_eq!(unsafe { port.call(key, 0) }, key, "{way:?}, {width}, {rounds}");
                }
            }
        }
    }
}

#[test]
fn monomorphic_bound_and_counting_sites_have_no_trial() {
    let plain = SiteOptions::new().limit(LIMIT as usize);
    let counting = plain.counting(true);
    let kinds = [(plain, 1), (plain.bound(), 8), (counting, LIMIT), (counting, 32)];
    for (options, width) in kinds {
        let family = family();
        let site = family.site_with(0, options).unwrap();
        for key in 0..width {
            site.lookup(key);
        }
        let before = (site.profile().state, keys(&site));
        run(&Port::open(&site, Way::FASTEST), [0], 100);
        assert_eq!((trials(&family), (site.profile().state, keys(&site))), (0, before));
    }
}

#[test]
fn counting_ends_a_trial_and_the_site_has_another_once_that_stops() {
    for way in Way::USUAL_AND_SLOT {
        let family = family();
        let site = site(&family);
        let port = Port::open(&site, way);
        check(&port, 0..LIMIT);
        run(&port, [1], TRIAL_RECLAIMS + 1);
        site.set_counting(true);
        run(&port, [1], 50);
        assert_eq!((keys(&site), trials(&family)), (vec![0, 1, 2, 3], 1));
        assert_eq!(site.profile().cases[1].calls, Some(50));

        site.set_counting(false);
        run(&port, [1], 20);
        assert_eq!((keys(&site), trials(&family)), (vec![1], 2));
        assert_eq!(site.profile().cases[0].calls, Some(50));
    }
}

#[test]
fn the_cases_that_a_reordered_site_keeps_stay_in_order() {
    for way in Way::USUAL_AND_SLOT {
        let site = site(&family());
        let port = Port::open(&site, way);
        site.set_counting(true);
        check(&port, [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]);
        site.reorder();
        site.set_counting(false);
        narrow_to(&port, [0, 1, 3]);
        assert_eq!(keys(&site), [3, 1, 0], "{way:?}");
    }
}

#[test]
fn a_megamorphic_site_keeps_its_hot_guard_through_a_trial_that_changes_nothing() {
    let family = family();
    let site = site(&family);
    let port = Port::open(&site, Way::FASTEST);
    site.set_counting(true);
    check(&port, (0..32).chain([2; 100]));
    site.reorder();
    site.set_counting(false);
    run(&port, (0..32).filter(|&key| key != 2), 2 * TRIAL_RECLAIMS);
    assert_eq!((trials(&family), keys(&site)), (1, vec![2, 0, 1, 3]));
    // The table has never had this answer.
    assert_eq!(site.peek(2), Some(numbers::answer(0, 2, 0)));
}

#[test]
fn a_site_that_is_not_called_forgets_nothing_and_costs_nothing() {
    for way in Way::USUAL_AND_SLOT {
        let family = family();
        let site = site(&family);
        let port = Port::open(&site, way);
        check(&port, 0..LIMIT);
        reclaim_times(family.engine(), TRIAL_RECLAIMS + 1);
        let dormant = family.engine().stats();
        reclaim_times(family.engine(), 2000);
        assert_eq!((family.engine().stats(), dormant.trials), (dormant, 1));

        check(&port, 0..LIMIT);
        assert_eq!((keys(&site), family.engine().stats().misses), (vec![0, 1, 2, 3], LIMIT));
        assert!(!site.dump().contains("on trial"));
    }
}

#[test]
fn a_site_that_is_reset_or_dropped_on_trial_gets_no_verdict() {
    for (width, _) in WIDTHS {
        let family = family();
        let [reset, dropped] = [site(&family), site(&family)];
        for key in 0..width {
            reset.lookup(key);
            dropped.lookup(key);
        }
        reclaim_times(family.engine(), TRIAL_RECLAIMS);
        reset.lookup(0);
        dropped.lookup(0);
        reset.reset().unwrap();
        drop(dropped);
        let sites = [reset, site(&family)];
        for site in &sites {
            site.lookup(9);
        }
        reclaim_times(family.engine(), 20);
        assert_eq!((sites.each_ref().map(keys), trials(&family)), ([vec![9], vec![9]], 2));
    }
}

#[test]
fn with_recovery_off_nothing_is_forgotten() {
    for way in Way::USUAL_AND_SLOT {
        for (width, state) in WIDTHS {
            let family = numbers::summing(&Engine::new().unwrap()).recovery(false).build().unwrap();
            let site = site(&family);
            let port = Port::open(&site, way);
            check(&port, (0..width).chain(0..width));
            let before = family.engine().stats();
            run(&port, [1], 100);
            // A cold site shows peeks nothing until a lookup has missed there.
            site.lookup(1);
            assert!((0..width).all(|key| site.peek(key).is_some()));
            let after = family.engine().stats();
            assert_eq!((after.trials, after.evictions, after.sites(state)), (0, 0, 1));
            assert_eq!(after.hashed_answers, before.hashed_answers);
        }
    }
}

#[test]
fn more_sites_than_one_epoch_reviews_all_recover() {
    let family = family();
    let sites = family.sites((0..5000).map(|_| (0, SiteOptions::new()))).unwrap();
    for site in &sites {
        site.lookup(0);
    }
    for _ in 0..20 {
        for site in &sites {
            site.lookup(1);
        }
        reclaim(family.engine());
    }
    assert_eq!(family.engine().stats().sites(SiteState::Monomorphic), 5000);
}

#[test]
fn a_site_goes_back_to_its_vtable_for_a_receiver_that_it_cannot_cache() {
    for state in [SiteState::Vtable, SiteState::Itable] {
        let world = World::new();
        let site = world.site_for(state);
        let port = Port::open(&site, Way::FASTEST);
        let late_class = world.warm(&port, state);
        world.intercept(|_, action| action.once());
        reclaim_times(&world.engine, TRIAL_RECLAIMS);
        assert_eq!(trials(&world.family), 1);

        let asked = world.resolutions();
        for _ in 0..10 {
            world.call(&port, late_class);
        }
        let is_call = !matches!(Way::FASTEST, Way::Lookup);
        assert_eq!(world.resolutions() - asked, if is_call { 1 } else { 10 }, "{state}");
    }
}
