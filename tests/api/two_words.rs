//! Guards of two words. Odd values are integers, and others point to their class.

use picache::{
    Action, Engine, Error, Family, FamilyBuilder, Key, Scope, Site, SiteOptions, SiteState,
};
use picache_testkit::port::{Port, Way, heat, is_cold};

const SELECTOR: u64 = 1000;
const INTEGER: u64 = 7;
/// The first is an integer's too.
static CLASSES: [u64; 5] = [INTEGER, 0, 8, 1 << 48, 0x5555_0000_1230];

fn class_of(index: usize) -> Key {
    Key::arg(index).immediate(1, 1, INTEGER).load64(0)
}

/// Each value with its key.
fn values() -> Vec<(u64, u64)> {
    CLASSES.iter().map(|it| (std::ptr::from_ref(it) as u64, *it)).chain([(3, INTEGER)]).collect()
}

fn result(first: u64, second: u64) -> u64 {
    first.wrapping_mul(31) ^ second.rotate_left(7)
}

extern "C" fn zero(_: u64, _: u64) -> u64 {
    0
}

/// If `is_mixed`, equal classes are answered with a call, so that no operand table will do.
fn family(second: fn(FamilyBuilder, Key) -> FamilyBuilder, is_mixed: bool) -> Family {
    let builder = Engine::new().unwrap().family(class_of(0), move |miss| {
        match miss.key() == miss.second_key() {
            true if is_mixed => Action::call(zero as *const ()),
            _ => Action::constant(result(miss.key(), miss.second_key())),
        }
    });
    second(builder, class_of(1)).build().unwrap()
}

/// Calls with each pair of the first `count` values, and returns how many asked the resolver.
fn call_all(port: &Port<'_>, count: usize, is_mixed: bool) -> u64 {
    let misses = || port.site.family().engine().stats().misses;
    let before = misses();
    let values = &values()[values().len() - count..];
    for (&(left, first), &(right, second)) in
        values.iter().flat_map(|it| values.iter().map(move |to| (it, to)))
    {
        let wanted = if is_mixed && first == second { 0 } else { result(first, second) };
        // SAFETY: both values are as the keys describe.
        assert_eq!(unsafe { port.call(left, right) }, wanted, "{}", port.site.dump());
    }
    misses() - before
}

#[test]
fn both_words_are_compared_in_every_state() {
    use SiteState::*;
    for (count, pairs, state) in
        [(1, 1, Monomorphic), (2, 4, Polymorphic), (4, 16, Polymorphic), (6, 25, Hashed)]
    {
        for (way, mode) in Way::ALL.into_iter().flat_map(|way| (0..4).map(move |mode| (way, mode)))
        {
            let (is_mixed, options) =
                (mode & 1 == 1, SiteOptions::new().limit(16).counting(mode > 1));
            let site =
                family(FamilyBuilder::second_key, is_mixed).site_with(SELECTOR, options).unwrap();
            let port = Port::open(&site, way);
            // The cases that a site had before it was megamorphic are asked for again, for the table.
            let misses = call_all(&port, count, is_mixed);
            assert!(misses == pairs || (state == Hashed && misses > pairs));
            call_all(&port, count, is_mixed);
            if is_cold(&site) {
                heat(|| call_all(&port, 1, is_mixed));
                assert_eq!((call_all(&port, count, is_mixed), is_cold(&site)), (0, false));
            }
            site.reorder();
            assert_eq!((call_all(&port, count, is_mixed), site.profile().state), (0, state));
        }
    }
}

/// Each pair of keys that the family has an answer for.
fn cached(site: &Site) -> Vec<(u64, u64)> {
    let mut all = Vec::new();
    site.family().visit(|case| all.push((case.key, case.second_key)));
    all
}

