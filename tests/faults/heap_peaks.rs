//! After a peak, the heap follows what is live.

use picache::{Action, Case, Engine, Family, Key, Miss, Scope, SiteOptions};
use picache_testkit::asm::{Form, SlotFunction};
use picache_testkit::block::Memory;
use picache_testkit::gates::Inlined;
use picache_testkit::grid::reclaim;
use picache_testkit::port::{Port, Way};

use crate::heap::heap_bytes;
use crate::process::isolated;

const PEAK: u64 = 20_000;

fn family() -> Family {
    let resolver = |miss: &mut Miss<'_>| Action::constant(miss.key() + 1).depends_on(miss.key());
    Engine::new().unwrap().family(Key::arg(0), resolver).build().unwrap()
}

#[track_caller]
fn call(port: &Port<'_>, key: u64) {
    // SAFETY: the key is the argument, and every action is a constant.
    assert_eq!(unsafe { port.call(key, 0) }, key + 1);
}

fn is_survivor(number: u64) -> bool {
    number % 4999 == 4998
}

/// Makes `PEAK` things, and checks what is held with a few scattered ones left, and then with none.
/// `invalidate` is for whatever dropping them does not end.
fn check<T>(family: &Family, make: impl Fn(u64) -> T, invalidate: impl Fn(fn(u64) -> bool)) {
    let before = heap_bytes();
    // The second peak refills what the first left.
    for _ in 0..2 {
        let mut things = Vec::from_iter((0..PEAK).map(|number| (number, make(number))));
        let peak = heap_bytes() - before;
        for (survives, share) in [(is_survivor as fn(u64) -> bool, 10), (|_| false, 20)] {
            things.retain(|&(number, _)| survives(number));
            things.shrink_to_fit();
            invalidate(survives);
            (0..2).for_each(|_| reclaim(family.engine()));
            let left = heap_bytes() - before;
            println!("{left} bytes are left of {peak}");
            assert!(left < peak / share, "{left} bytes are left of {peak}");
        }
    }
}

fn remove_keys(family: &Family, survives: fn(u64) -> bool) {
    family.invalidate(Scope::matching(&|case: &Case| !survives(case.key))).unwrap();
}

#[test]
fn a_selectors_table_and_its_copy_shrink() {
    isolated(|| {
        let family = family();
        let site = family.site_with(0, SiteOptions::new().limit(1)).unwrap();
        let port = Port::open(&site, Way::Entry);
        check(&family, |key| call(&port, key), |survives| remove_keys(&family, survives));
    });
}

#[test]
fn survivors_still_hit_in_a_table_that_has_shrunk() {
    let family = family();
    let site = family.site_with(0, SiteOptions::new().limit(1)).unwrap();
    let port = Port::open(&site, Way::Attached);
    (0..2000).for_each(|key| call(&port, key));
    remove_keys(&family, |key| key % 100 == 99);
    let before = family.engine().stats();
    (0..2).for_each(|_| reclaim(family.engine()));
    (99..2000).step_by(100).for_each(|key| call(&port, key));
    let after = family.engine().stats();
    assert_eq!((after.misses, after.table_patches), (before.misses, before.table_patches + 1));

    family.invalidate(Scope::key(99)).unwrap();
    call(&port, 99);
    assert_eq!(family.engine().stats().misses, before.misses + 1);
}

#[test]
fn the_directory_of_selectors_shrinks() {
    isolated(|| {
        let family = family();
        check(&family, |key| family.lookup(key, key), |survives| remove_keys(&family, survives));
    });
}

#[test]
fn sites_with_their_links_stubs_and_counters_shrink() {
    isolated(|| {
        let family = family();
        let make = |key: u64| {
            let options = SiteOptions::new().counting(key.is_multiple_of(4));
            let site = family.site_with(key, options).unwrap();
            call(&Port::open(&site, Way::Entry), key);
            site
        };
        check(&family, make, |_| ());
    });
}

#[test]
fn what_watches_held_shrinks() {
    isolated(|| {
        let family = family();
        let make = |token| {
            let watch = family.engine().watch(0);
            watch.add_token(&family, token).unwrap();
            watch
        };
        check(&family, make, |_| ());
    });
}

#[test]
fn a_parked_miss_outlives_its_sites_cell() {
    let sites = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let doomed = std::sync::Arc::clone(&sites);
    let family = Engine::new().unwrap().family(Key::arg(0), move |miss| {
        doomed.lock().unwrap().clear();
        reclaim(miss.family().engine());
        Action::constant(7)
    });
    let family = family.build().unwrap();
    sites.lock().unwrap().extend((0..1000).map(|selector| family.site(selector)));
    let entry = sites.lock().unwrap()[999].entry().unwrap();
    // SAFETY: the key is the argument, and the entry is dropped only once the call is in its resolver.
    assert_eq!(unsafe { entry.cast::<picache_testkit::port::Method>()(1, 0) }, 7);
}

#[test]
fn the_tables_of_slots_that_are_rewritten_or_dropped_return() {
    const ROUNDS: u64 = 300;
    isolated(|| {
        let family = family();
        // Each round makes two tables that no other has. One is replaced, and the other's slot dropped.
        let round = |number: u64| {
            let site = family.site_with(0, SiteOptions::new().limit(4)).unwrap();
            let keys = [1, 2, 3].map(|index| 1000 * (4 * number + index));
            site.lookup(keys[0]);
            site.lookup(keys[1]);
            let code =
                Inlined::of(&site, &SlotFunction::new(Form::Plain, 128), Memory::Ours).unwrap();
            site.lookup(keys[2]);
            reclaim(family.engine());
            for key in keys {
                // SAFETY: the key is the argument, and every action is a constant.
                assert_eq!(unsafe { code.call_and_tell(key) }, (key + 1, true));
            }
            drop((code, site));
            reclaim(family.engine());
            heap_bytes()
        };
        // The most that is held in the first rounds allows for what the engine sets up once.
        let early = (0..ROUNDS).map(round).max().unwrap();
        let late = (ROUNDS..2 * ROUNDS).map(round).max().unwrap();
        assert!(late - early < 8 * ROUNDS as isize, "{early} bytes became {late}");
    });
}
