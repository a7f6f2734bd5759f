//! A trial gives up code that works, so none starts while memory is short.

use picache::{Engine, Family, SiteOptions};
use picache_testkit::numbers::{self, check};
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::{TRIAL_RECLAIMS, reclaim, reclaim_times};

use super::{LIMIT, keys, run, site, trials};

const BUDGET: usize = 1 << 20;

fn family() -> Family {
    numbers::summing(&Engine::builder().budget(BUDGET).build().unwrap()).build().unwrap()
}

#[test]
fn a_trial_waits_for_code_memory() {
    let family = family();
    let site = site(&family);
    let port = Port::open(&site, Way::Attached);
    check(&port, 0..LIMIT);
    let ballast = family.engine().allocate(BUDGET / 10 * 9).unwrap();
    run(&port, [1], 50);
    assert_eq!(trials(&family), 0);

    drop(ballast);
    run(&port, [1], 2 + TRIAL_RECLAIMS);
    assert_eq!((trials(&family), keys(&site)), (1, vec![1]));
}

#[test]
fn a_trial_waits_for_garbage_to_be_freed() {
    let family = family();
    let engine = family.engine();
    let site = site(&family);
    check(&Port::open(&site, Way::Lookup), 0..LIMIT);
    reclaim_times(engine, TRIAL_RECLAIMS - 1);
    for selector in 1.. {
        family.site_with(selector, SiteOptions::new()).unwrap().lookup(0);
        if engine.stats().garbage_bytes > BUDGET as u64 / 2 {
            break;
        }
    }
    reclaim(engine);
    assert_eq!(trials(&family), 0);
    reclaim(engine);
    assert_eq!(trials(&family), 1);
}

#[test]
fn a_site_whose_trial_has_begun_runs_the_right_answers_when_code_memory_fills() {
    for width in [LIMIT, 32] {
        let family = family();
        let engine = family.engine();
        let site = site(&family);
        let port = Port::open(&site, Way::Attached);
        check(&port, (0..width).chain(0..width));
        reclaim_times(engine, TRIAL_RECLAIMS);
        let misses = engine.stats().misses;
        let ballast = Vec::from_iter(std::iter::from_fn(|| engine.allocate_packed(48).ok()));
        run(&port, [1; 50], 20);
        drop(ballast);
        run(&port, [1], 2);
        assert_eq!((keys(&site), engine.stats().misses), (vec![1], misses));
    }
}
