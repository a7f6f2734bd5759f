//! A minor collection and a reclaim leave alone the old records of families that recover.

use std::mem::forget;

use picache::{Engine, Family, Fate, Site, SiteState, WordRole};
use picache_testkit::rounds::{TRIAL_RECLAIMS, reclaim, reclaim_times};

use crate::crowd::{self, COMMON_KEY, COMMON_SELECTOR, Function, twice};
use crate::pages::touched_by;

/// The numbers of old sites and of old answers. There is a family for each 20.
const OLD: [u64; 2] = [200, 20_000];
/// The old words start here, and young ones lie below.
const FIRST_OLD_WORD: u64 = 1 << 32;
const OPERATIONS: [&str; 5] = [
    "a minor collection with nothing young",
    "a minor collection that moves young words",
    "a minor collection in which young words die",
    "an epoch and a reclaim while sites and answers rest",
    "an epoch and a reclaim that try one site, while the others wait on trial",
];

fn family(engine: &Engine) -> Family {
    crowd::family(engine).recovery(true).build().unwrap()
}

/// A polymorphic site with a call and a slot, whose second key is `word`.
fn compiled_site(family: &Family, word: u64) -> Site {
    let site = family.site(word);
    let function = Function::with_room_for_probe(family.engine());
    site.lookup(FIRST_OLD_WORD + COMMON_KEY);
    forget((function.attach_call(&site), function.attach_slot(&site), function));
    site.lookup(word);
    site
}

/// Adds a site, an answer and a watch that have `word`.
fn add_records(family: &Family, word: u64) -> Site {
    twice(|| family.lookup(FIRST_OLD_WORD + COMMON_SELECTOR, word));
    let watch = family.engine().watch(0);
    watch.add_token(family, word).unwrap();
    forget(watch);
    family.name_key(word, "named").unwrap();
    compiled_site(family, word)
}

/// A minor collection in which `fate` is that of each young key.
fn collect(family: &Family, fate: fn(u64) -> Fate) {
    let is_young_key = |role, word| role == WordRole::Key && word < FIRST_OLD_WORD;
    let fate = |role, word| if is_young_key(role, word) { fate(word) } else { Fate::Old(word) };
    // SAFETY: there is one thread, and no old word moves.
    unsafe { family.relocate_young(fate) }.unwrap();
}

/// The least of a few tries, since a table that doubles touches all of its records.
fn fewest_pages(operation: impl FnMut(u64) -> usize) -> usize {
    (0..3).map(operation).min().unwrap()
}

/// The pages that each of [`OPERATIONS`] touches.
fn pages_among(count: u64) -> [usize; 5] {
    let engine = Engine::new().unwrap();
    let main = family(&engine);
    // With this many sites a family has all of its shards.
    forget(Vec::from_iter((0..2048).map(|_| main.site(FIRST_OLD_WORD))));
    for word in (0..count).map(|index| FIRST_OLD_WORD + 0x100 * (index + 1)) {
        forget(add_records(&main, word));
    }
    for _ in 0..count / 20 {
        forget(add_records(&family(&engine), FIRST_OLD_WORD));
    }
    let resting_sites = engine.stats().sites(SiteState::Polymorphic);
    assert!(resting_sites > count && engine.stats().hashed_answers > count);
    collect(&main, Fate::Old);

    let nothing_young = touched_by(|| collect(&main, Fate::Old));
    let moving = fewest_pages(|attempt| {
        let word = 0x1000 + 0x10 * attempt;
        let site = add_records(&main, word);
        let pages = touched_by(|| collect(&main, |word| Fate::Old(word + 1)));
        assert!(site.peek(word + 1).is_some());
        site.reset().unwrap();
        pages
    });
    let dying = fewest_pages(|attempt| {
        let site = add_records(&main, 0x2000 + 0x10 * attempt);
        let pages = touched_by(|| collect(&main, |_| Fate::Dead));
        assert_eq!(site.profile().state, SiteState::Monomorphic);
        pages
    });

    reclaim_times(&engine, 2);
    let resting = touched_by(|| reclaim(&engine));
    assert_eq!(engine.stats().trials, 0);

    // An epoch tries only so many sites. All are tried before any answer is due.
    while engine.stats().trials < resting_sites {
        reclaim(&engine);
    }
    let _site = compiled_site(&main, 0x3000);
    reclaim_times(&engine, TRIAL_RECLAIMS - 1);
    let trying = touched_by(|| reclaim(&engine));
    assert_eq!(engine.stats().trials, resting_sites + 1);
    [nothing_young, moving, dying, resting, trying]
}

pub fn check() {
    let [few, many] = OLD.map(pages_among);
    for (index, name) in OPERATIONS.into_iter().enumerate() {
        println!("{:5?} {name}", [few[index], many[index]]);
        assert!(few[index] > 0, "the count does not work");
        assert!(many[index] <= crate::allowed_pages(few[index]), "{name} walks old records");
    }
}
