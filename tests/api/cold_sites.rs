//! A growing site shares the cold stub, and gets a stub of its own once it is hot.

use picache::{Engine, Family, Scope, Site, SiteOptions, SiteState};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::numbers::{self, check};
use picache_testkit::port::{COLD_CALLS, Method, Port, Way, is_cold};
use picache_testkit::rounds::reclaim;
use picache_testkit::world::{STAGES, World};

fn family() -> Family {
    numbers::summing(&Engine::new().unwrap()).build().unwrap()
}

fn call_times(port: &Port<'_>, key: u64, times: usize) {
    check(port, std::iter::repeat_n(key, times));
}

/// Other tests rely on this, to try the cold stub and a polymorphic stub in turn.
#[test]
fn a_world_warms_a_site_to_the_stage_that_is_asked_for() {
    for way in Way::MACHINE {
        for stage in STAGES {
            let world = World::new();
            let site = world.site_for(stage.state);
            let port = Port::open(&site, way);
            world.warm_to(&port, stage);
            assert_eq!(is_cold(&site), stage.is_cold, "{}", site.dump());
        }
    }
}

#[test]
fn a_site_with_a_second_case_gets_its_stub_after_an_exact_number_of_calls() {
    for way in Way::MACHINE {
        let family = family();
        let engine = family.engine();
        let site = family.site(0);
        let port = Port::open(&site, way);
        check(&port, [1]);
        assert_eq!((is_cold(&site), engine.stats().stubs), (false, 1));
        check(&port, [2]);
        let (cold, profile) = (engine.stats(), site.profile());
        assert_eq!((is_cold(&site), cold.stubs, profile.state), (true, 0, SiteState::Polymorphic));

        // Each key has a count of its own.
        call_times(&port, 1, COLD_CALLS);
        call_times(&port, 2, COLD_CALLS);
        assert_eq!(engine.stats(), cold, "{way:?}");

        check(&port, [2]);
        let hot = engine.stats();
        assert_eq!((is_cold(&site), hot.stubs), (false, 1), "{way:?}");
        assert_eq!((hot.misses, hot.patches), (cold.misses, cold.patches + 1));
        assert_eq!(site.profile(), profile);
        call_times(&port, 1, 2 * COLD_CALLS);
        assert_eq!(engine.stats(), hot);
    }
}

#[test]
fn each_new_case_makes_a_site_cold_with_all_its_calls_left() {
    for calls_before in [COLD_CALLS - 1, 2 * COLD_CALLS] {
        let site = family().site(0);
        let port = Port::open(&site, Way::Attached);
        check(&port, [1, 2]);
        call_times(&port, 1, calls_before);
        check(&port, [3]);
        call_times(&port, 1, COLD_CALLS);
        assert!(is_cold(&site));
        check(&port, [1]);
        assert!(!is_cold(&site));
    }
}

#[test]
fn each_call_of_a_site_becomes_hot_by_itself_and_a_new_one_starts_hot() {
    let family = family();
    let stub_users = || family.engine().stats().stub_users;
    let site = family.site(0);
    let ports = Way::MACHINE.map(|way| Port::open(&site, way));
    let lookup = Port::open(&site, Way::Lookup);
    check(&lookup, [1, 2]);
    call_times(&lookup, 1, 2 * COLD_CALLS);
    assert_eq!(stub_users(), 0);

    let _late = Port::open(&site, Way::Attached);
    assert_eq!(stub_users(), 1);
    for (users, port) in (2..).zip(&ports) {
        call_times(port, 1, COLD_CALLS + 1);
        assert_eq!(stub_users(), users);
    }
}

#[test]
fn reclaims_do_not_make_a_site_hot_or_lose_its_cold_cases() {
    let family = numbers::summing(&Engine::new().unwrap()).recovery(false).build().unwrap();
    let site = family.site(0);
    let port = Port::open(&site, Way::Attached);
    check(&port, [1, 2, 3]);
    let patches = family.engine().stats().patches;
    for _ in 0..20 {
        reclaim(family.engine());
        check(&port, [1, 2, 3]);
    }
    assert_eq!((is_cold(&site), family.engine().stats().patches), (true, patches));
}

#[test]
fn counting_and_megamorphic_sites_are_never_cold() {
    for options in [SiteOptions::new().counting(true), SiteOptions::new().limit(1)] {
        let site = family().site_with(0, options).unwrap();
        let port = Port::open(&site, Way::Attached);
        for key in 0..12 {
            check(&port, [key]);
            assert!(!is_cold(&site), "{}", site.dump());
        }
    }
}

/// Sites with these selectors, which give each of them other answers.
fn sites(family: &Family, count: u64) -> Vec<Site> {
    family.sites((0..count).map(|selector| (selector, SiteOptions::new().limit(16)))).unwrap()
}

fn entries(sites: &[Site]) -> Vec<Port<'_>> {
    Vec::from_iter(sites.iter().map(|site| Port::open(site, Way::Entry)))
}

