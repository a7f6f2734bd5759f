//! Full tables evict an answer for one that is in use.

use picache::{Action, Engine, Key, Scope};
use picache_testkit::numbers;
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::{reclaim, reclaim_times};

use super::{megamorphic_site, questions};

const BUDGET: u64 = 1 << 20;

#[test]
fn a_full_table_takes_an_answer_that_is_asked_for_twice() {
    for way in Way::USUAL_AND_SLOT {
        for recovers in [true, false] {
            let engine = Engine::new().unwrap();
            let family = numbers::summing(&engine).hashed_limit(10).recovery(recovers);
            let site = megamorphic_site(&family.build().unwrap());
            let port = Port::open(&site, way);
            assert_eq!(questions(&port, 0..10), 10);
            assert_eq!((questions(&port, 10..20), engine.stats().evictions), (10, 0));
            assert_eq!(questions(&port, 0..10), 0);

            assert_eq!(questions(&port, [50; 100]), 2, "{way:?}");
            let stats = engine.stats();
            assert_eq!((stats.hashed_answers, stats.evictions), (10, 1));
            assert_eq!((0..10).filter(|&key| site.peek(key).is_none()).count(), 1);
        }
    }
}

#[test]
fn names_that_are_used_once_do_not_keep_a_hot_answer_out() {
    for way in Way::USUAL_AND_SLOT {
        let engine = Engine::new().unwrap();
        let family = numbers::summing(&engine).hashed_limit(100).build().unwrap();
        let site = megamorphic_site(&family);
        let port = Port::open(&site, way);
        for name in 1..1000 {
            assert_eq!(family.lookup(name, 7), numbers::answer(name, 7, 0));
        }
        assert_eq!(engine.stats().hashed_answers, 100);
        // A site that is turned away again and again asks the tables less often.
        questions(&port, (0..50).cycle().take(1000));
        assert_eq!(questions(&port, 0..50), 0, "{way:?}");
        assert_eq!(engine.stats().hashed_answers, 100);
    }
}

#[test]
fn an_answer_that_has_proved_useful_outlasts_those_that_have_not() {
    let engine = Engine::new().unwrap();
    let family = numbers::summing(&engine).hashed_limit(10).build().unwrap();
    let misses_for = |key| {
        let before = engine.stats().misses;
        assert_eq!(family.lookup(0, key), numbers::answer(0, key, 0));
        engine.stats().misses - before
    };
    assert_eq!((0..10).map(misses_for).sum::<u64>(), 10);
    reclaim_times(&engine, 40);
    assert_eq!(misses_for(0), 0);
    for key in 100..130 {
        assert_eq!([key; 3].map(misses_for), [1, 1, 0]);
    }
    assert_eq!([0, 1].map(misses_for), [0, 1]);
}

#[test]
fn an_evicted_answer_is_resolved_afresh_by_every_way() {
    let engine = Engine::new().unwrap();
    let family = numbers::summing(&engine).hashed_limit(1).build().unwrap();
    let site = megamorphic_site(&family);
    let ports = Way::USUAL_AND_SLOT.map(|way| Port::open(&site, way));
    for port in &ports {
        for _ in 0..3 {
            site.lookup_with(1, |_| Action::constant(0));
        }
        reclaim(&engine);
        // SAFETY: nothing is loaded, and every action is a constant.
        assert_eq!(unsafe { port.call(1, 0) }, 0);
        questions(port, [2; 3]);
        // This finds nothing to remove, so no copy of the table may have kept the answer.
        family.invalidate(Scope::key(1)).unwrap();
        assert_eq!(questions(port, [1]), 1);
        family.invalidate(Scope::all()).unwrap();
    }
}

#[test]
fn the_budget_bounds_the_bytes_of_each_familys_tables() {
    for (tokens, selectors) in [(0, 1), (8, 1), (0, u64::MAX)] {
        let engine = Engine::builder().budget(BUDGET as usize).build().unwrap();
        let family = engine.family(Key::arg(0), move |_| {
            (0..tokens).fold(Action::constant(0).into(), picache::Answer::depends_on)
        });
        let family = family.build().unwrap();
        for key in 0..4000 {
            family.lookup(key % selectors, key);
            family.lookup(key % selectors, key);
            assert!(engine.stats().hashed_bytes <= BUDGET);
        }
        let full = engine.stats();
        assert!(full.hashed_bytes > BUDGET - 4096 && full.evictions > 0, "{full:?}");
        family.invalidate(Scope::all()).unwrap();
        assert_eq!(engine.stats().hashed_bytes, 0);
    }
}

#[test]
fn an_answer_that_is_larger_than_the_budget_evicts_nothing() {
    let engine = Engine::builder().budget(BUDGET as usize).build().unwrap();
    let family = numbers::summing(&engine).build().unwrap();
    family.lookup(0, 1);
    let huge = (0..20_000).fold(Action::constant(0).into(), picache::Answer::depends_on);
    for _ in 0..3 {
        assert_eq!(family.lookup_with(0, 2, |_| huge.clone()), Action::constant(0));
    }
    assert_eq!((engine.stats().hashed_answers, engine.stats().evictions), (1, 0));
}

#[test]
fn evictions_with_no_reclaim_leave_room_for_sites_to_cache() {
    let engine = Engine::builder().budget(BUDGET as usize).build().unwrap();
    let family = numbers::summing(&engine).hashed_limit(10).build().unwrap();
    for key in (0..20_000).flat_map(|key| [key, key]) {
        family.lookup(0, key);
    }
    let garbage = engine.stats().garbage_bytes;
    assert!((BUDGET / 2..BUDGET / 2 + 4096).contains(&garbage), "{garbage}");
    let site = family.site(0);
    assert_eq!(questions(&Port::open(&site, Way::FASTEST), [1, 1]), 1);
}