#[test]
fn either_word_can_be_invalidated() {
    type Removes = fn(u64, u64) -> bool;
    const WIDE: u64 = 1 << 48;
    let (key, selector) = (
        FamilyBuilder::second_key as fn(_, _) -> _,
        FamilyBuilder::second_selector as fn(_, _) -> _,
    );
    let scopes: [(_, _, Removes); 8] = [
        (key, Scope::key(WIDE), |first, second| first == WIDE || second == WIDE),
        (key, Scope::pair(SELECTOR, WIDE), |first, second| first == WIDE || second == WIDE),
        (key, Scope::selector(WIDE), |_, _| false),
        (selector, Scope::key(WIDE), |first, _| first == WIDE),
        (selector, Scope::selector(WIDE), |_, second| second == WIDE),
        (selector, Scope::selector(SELECTOR), |_, _| true),
        (selector, Scope::pair(WIDE, INTEGER), |first, second| (first, second) == (INTEGER, WIDE)),
        (key, Scope::matching(&|case| case.second_key == WIDE), |_, second| second == WIDE),
    ];
    for ((second, scope, removes), limit) in
        scopes.into_iter().flat_map(|it| [(it.clone(), 16), (it, 1)])
    {
        for way in Way::USUAL {
            let site =
                family(second, false).site_with(SELECTOR, SiteOptions::new().limit(limit)).unwrap();
            let port = Port::open(&site, way);
            call_all(&port, 4, false);
            call_all(&port, 4, false);
            let (gone, kept): (Vec<_>, _) =
                cached(&site).into_iter().partition(|it| removes(it.0, it.1));
            site.family().invalidate(scope.clone()).unwrap();
            assert_eq!(cached(&site), kept, "{scope:?}");
            assert_eq!(call_all(&port, 4, false), gone.len() as u64, "{scope:?}");
        }
    }
}

#[test]
fn lookups_with_no_site_take_both_words() {
    let family = family(FamilyBuilder::second_selector, false);
    for (first, second) in [(1, 2), (2, 1), (1, 3), (1, 2)] {
        assert_eq!(
            family.lookup2(SELECTOR, first, second),
            Action::constant(result(first, second))
        );
    }
    assert_eq!(
        family.lookup2_with(SELECTOR, 1, 4, |miss| Action::constant(miss.second_key())),
        Action::constant(4)
    );
    assert_eq!(family.engine().stats().misses, 4);
}

#[test]
fn a_family_with_one_word_ignores_a_second() {
    let site = family(|builder, _| builder, false).site(SELECTOR);
    assert_eq!([site.lookup2(5, 1), site.lookup2(5, 2)], [Action::constant(result(5, 0)); 2]);
    assert_eq!(site.profile().state, SiteState::Monomorphic);
}

#[test]
fn a_site_is_bound_to_both_words_or_to_none() {
    let family = family(FamilyBuilder::second_key, false);
    let half = family.site_with(SELECTOR, SiteOptions::new().bound_to_key(1));
    assert!(matches!(half, Err(Error::InvalidKey { .. })));
    let site = family.site_with(SELECTOR, SiteOptions::new().bound()).unwrap();
    assert_eq!(site.lookup2(1, 2), site.lookup2(3, 4));
    assert_eq!(family.invalidate(Scope::key(2)).unwrap().sites.len(), 1);
}

#[test]
fn a_lookup_with_one_word_is_never_cached() {
    let options = SiteOptions::new;
    for (options, known) in
        [(options(), 0), (options(), 2), (options(), 20), (options().bound(), 0)]
    {
        let family = family(FamilyBuilder::second_key, false);
        let site = family.site_with(SELECTOR, options).unwrap();
        for second in 1..=known {
            site.lookup2(INTEGER, second);
        }
        let cached = || (site.profile().cases, family.engine().stats().hashed_answers);
        let before = cached();

        let expected = Action::constant(result(INTEGER, 0));
        assert_eq!(site.lookup(INTEGER), expected);
        assert_eq!(site.lookup_with(INTEGER, |_| expected), expected);
        // SAFETY: the key of an integer loads nothing.
        assert_eq!(unsafe { site.dispatch(3) }, expected);
        assert_eq!(family.lookup(SELECTOR, INTEGER), expected);
        assert_eq!(family.lookup_with(SELECTOR, INTEGER, |_| expected), expected);

        assert_eq!(cached(), before);
        assert_eq!(site.peek2(INTEGER, 0), None);
    }
}
