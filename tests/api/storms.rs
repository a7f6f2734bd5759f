//! Which invalidations make a storm: only those of cases that have not lived to see a reclaim.

use picache::{Engine, Scope, Site, SiteOptions, SiteState};
use picache_testkit::numbers::{self, check};
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::{reclaim, reclaim_times};

/// The default relink limit.
const LIMIT: usize = 16;

fn site(options: SiteOptions) -> Site {
    numbers::summing(&Engine::new().unwrap()).build().unwrap().site_with(0, options).unwrap()
}

/// Links the site, lets `reclaims` pass, and invalidates its case.
fn link_and_lose(port: &Port<'_>, reclaims: usize) {
    let family = port.site.family();
    check(port, [1]);
    reclaim_times(family.engine(), reclaims);
    family.invalidate(Scope::key(1)).unwrap();
}

fn storms(site: &Site) -> u64 {
    site.family().engine().stats().storms
}

#[test]
fn any_number_of_rare_invalidations_leave_a_site_as_it_was() {
    let plain = SiteOptions::new();
    for way in Way::USUAL_AND_SLOT {
        for (options, state) in [(plain, SiteState::Monomorphic), (plain.bound(), SiteState::Bound)]
        {
            let site = site(options);
            let port = Port::open(&site, way);
            for _ in 0..300 {
                link_and_lose(&port, 1);
            }
            check(&port, [1]);
            assert_eq!((site.profile().state, storms(&site)), (state, 0), "{way:?}");
        }
    }
}

#[test]
fn a_case_that_outlives_a_reclaim_starts_the_count_again() {
    for way in Way::USUAL_AND_SLOT {
        let site = site(SiteOptions::new());
        let port = Port::open(&site, way);
        for _ in 0..3 {
            link_and_lose(&port, 1);
            for _ in 1..LIMIT {
                link_and_lose(&port, 0);
            }
        }
        assert_eq!(storms(&site), 0, "{way:?}");
        link_and_lose(&port, 0);
        assert_eq!((site.profile().state, storms(&site)), (SiteState::Hashed, 1), "{way:?}");
    }
}

#[test]
fn reclaims_while_a_site_is_unlinked_do_not_hide_a_storm() {
    let site = site(SiteOptions::new());
    let port = Port::open(&site, Way::FASTEST);
    for _ in 0..LIMIT {
        assert_eq!(storms(&site), 0);
        link_and_lose(&port, 0);
        reclaim(site.family().engine());
    }
    assert_eq!(storms(&site), 1);
}

#[test]
fn a_site_links_again_once_its_storm_is_over() {
    let plain = SiteOptions::new();
    let kinds = [
        (plain, SiteState::Monomorphic),
        (plain.bound(), SiteState::Bound),
        (plain.bound_to_key(1), SiteState::Bound),
    ];
    for way in Way::USUAL_AND_SLOT {
        for (options, state) in kinds {
            let site = site(options);
            let port = Port::open(&site, way);
            for storm in 1..=2 {
                for _ in 0..LIMIT {
                    link_and_lose(&port, 0);
                }
                assert_eq!((site.profile().state, storms(&site)), (SiteState::Hashed, storm));
                for _ in 0..20 {
                    reclaim(site.family().engine());
                    check(&port, [1]);
                }
                assert_eq!(site.profile().state, state, "{way:?}");
                link_and_lose(&port, 1);
            }
        }
    }
}

#[test]
fn a_storm_that_goes_on_is_seldom_tried_again() {
    const ROUNDS: u64 = 200;
    for options in [SiteOptions::new(), SiteOptions::new().bound()] {
        let site = site(options);
        let port = Port::open(&site, Way::FASTEST);
        for _ in 0..ROUNDS {
            for _ in 0..2 * LIMIT {
                link_and_lose(&port, 0);
            }
            assert_eq!(site.profile().state, SiteState::Hashed);
            reclaim(site.family().engine());
        }
        // It is linked again after rests of 4, 8, 16, 32 and 64 rounds.
        let patches = site.profile().patches;
        assert!(patches <= 6 * (2 * LIMIT as u64 + 2), "{patches} patches");
    }
}
