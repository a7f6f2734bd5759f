//! A VM that has built upon a case hears of its end, even if the site has forgotten it or the table
//! has evicted it.

use picache::{Action, Case, Engine, Error, Family, Key, Scope, Site, SiteOptions, WordRole};
use picache_testkit::numbers::{self, check};
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::{TRIAL_RECLAIMS, reclaim_times};

use super::{LIMIT, keys, narrow_to};

const USER_WORD: u64 = 77;
/// The key that a site goes on meeting, and one that it forgets.
const KEPT: u64 = 2;
const FORGOTTEN: u64 = 1;

fn token(key: u64) -> u64 {
    1000 + key
}

fn family(engine: &Engine) -> Family {
    let resolver = |miss: &mut picache::Miss<'_>| {
        numbers::answer(0, miss.key(), 0).depends_on(token(miss.key()))
    };
    engine.family(Key::arg(0), resolver).build().unwrap()
}

/// A site that has met `width` receivers.
fn grown(family: &Family, width: u64) -> Site {
    let options = SiteOptions::new().limit(LIMIT as usize).user_word(USER_WORD);
    let site = family.site_with(0, options).unwrap();
    check(&Port::open(&site, Way::Lookup), 0..width);
    site
}

fn narrow(site: &Site) {
    narrow_to(&Port::open(site, Way::FASTEST), [KEPT]);
    assert_eq!(site.peek(FORGOTTEN), None);
}

fn is_forgotten(case: &Case) -> bool {
    case.key == FORGOTTEN
}

/// The scopes that have the forgotten answer, and not the kept one.
fn scopes() -> [Scope<'static>; 4] {
    [
        Scope::key(FORGOTTEN),
        Scope::pair(0, FORGOTTEN),
        Scope::token(token(FORGOTTEN)),
        Scope::matching(&is_forgotten),
    ]
}

/// The user words of the sites that an invalidation reports.
fn reported(family: &Family, scope: Scope<'_>) -> Vec<u64> {
    Vec::from_iter(family.invalidate(scope).unwrap().sites.iter().map(|it| it.user_word))
}

fn visited_keys(family: &Family) -> Vec<u64> {
    let mut keys = Vec::new();
    family.visit(|case| keys.push(case.key));
    keys
}

#[test]
fn a_forgotten_case_that_was_shown_is_reported_once_with_no_event() {
    for width in [LIMIT, 32] {
        for scope in scopes() {
            let engine = Engine::builder().on_event(|event| {
                assert!(!matches!(event.reason, picache::Reason::Invalidated(_)), "{event:?}");
            });
            let family = family(&engine.build().unwrap());
            let site = grown(&family, width);
            site.profile();
            narrow(&site);
            assert_eq!(reported(&family, Scope::key(20)), [], "it was in no profile");
            assert_eq!(reported(&family, scope.clone()), [USER_WORD], "{scope:?}");
            assert_eq!(reported(&family, scope), []);
            assert_eq!(keys(&site), [KEPT]);
        }
    }
}

#[test]
fn each_case_that_a_site_has_forgotten_gets_its_own_report() {
    let family = family(&Engine::new().unwrap());
    let site = grown(&family, LIMIT);
    site.profile();
    narrow(&site);
    assert_eq!(reported(&family, Scope::site(&family.site(0))), [], "that is another site");
    assert_eq!([0, 1, 3].map(|key| reported(&family, Scope::key(key)).len()), [1, 1, 1]);
    assert_eq!(visited_keys(&family), [KEPT]);
}

#[test]
fn a_reset_lets_go_of_forgotten_cases() {
    let family = family(&Engine::new().unwrap());
    let site = grown(&family, LIMIT);
    site.profile();
    narrow(&site);
    site.reset().unwrap();
    assert_eq!(visited_keys(&family), []);
}