/// Calls each port with `keys`. The port's place is its site's selector.
fn call_each(ports: &[Port<'_>], keys: std::ops::Range<u64>) {
    for (selector, port) in (0..).zip(ports) {
        for key in keys.clone() {
            // SAFETY: nothing is loaded, and every action is a constant.
            assert_eq!(unsafe { port.call(key, 0) }, numbers::sum(selector, key, 0));
        }
    }
}

#[test]
fn cold_sites_with_the_same_keys_keep_their_own_answers_and_need_no_more_code() {
    let family = family();
    let sites = sites(&family, 200);
    let ports = entries(&sites);
    call_each(&ports, 0..2);
    let before = family.engine().stats();
    call_each(&ports, 0..8);
    let grown = family.engine().stats();
    assert_eq!((grown.stub_bytes, grown.patches), (before.stub_bytes, before.patches));

    // Several sites share each chain, and those that leave must not take the others along.
    for site in sites.iter().step_by(3) {
        site.reset().unwrap();
    }
    reclaim(family.engine());
    call_each(&ports, 0..8);
    let after = family.engine().stats();
    assert_eq!((after.misses - grown.misses, after.stubs), (8 * 67, 0));
}

#[test]
fn sites_stay_cold_however_many_there_are() {
    const SITES: u64 = 5000;
    let family = family();
    // Each shard needs more than one cold table.
    let sites = sites(&family, SITES);
    let ports = entries(&sites);
    let misses_and_stubs = || {
        call_each(&ports, 0..3);
        let stats = family.engine().stats();
        (stats.misses, stats.stubs)
    };
    assert_eq!(misses_and_stubs(), (SITES * 3, 0));
    assert_eq!(misses_and_stubs(), (SITES * 3, 0));
    assert!(sites.iter().all(is_cold));

    family.invalidate(Scope::key(1)).unwrap();
    assert_eq!(misses_and_stubs().0, SITES * 4);
}

#[test]
fn a_call_that_is_attached_to_another_site_has_none_of_its_old_cold_cases() {
    for Forwarder { bytes, branch } in [Forwarder::aligned(), Forwarder::unaligned()] {
        let family = family();
        let code = asm::install(family.engine(), &bytes).unwrap();
        for selector in 0..4 {
            let site = family.site(selector);
            let attachment = site.attach(&code, branch).unwrap();
            // SAFETY: the code forwards to the site, whose actions are constants.
            let call = |key| unsafe { code.publish().unwrap().cast::<Method>()(key, 0) };
            for key in [selector, selector + 1, 0, 1, 2] {
                assert_eq!(call(key), numbers::sum(selector, key, 0));
            }
            assert!(is_cold(&site));
            drop(attachment);
            reclaim(family.engine());
        }
    }
}

#[test]
fn with_a_full_budget_a_hot_site_stays_at_the_cold_stub_until_there_is_room() {
    let engine = Engine::builder().budget(1 << 16).build().unwrap();
    let site = numbers::summing(&engine).recovery(false).build().unwrap().site(0);
    let port = Port::open(&site, Way::Attached);
    check(&port, [1, 2]);
    reclaim(&engine);
    let ballast = Vec::from_iter(std::iter::from_fn(|| engine.allocate_packed(1).ok()));
    check(&port, [3]);
    let full = engine.stats();
    call_times(&port, 3, 4 * COLD_CALLS);
    check(&port, [1, 2]);
    assert!(is_cold(&site));
    assert_eq!((engine.stats().misses, engine.stats().patches), (full.misses, full.patches));

    drop(ballast);
    reclaim(&engine);
    call_times(&port, 3, COLD_CALLS + 1);
    assert!(!is_cold(&site));
}

#[test]
fn with_no_room_for_the_cold_stub_a_site_keeps_its_first_stub() {
    let engine = Engine::builder().budget(1 << 16).build().unwrap();
    let site = numbers::summing(&engine).build().unwrap().site(0);
    let port = Port::open(&site, Way::Attached);
    check(&port, [1]);
    reclaim(&engine);
    let _ballast = Vec::from_iter(std::iter::from_fn(|| engine.allocate_packed(1).ok()));
    let patches = engine.stats().patches;
    check(&port, [2, 3, 1, 2, 3]);
    let stats = engine.stats();
    assert_eq!((is_cold(&site), stats.patches, stats.misses), (false, patches, 3));
}

#[test]
fn warming_up_with_no_reclaim_leaves_room_for_every_sites_own_stub() {
    const SITES: u64 = 1000;
    let engine = Engine::builder().budget(4 << 20).build().unwrap();
    let family = numbers::summing(&engine).build().unwrap();
    let sites = sites(&family, SITES);
    let ports = entries(&sites);
    let before = engine.stats().stub_bytes;
    call_each(&ports, 0..8);
    let cold = engine.stats();
    assert_eq!(cold.misses, 8 * SITES);
    assert!(cold.stub_bytes - before <= 80 * SITES, "more than one small stub each: {cold:?}");

    for _ in 0..=COLD_CALLS {
        call_each(&ports, 0..1);
    }
    call_each(&ports, 0..8);
    let hot = engine.stats();
    assert_eq!((hot.misses, hot.stubs), (cold.misses, SITES));
}

#[test]
fn threads_that_race_to_make_a_site_hot_get_their_own_answers() {
    for way in [Way::Attached, Way::Entry] {
        let site = family().site(0);
        let port = Port::open(&site, way);
        std::thread::scope(|scope| {
            for key in 0..4 {
                let port = &port;
                scope.spawn(move || call_times(port, key, 4 * COLD_CALLS));
            }
        });
        assert_eq!((is_cold(&site), site.profile().cases.len()), (false, 4));
    }
}
