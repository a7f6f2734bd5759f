//! The profile of a counting site names a hot class, however late that came.

use picache::{Engine, Profile, Site, SiteOptions, SiteState};
use picache_testkit::numbers;
use picache_testkit::port::{Port, Way};

use super::{LIMIT, family, keys};

const HOT: u64 = 500;

/// A counting site in each state that has more receivers than it names.
fn each_full_site(check: impl Fn(&Port<'_>, &dyn Fn(u64))) {
    let counting = SiteOptions::new().limit(LIMIT as usize).counting(true);
    for way in Way::USUAL_AND_SLOT {
        for (options, state) in
            [(counting, SiteState::Hashed), (counting.bound(), SiteState::Bound)]
        {
            println!("{way:?}, {state}");
            let site = family().site_with(0, options).unwrap();
            let port = Port::open(&site, way);
            let call = |key| {
                let answered = if state == SiteState::Bound { 0 } else { key };
                // SAFETY: nothing is loaded, and every action is a constant.
                assert_eq!(unsafe { port.call(key, 0) }, numbers::sum(0, answered, 0));
            };
            (0..32).for_each(call);
            check(&port, &call);
            assert_eq!(site.profile().state, state);
        }
    }
}

fn calls_of(site: &Site, key: u64) -> Option<u64> {
    site.profile().cases.iter().find(|case| case.key == key)?.calls
}

fn all_calls(site: &Site) -> u64 {
    let Profile { cases, other_calls, .. } = site.profile();
    cases.iter().filter_map(|case| case.calls).chain(other_calls).sum()
}

#[test]
fn a_hot_class_takes_the_place_of_the_rarest_and_no_call_goes_uncounted() {
    each_full_site(|port, call| {
        [0, 1, 3].into_iter().for_each(call);
        (0..1000).for_each(|_| call(HOT));
        assert_eq!(keys(port.site), [0, 1, 3, HOT]);
        // The first sample starts at 61 calls of other receivers, of which 28 came before.
        assert_eq!(calls_of(port.site, HOT), Some(1000 - (61 - 28) - 3));
        assert_eq!(all_calls(port.site), 32 + 3 + 1000);
        port.site.reorder();
        let is_bound = port.site.profile().state == SiteState::Bound;
        assert_eq!(keys(port.site)[0], if is_bound { 0 } else { HOT });
    });
}

#[test]
fn a_hot_class_is_found_after_a_long_life_and_among_other_calls() {
    each_full_site(|port, call| {
        (0..20_000).for_each(|index| call(index % 32));
        for index in 0..5_000 {
            call(HOT);
            call(index % 32);
        }
        assert!(calls_of(port.site, HOT) > Some(3_000), "{}", port.site.dump());
        assert_eq!(all_calls(port.site), 32 + 30_000);
    });
}

#[test]
fn classes_that_are_equally_common_do_not_change_places() {
    for classes in [LIMIT + 1, 32] {
        each_full_site(|port, call| {
            (0..1000).for_each(|index| call(index % classes));
            let before = (keys(port.site), port.site.profile().patches);
            (0..20_000).for_each(|index| call(index % classes));
            assert_eq!((keys(port.site), port.site.profile().patches), before);
        });
    }
}

#[test]
fn samples_ask_the_resolver_nothing() {
    each_full_site(|port, call| {
        let misses = || port.site.family().engine().stats().misses;
        (0..32).chain([HOT]).for_each(call);
        let before = misses();
        (0..5000).for_each(|index| call(index % 32));
        (0..5000).for_each(|_| call(HOT));
        assert_eq!((misses(), keys(port.site).contains(&HOT)), (before, true));
    });
}

#[test]
fn with_recovery_off_a_profile_keeps_its_first_cases() {
    let family = numbers::summing(&Engine::new().unwrap()).recovery(false).build().unwrap();
    let options = SiteOptions::new().limit(LIMIT as usize).counting(true);
    let site = family.site_with(0, options).unwrap();
    numbers::check(&Port::open(&site, Way::FASTEST), (0..32).chain([HOT; 1000]));
    assert_eq!(keys(&site), [0, 1, 2, 3]);
    assert_eq!(all_calls(&site), 1032);
}
