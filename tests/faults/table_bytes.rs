//! The heap memory that a family's tables really take is within what they count for.

use picache::{Action, Answer, Convention, Engine, Fate, Key, Miss, Scope, SiteOptions};
use picache_testkit::port::{Port, Way};
use picache_testkit::rounds::reclaim;

use crate::heap::heap_bytes;
use crate::process::isolated;

/// Tables double, so their real size depends on how far past a power of two the budget ends.
const BUDGETS: [u64; 3] = [1 << 21, 9 << 18, 13 << 18];
/// More selectors than the tables have room for.
const SELECTORS: u64 = 1024;
/// What a family takes once, however many answers it has: its memory of refused questions, its
/// history, and the first blocks of its lists.
const FIXED_BYTES: u64 = 48 << 10;

#[derive(Clone, Copy, Debug)]
struct Load {
    /// The number of answers for each selector.
    per_selector: u64,
    /// The number of tokens that each answer has to itself.
    tokens: u64,
    has_two_words: bool,
    /// Each selector's table has a copy for stubs, with a record for each action.
    has_stub_table: bool,
    /// The family keeps track of its young words, and all of them are.
    has_young_words: bool,
}

const PLAIN: Load = Load {
    per_selector: u64::MAX,
    tokens: 0,
    has_two_words: false,
    has_stub_table: false,
    has_young_words: false,
};

/// Fills the tables twice over, and compares the heap with their count as they go.
fn check(load: Load, budget: u64) {
    let engine = Engine::builder().budget(budget as usize).build().unwrap();
    let resolver = move |miss: &mut Miss<'_>| {
        let key = miss.key();
        // No call is given an odd key, so nothing runs these addresses.
        let action = match key % 2 {
            0 => Action::constant(key),
            _ => Action::call_with(key as *const (), key),
        };
        (0..load.tokens).map(|index| key + (index << 40)).fold(action.into(), Answer::depends_on)
    };
    let mut family =
        engine.family(Key::arg(0), resolver).convention(Convention::c().data_in_arg(2));
    if load.has_two_words {
        family = family.second_key(Key::arg(1));
    }
    let family = family.recovery(false).build().unwrap();
    let selectors = if load.per_selector == u64::MAX { 1 } else { SELECTORS };
    let with_sites = if load.has_stub_table { 0..selectors } else { 0..0 };
    let sites = family.sites(with_sites.map(|it| (it, SiteOptions::new().limit(1)))).unwrap();
    let ports = Vec::from_iter(sites.iter().map(|site| Port::open(site, Way::Entry)));
    // A megamorphic site keeps a stub and an empty table, which are the site's and do not count.
    for port in &ports {
        for key in [2, 4] {
            // SAFETY: nothing is loaded, and an even key's action is a constant.
            unsafe { port.call(key, 0) };
        }
        family.invalidate(Scope::site(port.site)).unwrap();
    }
    reclaim(&engine);
    if load.has_young_words {
        // SAFETY: there is one thread, and no word moves.
        unsafe { family.relocate_young(|_, word| Fate::Old(word)) }.unwrap();
    }

    let (before, evicted_before) = (heap_bytes(), engine.stats().evictions);
    let (mut worst_share, mut worst_each) = (0, 0);
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0.. {
        let key = random.u64(1 << 32..1 << 40);
        let selector = number / load.per_selector % SELECTORS;
        // A full table takes an answer when it is asked for twice.
        for _ in 0..2 {
            match ports.get(selector as usize) {
                // SAFETY: nothing is loaded, and an even key's action is a constant.
                Some(port) if key.is_multiple_of(2) => _ = unsafe { port.call(key, !key) },
                _ => _ = family.lookup2(selector, key, !key),
            }
        }
        if number % 16 != 0 {
            continue;
        }
        reclaim(&engine);
        let stats = engine.stats();
        let real = ((heap_bytes() - before) as u64).saturating_sub(FIXED_BYTES);
        worst_share = worst_share.max(100 * real / stats.hashed_bytes);
        worst_each = worst_each.max(real / stats.hashed_answers);
        assert!(stats.hashed_bytes <= budget);
        if stats.evictions - evicted_before > 2 * stats.hashed_answers {
            break;
        }
    }
    println!("{worst_each} bytes for each answer, {worst_share}% of its count: {load:?}");
    assert!((10..=100).contains(&worst_share), "{worst_share}% of the count: {load:?}");
}

/// Checks each load in turn, in a process with no other test.
fn check_each(loads: &[Load]) {
    isolated(|| {
        for &load in loads {
            for budget in BUDGETS {
                check(load, budget);
            }
        }
    });
}

#[test]
fn with_one_selector_or_many() {
    check_each(&[u64::MAX, 9, 2, 1].map(|per_selector| Load { per_selector, ..PLAIN }));
}

#[test]
fn with_tokens() {
    check_each(&[1, 4, 32].map(|tokens| Load { tokens, ..PLAIN }));
}

#[test]
fn with_two_words_and_copies_for_stubs() {
    let copied = Load { has_stub_table: true, ..PLAIN };
    let two_words = Load { has_two_words: true, ..PLAIN };
    let both = Load { has_two_words: true, ..copied };
    check_each(&[
        copied,
        two_words,
        both,
        Load { per_selector: 9, ..both },
        Load { per_selector: 1, ..both },
    ]);
}

#[test]
fn with_young_words() {
    let young = Load { has_young_words: true, ..PLAIN };
    check_each(&[
        young,
        Load { tokens: 32, ..young },
        Load { has_two_words: true, has_stub_table: true, ..young },
        Load { tokens: 4, has_two_words: true, has_stub_table: true, ..young },
    ]);
}
