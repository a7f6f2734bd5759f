//! When trials come: seldom at a site that does not change, and soon enough at one that does.

use picache::SiteState;
use picache_testkit::numbers::check;
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::TRIAL_RECLAIMS;

use super::{LIMIT, family, keys, run, site, trials};

#[test]
fn the_rest_of_a_steady_site_doubles_up_to_a_limit() {
    for way in Way::USUAL_AND_SLOT {
        for width in [LIMIT, LIMIT + 1] {
            let family = family();
            let site = site(&family);
            let port = Port::open(&site, way);
            check(&port, (0..width).chain(0..width));
            let (before, misses) = (site.profile(), family.engine().stats().misses);
            let (mut rests, mut rest) = (Vec::new(), 0);
            while rests.len() < 10 && rest <= 1024 {
                run(&port, 0..width, 1);
                rest += 1;
                if trials(&family) > rests.len() as u64 {
                    // The last reclaim is that of the epoch that began the trial.
                    rests.push(rest - 1);
                    rest = 0;
                }
            }
            assert_eq!(rests, [4, 8, 16, 32, 64, 128, 256, 512, 1024, 1024], "{way:?}");
            let after = site.profile();
            assert_eq!((after.state, after.cases), (before.state, before.cases));
            assert_eq!(family.engine().stats().misses, misses, "{way:?}, {width}");
        }
    }
}

#[test]
fn a_site_whose_receivers_take_turns_slowly_forgets_none() {
    for (width, state) in [(LIMIT, SiteState::Polymorphic), (32, SiteState::Hashed)] {
        for rounds_each in 1..TRIAL_RECLAIMS {
            let family = family();
            let site = site(&family);
            let port = Port::open(&site, Way::FASTEST);
            check(&port, 0..width);
            for key in (0..width).cycle().take(200) {
                run(&port, [key], rounds_each);
                assert_eq!((site.profile().state, keys(&site)), (state, vec![0, 1, 2, 3]));
            }
            assert!(trials(&family) >= 4);
        }
    }
}

#[test]
fn a_site_recovers_as_quickly_from_each_of_many_megamorphic_phases() {
    for way in Way::USUAL_AND_SLOT {
        let site = site(&family());
        let port = Port::open(&site, way);
        for phase in 0..12 {
            check(&port, 0..32);
            run(&port, [phase], 2 * TRIAL_RECLAIMS - 1);
            assert_eq!(site.profile().state, SiteState::Hashed);
            run(&port, [phase], 1);
            assert_eq!(keys(&site), [phase], "{way:?}");
        }
    }
}

#[test]
fn a_site_that_has_been_steady_for_long_still_recovers() {
    let site = site(&family());
    let port = Port::open(&site, Way::FASTEST);
    run(&port, 0..8, 3000);
    run(&port, [5], 1024 + 2 * TRIAL_RECLAIMS);
    assert_eq!(keys(&site), [5]);
}

#[test]
fn a_rare_receiver_is_forgotten_less_and_less_often() {
    let family = family();
    let site = site(&family);
    let port = Port::open(&site, Way::FASTEST);
    for _ in 0..100 {
        check(&port, [1]);
        run(&port, [0], 20);
    }
    // Each trial costs the rare receiver one question, and there is one for each doubling.
    let stats = family.engine().stats();
    assert!((5..=9).contains(&stats.trials), "{stats:?}");
    assert!(stats.misses <= 2 + stats.trials, "{stats:?}");
}
