//! A table turns away keys that die young, and takes those that live.

use picache::{Engine, Family, Scope, WordRole};
use picache_testkit::numbers;
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::reclaim;

use super::{megamorphic_site, questions};

fn family() -> Family {
    numbers::summing(&Engine::new().unwrap()).build().unwrap()
}

/// The address of the class with this number.
fn class(number: u64) -> u64 {
    0x10_0000 + 0x48 * number
}

#[test]
fn classes_that_are_used_once_mostly_stay_out_of_a_large_table() {
    for way in Way::USUAL_AND_SLOT {
        let family = family();
        let site = megamorphic_site(&family);
        let port = Port::open(&site, way);
        let answers = || family.engine().stats().hashed_answers;
        questions(&port, (0..2048).map(class));
        assert_eq!(answers(), 2048);
        assert_eq!(questions(&port, (2048..22_048).map(class)), 20_000);
        assert!(answers() - 2048 < 20_000 / 100, "{way:?}: {}", answers());
    }
}

#[test]
fn a_large_working_set_comes_to_be_cached_within_a_few_passes() {
    const KEYS: u64 = 100_000;
    let family = family();
    let site = megamorphic_site(&family);
    let port = Port::open(&site, Way::FASTEST);
    let passes = [(); 5].map(|()| questions(&port, (0..KEYS).map(class)));
    assert!(passes[2] < KEYS / 50 && passes[4] == 0, "{passes:?}");
}

/// How a VM says that the classes at some addresses have died.
type Death = fn(&Family, &[u64]);

const DEATHS: [Death; 2] = [
    |family, keys| {
        let mut batch = family.engine().batch();
        for &key in keys {
            batch.invalidate(family, Scope::key(key)).unwrap();
        }
        batch.finish().unwrap();
    },
    |family, keys| {
        let moved = |role, word| (role != WordRole::Key || !keys.contains(&word)).then_some(word);
        // SAFETY: there is one thread, and it is in no call.
        unsafe { family.relocate(moved) }.unwrap();
    },
];

#[test]
fn classes_that_die_young_stop_being_cached_though_their_addresses_come_again() {
    const GENERATIONS: u64 = 50;
    let addresses = Vec::from_iter((0..300).map(class));
    for way in Way::USUAL_AND_SLOT {
        for (index, die) in DEATHS.into_iter().enumerate() {
            let family = family();
            let site = megamorphic_site(&family);
            let port = Port::open(&site, way);
            let generation = || {
                assert_eq!(questions(&port, addresses.iter().copied()), 300);
                let cached = family.engine().stats().hashed_answers;
                die(&family, &addresses);
                cached
            };
            assert_eq!(generation(), 300);
            let cached = Vec::from_iter((0..GENERATIONS).map(|_| generation()));
            let share = 100 * cached.iter().sum::<u64>() / (300 * GENERATIONS);
            assert!(share < 10, "{way:?}, death {index}: {cached:?}");

            // A class that lives is still cached.
            assert!(questions(&port, [7; 1000]) < 50, "{way:?}");
            assert_eq!(questions(&port, [7]), 0);
        }
    }
}

#[test]
fn one_selectors_churn_does_not_make_anothers_table_wary() {
    let family = family();
    for key in (0..3000).map(class) {
        family.lookup(1, key);
    }
    let site = megamorphic_site(&family);
    assert_eq!(questions(&Port::open(&site, Way::FASTEST), (0..100).chain(0..100)), 100);
}

#[test]
fn the_same_calls_cache_the_same_answers_on_every_run() {
    let run = || {
        let family = numbers::summing(&Engine::new().unwrap()).hashed_limit(500).build().unwrap();
        let site = megamorphic_site(&family);
        let port = Port::open(&site, Way::FASTEST);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            questions(&port, (0..100).map(|_| class(random.u64(..2000))));
            reclaim(family.engine());
        }
        let mut keys = Vec::new();
        family.visit(|case| keys.push(case.key));
        let stats = family.engine().stats();
        assert!(stats.evictions > 0);
        (keys, stats.misses, stats.evictions)
    };
    assert_eq!(run(), run());
}