#[test]
fn replacing_a_forgotten_answer_reports_its_site() {
    let family = family(&Engine::new().unwrap());
    let site = grown(&family, LIMIT);
    site.profile();
    narrow(&site);
    let report = family.replace(numbers::answer(0, FORGOTTEN, 0), Action::constant(0)).unwrap();
    assert_eq!(Vec::from_iter(report.sites.iter().map(|it| it.site)), [site.id()]);
}

#[test]
fn a_case_that_was_forgotten_and_met_again_reports_its_site_once() {
    let family = family(&Engine::new().unwrap());
    let site = grown(&family, LIMIT);
    site.profile();
    narrow(&site);
    site.lookup(FORGOTTEN);
    assert_eq!(reported(&family, Scope::key(FORGOTTEN)), [USER_WORD]);
}

#[test]
fn nothing_is_kept_for_a_site_that_never_showed_its_profile_or_has_gone() {
    let family = family(&Engine::new().unwrap());
    let [unread, dropped] = [grown(&family, LIMIT), grown(&family, LIMIT)];
    dropped.profile();
    reclaim_times(family.engine(), TRIAL_RECLAIMS);
    dropped.lookup(KEPT);
    narrow(&unread);
    assert_eq!(visited_keys(&family), [0, 1, 2, 3]);
    drop(dropped);
    assert_eq!(visited_keys(&family), [KEPT]);
    assert_eq!(reported(&family, Scope::key(FORGOTTEN)), []);
}

#[test]
fn a_collector_moves_a_forgotten_case_and_reports_its_death() {
    for dies in [false, true] {
        let family = family(&Engine::new().unwrap());
        let site = grown(&family, LIMIT);
        site.profile();
        narrow(&site);
        let moved = |role, word| match (role, word) {
            (WordRole::Key, FORGOTTEN) => (!dies).then_some(500),
            _ => Some(word),
        };
        // SAFETY: there is one thread, and it is in no call.
        assert_eq!(unsafe { family.relocate(moved) }.unwrap().sites.len(), usize::from(dies));
        assert_eq!(reported(&family, Scope::key(FORGOTTEN)), []);
        assert_eq!(reported(&family, Scope::key(500)).len(), usize::from(!dies));
    }
}

#[test]
fn a_case_that_a_counting_site_has_displaced_is_reported() {
    let family = family(&Engine::new().unwrap());
    let options = SiteOptions::new().limit(1).counting(true).user_word(USER_WORD);
    let site = family.site_with(0, options).unwrap();
    site.lookup(FORGOTTEN);
    assert_eq!(keys(&site), [FORGOTTEN]);
    check(&Port::open(&site, Way::FASTEST), [KEPT; 100]);
    assert_eq!(keys(&site), [KEPT]);
    assert_eq!(reported(&family, Scope::token(token(FORGOTTEN))), [USER_WORD]);
}

#[test]
fn a_watch_fires_for_a_case_that_has_been_forgotten_and_evicted() {
    for width in [LIMIT, 32] {
        for scope in scopes() {
            let engine = Engine::new().unwrap();
            let family = family(&engine);
            let site = grown(&family, width);
            site.lookup(FORGOTTEN);
            let watch = engine.watch(5);
            watch.add_case(&site, &site.profile().cases[FORGOTTEN as usize]).unwrap();
            narrow(&site);
            reclaim_times(&engine, 70);
            assert_eq!((engine.stats().hashed_answers, watch.has_fired()), (0, false));
            assert_eq!(family.invalidate(scope.clone()).unwrap().watches, [5], "{scope:?}");
        }
    }
}

#[test]
fn a_case_can_be_watched_on_trial_but_not_once_it_is_forgotten() {
    let engine = Engine::new().unwrap();
    let site = grown(&family(&engine), LIMIT);
    let case = site.profile().cases[FORGOTTEN as usize];
    reclaim_times(&engine, TRIAL_RECLAIMS);
    assert_eq!(engine.watch(0).add_case(&site, &case), Ok(()));
    narrow(&site);
    assert_eq!(engine.watch(0).add_case(&site, &case), Err(Error::StaleCase));
}
