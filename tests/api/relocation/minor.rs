//! A minor collection is shown only the young words, and all that have them follow it.

use picache::{Action, Engine, Family, Fate, Scope, SiteOptions, SiteState, WordRole};
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::{TRIAL_RECLAIMS, reclaim_times};

use super::{MOVES, SELECTOR, USER_WORD, call, family, key, minor, misses, shift, site};

/// The words of `role` that a minor collection is shown, in order. `fate` is that of every word.
fn shown(family: &Family, role: WordRole, fate: fn(u64) -> Fate) -> Vec<u64> {
    let mut words = Vec::new();
    minor(family, |own_role, word| {
        words.extend((own_role == role).then_some(word));
        fate(word)
    });
    words.sort_unstable();
    words
}

/// Makes every word old where it is.
fn tenure(family: &Family) {
    minor(family, |_, word| Fate::Old(word));
}

fn assert_nothing_is_young(family: &Family) {
    minor(family, |role, word| panic!("{role:?} {word:#x} is shown"));
}

#[test]
fn a_word_is_shown_from_when_it_is_cached_until_it_is_old() {
    let family = family(&Engine::new().unwrap());
    let site = site(&family, SiteOptions::new());
    site.lookup(key(0));
    family.lookup(1, key(1));
    assert_eq!(shown(&family, WordRole::Key, Fate::Young), [key(0), key(1)]);
    assert_eq!(shown(&family, WordRole::Selector, Fate::Young), [1, SELECTOR]);
    assert_eq!(shown(&family, WordRole::UserWord, Fate::Old), [USER_WORD]);
    assert_nothing_is_young(&family);

    site.lookup(key(2));
    family.lookup(1, key(3));
    let objects = [key(2) + 8, key(3) + 8];
    assert_eq!(shown(&family, WordRole::Key, Fate::Young), [key(2), key(3)]);
    assert_eq!(shown(&family, WordRole::Token, Fate::Young), objects);
    assert_eq!(shown(&family, WordRole::Reference, Fate::Old), objects);
    site.lookup(key(0));
    assert_nothing_is_young(&family);
}

#[test]
fn a_word_that_has_left_the_family_is_not_shown() {
    let engine = Engine::new().unwrap();
    let family = family(&engine);
    tenure(&family);
    site(&family, SiteOptions::new()).lookup(key(0));
    family.lookup(1, key(1));
    family.invalidate(Scope::key(key(1))).unwrap();
    engine.watch(0).add_token(&family, 5).unwrap();
    let fired = engine.watch(0);
    fired.add_token(&family, 6).unwrap();
    fired.add_token(&family, 7).unwrap();
    family.invalidate(Scope::token(6)).unwrap();
    assert_nothing_is_young(&family);
}

#[test]
fn young_words_move_beside_old_ones_in_every_kind_of_site() {
    let settings = [(0, 1), (1, 2), (4, 4), (20, 20)];
    for way in Way::USUAL_AND_SLOT {
        for ((old, young), counts) in settings.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            // Without the calls that make it hot, a polymorphic site is at the cold stub.
            for passes in [2, 140] {
                let family = family(&Engine::new().unwrap());
                let site = site(&family, SiteOptions::new().counting(counts));
                let port = Port::open(&site, way);
                let call_all = |young: u64, base: u64| {
                    let young_keys = (old..old + young).map(|class| key(class).wrapping_add(base));
                    for key in (0..old).map(key).chain(young_keys) {
                        assert_eq!(call(&port, key), key + 8, "{way:?}\n{}", site.dump());
                    }
                };
                (0..2).for_each(|_| call_all(0, 0));
                tenure(&family);
                (0..passes).for_each(|_| call_all(young, 0));
                let (asked, state) = (misses(&family), site.profile().state);

                let mut base = 0_u64;
                for by in MOVES {
                    let report = minor(&family, |role, word| match role {
                        WordRole::Selector | WordRole::UserWord => Fate::Old(word),
                        _ if word < key(old) => Fate::Old(word),
                        _ => Fate::Young(word.wrapping_add(by)),
                    });
                    base = base.wrapping_add(by);
                    call_all(young, base);
                    assert_eq!((report.sites.len(), misses(&family)), (0, asked), "{way:?}");
                    assert_eq!(site.profile().state, state);
                }
                // No code has kept the word from before the moves.
                site.lookup_with(key(old), |_| Action::constant(0));
                assert_eq!(call(&port, key(old)), 0, "{way:?}");
            }
        }
    }
}

#[test]
fn sites_that_share_a_stub_all_follow_it_in_every_shard() {
    let family = family(&Engine::new().unwrap());
    tenure(&family);
    let sites = family.sites((0..600).map(|_| (SELECTOR, SiteOptions::new()))).unwrap();
    let ports = Vec::from_iter(sites.iter().map(|site| Port::open(site, Way::FASTEST)));
    let mut key = key(0);
    for by in MOVES {
        assert!(ports.iter().all(|port| call(port, key) == key + 8));
        minor(&family, |_, word| Fate::Young(word.wrapping_add(by)));
        key = key.wrapping_add(by);
    }
    assert_eq!(misses(&family), 600);
}

