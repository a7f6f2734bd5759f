//! Words that move: what was cached is still cached, under its new words.

use std::collections::BTreeSet;

use picache::{
    Action, Engine, Key, Operand, Profile, Program, Role, Scope, SiteOptions, SiteState, Value,
    WordRole,
};
use picache_testkit::port::{Port, Way, heat};
use picache_testkit::world::{INTERFACE, World};

use super::{MOVES, SELECTOR, USER_WORD, call, family, key, misses, relocate, shift, site};
use crate::in_every_state;

#[test]
fn sites_keep_their_state_counts_and_answers() {
    let settings = [1, 3, 8, 40]
        .into_iter()
        .flat_map(|it| [(it, false, false), (it, false, true), (it, true, false)]);
    for (way, (classes, counts, is_hot)) in
        settings.flat_map(|setting| Way::ALL.map(|way| (way, setting)))
    {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new().counting(counts));
        let port = Port::open(&site, way);
        let call_all = |base: u64| {
            for key in (0..classes).map(|class| key(class).wrapping_add(base)) {
                assert_eq!(call(&port, key), key + 8, "{way:?}\n{}", site.dump());
            }
        };
        call_all(0);
        call_all(0);
        if is_hot {
            heat(|| call(&port, key(0)));
        }
        let asked = misses(&family);
        let mut base = 0_u64;
        for by in MOVES {
            let before = site.profile();
            assert_eq!(shift(&family, by).sites, []);
            base = base.wrapping_add(by);
            let after = site.profile();
            assert_eq!((after.state, after.other_calls), (before.state, before.other_calls));
            let moved = before.cases.iter().map(|case| (case.key.wrapping_add(by), case.calls));
            assert!(moved.eq(after.cases.iter().map(|case| (case.key, case.calls))), "{after:?}");
            call_all(base);
            assert_eq!(misses(&family), asked, "{way:?}, {classes}");
            let calls = |profile: &Profile| -> u64 {
                profile.cases.iter().filter_map(|case| case.calls).chain(profile.other_calls).sum()
            };
            let counted = calls(&site.profile()) - calls(&after);
            assert_eq!(counted, if counts { classes } else { 0 }, "{way:?}, {classes}");
        }
        // Invalidation finds the answers by their new words alone.
        assert_eq!(family.invalidate(Scope::key(key(0))).unwrap().sites, []);
        assert_eq!(family.invalidate(Scope::selector(SELECTOR)).unwrap().sites, []);
        let affected = family.invalidate(Scope::token(key(0) + 8 + base)).unwrap().sites;
        assert_eq!(affected[0].user_word, USER_WORD + base);
        family.invalidate(Scope::selector(SELECTOR + base)).unwrap();
        family.visit(|case| panic!("{case:?} is left"));
    }
}

#[test]
fn two_keys_and_two_selectors_may_swap() {
    let settings = |way| [(way, 2, false), (way, 2, true), (way, 20, false)];
    for (way, classes, is_hot) in Way::ALL.into_iter().flat_map(settings) {
        let family = Engine::new()
            .unwrap()
            .family(Key::arg(0), |miss| Action::constant(miss.key() * 10 + miss.selector()));
        let family = family.build().unwrap();
        let sites = [1, 2].map(|selector| family.site(selector));
        let ports = sites.each_ref().map(|site| Port::open(site, way));
        for port in ports.iter().chain(&ports) {
            for key in 1..=classes {
                call(port, key);
            }
            if is_hot {
                heat(|| call(port, 1));
            }
        }
        let swapped = |word| if word <= 2 { 3 - word } else { word };
        relocate(&family, |_, word| Some(swapped(word)));
        for key in 1..=classes {
            for (port, selector) in ports.iter().zip(1..) {
                assert_eq!(call(port, key), swapped(key) * 10 + selector, "{way:?}");
                if classes > 2 {
                    assert_eq!(
                        family.lookup(swapped(selector), key),
                        Action::constant(call(port, key))
                    );
                }
            }
        }
    }
}

