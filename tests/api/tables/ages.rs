//! Answers that nothing uses go, and those that are in use stay.

use picache::{Action, Engine, Family, Scope, WordRole};
use picache_testkit::numbers;
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::{reclaim, reclaim_times};

use super::{megamorphic_site, questions};

/// The reclaims after which a new answer is hidden, and after which it is evicted.
const UNTIL_HIDDEN: usize = 33;
const UNTIL_EVICTED: usize = 65;

fn family() -> Family {
    numbers::summing(&Engine::new().unwrap()).build().unwrap()
}

#[test]
fn an_answer_that_nothing_uses_is_evicted_after_an_exact_number_of_reclaims() {
    let family = family();
    let engine = family.engine();
    for key in 0..100 {
        family.lookup(key % 7, key);
    }
    reclaim_times(engine, UNTIL_EVICTED - 1);
    assert_eq!((engine.stats().hashed_answers, engine.stats().evictions), (100, 0));
    reclaim(engine);
    let stats = engine.stats();
    assert_eq!((stats.hashed_answers, stats.evictions), (0, 100));
    assert_eq!((stats.hashed_bytes, stats.garbage_bytes), (0, 0));
    family.visit(|case| panic!("{case:?} is left"));
}

/// Each reclaim here frees what was garbage an epoch earlier, so the family can be freed between an
/// eviction and the reclaim that would free the answer.
#[test]
fn a_family_that_is_retired_as_its_answers_go_leaves_no_garbage() {
    for age in UNTIL_EVICTED - 8..UNTIL_EVICTED + 4 {
        let engine = Engine::new().unwrap();
        let mut family = Some(numbers::summing(&engine).build().unwrap());
        for key in 0..100 {
            family.as_ref().unwrap().lookup(key % 7, key);
        }
        let mut earlier = engine.epoch().unwrap();
        for round in 0..age + 8 {
            if round == age {
                // SAFETY: the family has had only lookups, which have returned.
                unsafe { family.take().unwrap().retire() }.unwrap();
            }
            let due = std::mem::replace(&mut earlier, engine.epoch().unwrap());
            // SAFETY: there is one thread, and it is in no lookup.
            unsafe { engine.reclaim(due) }.unwrap();
        }
        reclaim(&engine);
        assert_eq!(engine.stats().garbage_bytes, 0, "retired after {age} reclaims");
    }
}

#[test]
fn answers_in_use_never_ask_the_resolver_again_while_the_others_go() {
    for way in Way::USUAL_AND_SLOT {
        let family = family();
        let site = megamorphic_site(&family);
        let port = Port::open(&site, way);
        assert_eq!(questions(&port, 0..200), 200);
        for round in 0..300 {
            reclaim(family.engine());
            assert_eq!(questions(&port, 0..20), 0, "{way:?}, round {round}");
        }
        let stats = family.engine().stats();
        assert_eq!((stats.hashed_answers, stats.evictions), (20, 180), "{way:?}");
        assert_eq!(questions(&port, 0..200), 180);
    }
}

#[test]
fn an_answer_that_is_used_once_in_each_32_reclaims_stays() {
    let family = family();
    for _ in 0..100 {
        family.lookup(0, 1);
        reclaim_times(family.engine(), 32);
    }
    assert_eq!(family.engine().stats().misses, 1);
}

/// A family whose one answer, for the selector 0 and the key 1, is hidden.
fn with_hidden_answer() -> Family {
    let family = family();
    family.lookup_with(0, 1, |_| Action::constant(5).depends_on(9));
    reclaim_times(family.engine(), UNTIL_HIDDEN);
    family
}

#[test]
fn a_hidden_answer_fails_a_peek_until_a_miss_brings_it_back() {
    let family = with_hidden_answer();
    let site = megamorphic_site(&family);
    assert_eq!(site.peek(1), None);
    assert_eq!((site.lookup(1), site.peek(1)), (Action::constant(5), Some(Action::constant(5))));
}

#[test]
fn every_invalidation_finds_a_hidden_answer() {
    let scopes = [
        Scope::all(),
        Scope::key(1),
        Scope::selector(0),
        Scope::pair(0, 1),
        Scope::token(9),
        Scope::matching(&|case| case.key == 1),
    ];
    for scope in scopes {
        let family = with_hidden_answer();
        family.invalidate(scope.clone()).unwrap();
        assert_eq!(family.lookup(0, 1), numbers::answer(0, 1, 0), "{scope:?}");
    }
    let family = with_hidden_answer();
    family.replace(Action::constant(5), Action::constant(6)).unwrap();
    assert_eq!(family.lookup(0, 1), Action::constant(6));
}

#[test]
fn a_collector_sees_and_moves_a_hidden_answer() {
    for is_minor in [false, true] {
        let family = with_hidden_answer();
        let mut keys = Vec::new();
        family.visit(|case| keys.push(case.key));
        assert_eq!(keys, [1]);
        let moved = |role, word| if role == WordRole::Key { word + 1 } else { word };
        // SAFETY: there is one thread, and it is in no call.
        let report = unsafe {
            if is_minor {
                family.relocate_young(|role, word| picache::Fate::Old(moved(role, word)))
            } else {
                family.relocate(|role, word| Some(moved(role, word)))
            }
        };
        report.unwrap();
        assert_eq!(family.lookup(0, 2), Action::constant(5));
        assert_eq!(family.lookup(0, 1), numbers::answer(0, 1, 0));
    }
}

#[test]
fn collections_do_not_keep_an_unused_answer_alive() {
    for is_minor in [false, true] {
        let family = family();
        family.lookup(0, 1);
        for _ in 0..2 * UNTIL_EVICTED {
            // SAFETY: there is one thread, and it is in no call.
            let report = unsafe {
                if is_minor {
                    family.relocate_young(|_, word| picache::Fate::Young(word + 1))
                } else {
                    family.relocate(|_, word| Some(word + 1))
                }
            };
            report.unwrap();
            reclaim(family.engine());
        }
        assert_eq!(family.engine().stats().hashed_answers, 0, "minor: {is_minor}");
    }
}