#[test]
fn a_young_key_that_dies_is_invalidated_and_its_address_can_come_again() {
    for way in Way::USUAL_AND_SLOT {
        for old in [0, 2, 20] {
            let family = family(&Engine::new().unwrap());
            let site = site(&family, SiteOptions::new());
            let port = Port::open(&site, way);
            (0..old).chain(0..old).for_each(|class| _ = call(&port, key(class)));
            tenure(&family);
            site.lookup_with(key(50), |_| Action::constant(0));
            assert_eq!(call(&port, key(50)), 0);
            let asked = misses(&family);
            let report = minor(&family, |role, word| match role {
                WordRole::Key => Fate::Dead,
                _ => Fate::Old(word),
            });
            assert_eq!(report.sites.len(), usize::from(old < 8));
            for key in (0..old).chain([50]).map(key) {
                assert_eq!(call(&port, key), key + 8, "{way:?}");
            }
            assert_eq!(misses(&family), asked + 1);
        }
    }
}

#[test]
fn two_young_keys_may_swap_in_a_table_of_old_ones() {
    for way in Way::USUAL_AND_SLOT {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new());
        let port = Port::open(&site, way);
        (0..20).chain(0..20).for_each(|class| _ = call(&port, key(class)));
        tenure(&family);
        let [first, second] = [key(30), key(31)];
        assert_eq!([first, second].map(|key| call(&port, key)), [first + 8, second + 8]);
        minor(&family, |role, word| match role {
            WordRole::Key => Fate::Old(first + second - word),
            _ => Fate::Old(word),
        });
        assert_eq!([first, second].map(|key| call(&port, key)), [second + 8, first + 8]);
        assert_nothing_is_young(&family);
    }
}

#[test]
fn a_young_selector_takes_its_table_along_or_resets_its_sites() {
    for way in Way::USUAL_AND_SLOT {
        let family = family(&Engine::new().unwrap());
        tenure(&family);
        let site = site(&family, SiteOptions::new());
        let port = Port::open(&site, way);
        let call_all = || (0..20).map(key).all(|key| call(&port, key) == key + 8);
        assert!(call_all() && call_all());
        let asked = misses(&family);
        let of_selector = |fate: Fate| {
            minor(&family, |role, it| if role == WordRole::Selector { fate } else { Fate::Old(it) })
        };
        of_selector(Fate::Young(SELECTOR + 1));
        assert!(call_all());
        assert_eq!(family.lookup(SELECTOR + 1, key(15)), Action::constant(key(15) + 8));
        assert_eq!(misses(&family), asked);

        assert_eq!(of_selector(Fate::Dead).sites.len(), 1);
        assert_eq!(site.profile().state, SiteState::Unlinked);
        assert_eq!(family.engine().stats().hashed_answers, 0);
    }
}

#[test]
fn a_full_collection_leaves_young_words_young_and_old_ones_old() {
    let family = family(&Engine::new().unwrap());
    let site = site(&family, SiteOptions::new());
    site.lookup(key(0));
    family.lookup(1, key(1));
    tenure(&family);
    site.lookup(key(2));
    family.lookup(1, key(3));
    shift(&family, MOVES[0]);
    assert_eq!(shown(&family, WordRole::Key, Fate::Old), [key(2) + MOVES[0], key(3) + MOVES[0]]);
}

#[test]
fn a_watchs_young_words_move_and_die() {
    let engine = Engine::new().unwrap();
    let family = family(&engine);
    tenure(&family);
    let watches = [1, 2].map(|token| {
        let watch = engine.watch(token);
        watch.add_token(&family, token).unwrap();
        watch
    });
    let report = minor(&family, |_, token| if token == 1 { Fate::Dead } else { Fate::Old(20) });
    assert_eq!((report.watches, watches[1].has_fired()), (vec![1], false));
    assert_eq!(family.invalidate(Scope::token(20)).unwrap().watches, [2]);
}

#[test]
fn a_young_case_moves_at_every_point_of_a_trial_and_after_it_is_forgotten() {
    for way in Way::USUAL_AND_SLOT {
        for classes in [3, 20] {
            let family = family(&Engine::new().unwrap());
            tenure(&family);
            let site = site(&family, SiteOptions::new());
            let port = Port::open(&site, way);
            (0..classes).chain(0..classes).for_each(|class| _ = call(&port, key(class)));
            site.profile();
            let (asked, mut base) = (misses(&family), 0);
            for _ in 0..2 * TRIAL_RECLAIMS + 2 {
                assert_eq!(call(&port, key(2) + base), key(2) + base + 8);
                minor(&family, |_, word| Fate::Young(word + MOVES[0]));
                base += MOVES[0];
                reclaim_times(family.engine(), 1);
            }
            assert_eq!((site.profile().state, misses(&family)), (SiteState::Monomorphic, asked));
            assert_eq!(family.invalidate(Scope::key(key(1) + base)).unwrap().sites.len(), 1);
        }
    }
}

#[test]
fn an_answer_that_is_being_resolved_is_not_cached() {
    let family = family(&Engine::new().unwrap());
    tenure(&family);
    let site = site(&family, SiteOptions::new());
    site.lookup_with(key(0), |miss| {
        tenure(&miss.family());
        Action::constant(0)
    });
    assert_eq!(site.profile().state, SiteState::Unlinked);
}