#[test]
fn each_word_is_shown_once_with_its_role() {
    let engine = Engine::new().unwrap();
    let family = engine.family(Key::arg(0), |_| Action::constant(0)).second_selector(Key::arg(1));
    let family = family.build().unwrap();
    let sum = Value::from(Operand::First).plus(Operand::Second);
    let handler = family
        .handler(&Program::new().returns(sum).role(Operand::Second, Role::Reference))
        .unwrap();
    let sites = [0; 300].map(|_| site(&family, SiteOptions::new()));
    for site in &sites {
        site.lookup2_with(1, 2, |_| handler.action(3, 4, 5).depends_on(6));
        site.lookup2_with(7, 2, |_| Action::call_with(8 as *const u8, 9));
    }
    family.lookup2_with(10, 11, 12, |_| Action::field64(16));
    let watch = engine.watch(13);
    watch.add_token(&family, 14).unwrap();

    let mut shown = Vec::new();
    relocate(&family, |role, word| {
        shown.push((role, word));
        Some(word + 100)
    });
    shown.sort_unstable();
    let of = |role, words: &[u64]| Vec::from_iter(words.iter().map(|&word| (role, word)));
    let expected = [
        of(WordRole::Key, &[1, 7, 11]),
        of(WordRole::Selector, &[2, 10, 12, SELECTOR]),
        of(WordRole::Token, &[6, 14]),
        of(WordRole::UserWord, &[USER_WORD]),
        of(WordRole::Reference, &[4, 9]),
    ];
    assert_eq!(shown, expected.concat());
    assert_eq!(sites[299].peek2(101, 102), Some(handler.action(3, 104, 5)));
    assert_eq!(family.lookup2(110, 111, 112), Action::field64(16));
    assert_eq!(family.invalidate(Scope::token(114)).unwrap().watches, [13]);
}

#[test]
fn an_operand_that_is_a_key_moves_and_dies_with_the_keys() {
    for (way, classes) in Way::ALL.into_iter().flat_map(|way| [(way, 3), (way, 20)]) {
        let family = family(&Engine::new().unwrap());
        let program = Program::new().returns(Operand::First).role(Operand::First, Role::Key);
        let next_shape = family.handler(&program).unwrap();
        assert_eq!(next_shape.role(Operand::First), Role::Key);
        let site = site(&family, SiteOptions::new());
        for class in (0..classes).chain(0..classes) {
            site.lookup_with(key(class), |_| next_shape.action(key(class + 1), 0, 0));
        }
        let port = Port::open(&site, way);
        let mut shown = BTreeSet::new();
        relocate(&family, |role, word| match role {
            WordRole::Key => {
                assert!(shown.insert(word), "{word:#x} is shown twice");
                (word != key(1)).then_some(word + MOVES[0])
            }
            _ => Some(word),
        });
        assert!(shown.into_iter().eq((0..=classes).map(key)));
        // The first answer led to the dead key, so the family's own resolver is asked.
        let moved = |class| key(class) + MOVES[0];
        assert_eq!(call(&port, moved(0)), moved(0) + 8, "{way:?}");
        assert!((2..classes).all(|class| call(&port, moved(class)) == moved(class + 1)), "{way:?}");
    }
}

#[test]
fn a_bound_key_moves_or_dies() {
    for way in Way::ALL {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new().bound_to_key(key(1)));
        let port = Port::open(&site, way);
        assert_eq!(call(&port, 5), key(1) + 8);
        shift(&family, MOVES[1]);
        assert_eq!((call(&port, 5), misses(&family)), (key(1) + 8 + MOVES[1], 1));
        site.reset().unwrap();
        assert_eq!((call(&port, 5), misses(&family)), (key(1) + 8 + MOVES[1], 2));
        relocate(&family, |role, word| (role != WordRole::Key).then_some(word));
        assert_eq!(call(&port, 5), 8);
    }
}

#[test]
fn an_interface_moves_or_dies_and_tables_go_on_serving() {
    in_every_state(&Vec::from_iter(Way::by_receiver()), |world: &World, port, state, classes| {
        let mut interfaces = BTreeSet::new();
        for fate in [Some(INTERFACE + 2), Some(INTERFACE), None] {
            relocate(&world.family, |role, word| match role {
                WordRole::Interface => fate.filter(|_| interfaces.insert(word)),
                _ => Some(word),
            });
            let answers = (0..classes).map(|class| world.call(port, class));
            assert!(answers.eq(0..classes as u64));
            if fate.is_some() {
                assert_eq!(port.site.profile().state, state);
            }
        }
        assert_eq!(interfaces.len(), if state == SiteState::Itable { 2 } else { 0 });
    });
}
