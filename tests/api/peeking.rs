//! The hit in line, and engines that are made for it.

use std::mem::ManuallyDrop;

use picache::{Action, Engine, Error, Family, Key, Scope, Site, SiteOptions, SiteState};
use picache_testkit::port::{Way, is_cold};

use crate::in_every_state;

fn family() -> Family {
    let answer =
        |miss: &mut picache::Miss<'_>| Action::constant(miss.key() ^ miss.second_key() << 8);
    Engine::for_lookups()
        .unwrap()
        .family(Key::arg(0), answer)
        .second_key(Key::arg(1))
        .build()
        .unwrap()
}

#[test]
fn a_peek_finds_what_calls_have_cached_and_changes_nothing() {
    in_every_state(&Way::ALL, |world, port, state, classes| {
        let (site, before) = (port.site, port.site.profile());
        // A call through the VM's own tables caches nothing.
        let is_cached = !matches!(state, SiteState::Vtable | SiteState::Itable);
        (0..classes).for_each(|class| _ = world.call(port, class));
        // A site that calls have made cold shows its cases only once a lookup wants one.
        if is_cold(site) {
            assert!((0..classes).all(|class| site.peek(world.key(class)).is_none()));
            site.lookup(world.key(0));
        }
        let peeked = Vec::from_iter((0..=classes).map(|class| site.peek(world.key(class))));
        assert_eq!(
            (site.profile(), peeked[classes].is_some()),
            (before, state == SiteState::Bound)
        );
        for (class, action) in peeked[..classes].iter().enumerate() {
            assert!(action.is_some() || !is_cached);
            assert!(action.is_none_or(|it| it == site.lookup(world.key(class))));
        }
        site.family().invalidate(Scope::key(world.key(0))).unwrap();
        assert_eq!(site.peek(world.key(0)), None);
    });
}

#[test]
fn one_word_never_matches_a_case_of_two() {
    for cases in 1..12 {
        let site = family().site(1);
        (0..2 * cases).for_each(|n| _ = site.lookup2(0, 1 + n % cases));
        assert_eq!((site.peek(0), site.peek2(0, 0), site.peek2(1, 1)), (None, None, None));
        assert!(
            (1..=cases).all(|second| site.peek2(0, second) == Some(Action::constant(second << 8)))
        );
    }
}

#[test]
fn one_word_never_matches_a_case_of_two_that_follows_one_of_one() {
    let site = family().site(1);
    let actions = [site.lookup2(0, 0), site.lookup2(1, 5)].map(Some);
    assert_eq!([site.peek(0), site.peek2(1, 5)], actions);
    assert_eq!((site.peek(1), site.peek2(0, 5)), (None, None));
}

#[test]
fn a_second_word_that_the_family_ignores_costs_no_question() {
    let engine = Engine::for_lookups().unwrap();
    let family = engine.family(Key::arg(0), |miss| Action::constant(miss.key())).build().unwrap();
    for cases in 1..12 {
        let site = family.site(cases);
        (0..2 * cases).for_each(|n| _ = site.lookup(n % cases));
        for key in 0..cases {
            assert_eq!(site.lookup2_with(key, 9, |_| Action::constant(99)), Action::constant(key));
        }
    }
}

#[test]
fn a_counting_site_declines_and_a_reordered_one_does_not() {
    let site = family().site_with(1, SiteOptions::new().limit(2).counting(true)).unwrap();
    [1, 1, 1, 2, 3].into_iter().for_each(|key| _ = site.lookup2(key, 0));
    assert_eq!([1, 3].map(|key| site.peek(key)), [None; 2]);
    site.reorder();
    site.set_counting(false);
    assert_eq!([1, 3].map(|key| site.peek(key)), [1, 3].map(|key| Some(Action::constant(key))));
}

#[test]
fn a_site_is_one_pointer_that_keeps_its_family() {
    assert_eq!(size_of::<Option<Site>>(), size_of::<usize>());
    let pointer = ManuallyDrop::new(family().site(1)).as_ptr();
    // SAFETY: this is the only handle that is dropped.
    let site = unsafe { Site::from_ptr(pointer) };
    assert_eq!((site.lookup2(4, 0), site.as_ptr()), (Action::constant(4), pointer));
    assert_eq!(site.entry(), Err(Error::LookupOnly));
    let engine = site.family().engine().clone();
    drop(site);
    assert_eq!(engine.stats().sites(SiteState::Monomorphic), 0);
}
