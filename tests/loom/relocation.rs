//! A moving collector (rules `stopped-world` and `young-words`). A receiver is its own key, and a
//! collection swaps classes 1 and 2.

use std::sync::Arc;

use picache::model::loom::sync::Mutex;
use picache::{Action, Engine, Family, Fate, Key, Scope, Site, SiteOptions, WordRole, model};

use crate::vm::{Door, SELECTOR, Way, call, check_each, is_cold};

/// Whether the classes have swapped. A thread holds it while it is not at a safepoint.
type World = Arc<Mutex<bool>>;

/// Any other class goes far away.
fn swap(key: u64) -> u64 {
    if key <= 2 { 3 - key } else { key ^ 0x7654 << 40 }
}

fn method(key: u64, has_swapped: bool) -> Action {
    Action::call((16 * if has_swapped { swap(key) } else { key }) as *const u8)
}

fn collect(family: &Family, world: &World) {
    let mut has_swapped = world.lock().unwrap();
    *has_swapped = true;
    let moved = |role, word| Some(if role == WordRole::Key { swap(word) } else { word });
    // SAFETY: the other thread is not between safepoints, since we hold the world.
    unsafe { family.relocate(moved) }.unwrap();
}

/// With two classes the stub is rewritten where it is. With eight it outgrows that, and the word is patched.
#[test]
fn a_stopped_thread_runs_no_stub_that_it_fetched_before() {
    fn race(way: Way, classes: u64) {
        let site = site_with_classes(classes);
        call_against_a_collection(&site, &Door::new(&site, way));
    }
    check_each([Way::Entry, Way::Call], |way| race(way, 2));
    check_each([Way::Entry, Way::Call], |way| race(way, 8));
}

#[test]
fn a_collection_moves_cold_cases() {
    check_each([Way::Entry, Way::Call], |way| {
        let site = site_with_classes(1);
        let door = Door::new(&site, way);
        site.lookup(2);
        assert!(is_cold(&site));
        call_against_a_collection(&site, &door);
    });
}

/// A site that has met the classes from 1 to `last`.
fn site_with_classes(last: u64) -> Site {
    let family = Engine::new().unwrap().family(Key::arg(0), |miss| method(miss.key(), false));
    let site = family.build().unwrap().site_with(SELECTOR, SiteOptions::new().limit(8)).unwrap();
    for key in 1..=last {
        site.lookup(key);
    }
    site
}

fn call_against_a_collection(site: &Site, door: &Door) {
    let world = World::default();
    let (address, own_world) = (door.address, Arc::clone(&world));
    let caller = model::spawn(move || {
        let has_swapped = own_world.lock().unwrap();
        assert_eq!(call(address, 1), method(1, *has_swapped), "wrong method");
    });
    collect(site.family(), &world);
    caller.join().unwrap();
}

/// The collection may come before the lookup, while its resolver is parked, or after it.
#[test]
fn a_parked_miss_against_a_collection() {
    for refreshes in [false, true] {
        model::check(move || {
            let family = Engine::new().unwrap().family(Key::arg(0), |_| Action::constant(0));
            let (family, world) = (family.build().unwrap(), World::default());
            let site = Arc::new(family.site(SELECTOR));
            let (own_site, own_world) = (Arc::clone(&site), Arc::clone(&world));
            let caller = model::spawn(move || look_up_class_1(&own_site, &own_world, refreshes));
            collect(&family, &world);
            caller.join().unwrap();
            for key in [1, 2] {
                let cached = site.peek(key);
                assert!(cached.is_none_or(|it| it == method(key, true)), "wrong method");
            }
            assert!(site.peek(2).is_some() || !refreshes, "a refreshed miss was not cached");
        });
    }
}

fn look_up_class_1(site: &Site, world: &World, refreshes: bool) {
    let key = |has_swapped| if has_swapped { swap(1) } else { 1 };
    let mut running = Some(world.lock().unwrap());
    site.lookup_with(key(**running.as_ref().unwrap()), |miss| {
        // A safepoint.
        running = None;
        let has_swapped = **running.insert(world.lock().unwrap());
        if refreshes {
            miss.refresh_with(key(has_swapped), 0);
        }
        method(1, false)
    });
}

/// A site whose family has had a minor collection, which found `old_classes` to be old.
fn site_after_a_minor_collection(limit: usize, old_classes: &[u64]) -> Arc<Site> {
    let family = Engine::new().unwrap().family(Key::arg(0), |miss| method(miss.key(), false));
    let family = family.build().unwrap();
    let site = family.site_with(SELECTOR, SiteOptions::new().limit(limit)).unwrap();
    for &key in old_classes {
        site.lookup(key);
    }
    // SAFETY: there is no other thread yet.
    unsafe { family.relocate_young(|_, word| Fate::Old(word)) }.unwrap();
    Arc::new(site)
}

/// As [`collect`], where only classes 1 and 2 are young.
fn collect_young(family: &Family, world: &World) {
    let mut has_swapped = world.lock().unwrap();
    *has_swapped = true;
    let moved = |role, word| match (role, word) {
        (WordRole::Key, 1 | 2) => Fate::Young(swap(word)),
        _ => Fate::Old(word),
    };
    // SAFETY: the other thread is not between safepoints, since we hold the world.
    unsafe { family.relocate_young(moved) }.unwrap();
}

/// Class 1 goes into a cold case if the site has room, and otherwise into the table.
fn new_class_against_a_minor_collection(limit: usize) {
    let site = site_after_a_minor_collection(limit, &[3, 4]);
    let door = Door::new(&site, Way::Call);
    let world = World::default();
    let (own_site, own_world) = (Arc::clone(&site), Arc::clone(&world));
    let caller = model::spawn(move || look_up_class_1(&own_site, &own_world, true));
    collect_young(site.family(), &world);
    caller.join().unwrap();
    assert_eq!([1, 2].map(|key| site.peek(key)), [None, Some(method(1, false))], "wrong method");
    assert_eq!(call(door.address, 2), method(1, false), "wrong method");
}

#[test]
fn a_new_case_against_a_minor_collection() {
    model::check(|| new_class_against_a_minor_collection(8));
}

#[test]
fn a_new_answer_in_a_table_against_a_minor_collection() {
    model::check(|| new_class_against_a_minor_collection(1));
}

#[test]
fn a_new_condition_against_a_minor_collection() {
    model::check(|| {
        let site = site_after_a_minor_collection(8, &[]);
        site.lookup(1);
        let world = World::default();
        let watch = site.family().engine().watch(0);
        let (own_site, own_world, own_watch) =
            (Arc::clone(&site), Arc::clone(&world), watch.clone());
        let compiler = model::spawn(move || {
            let _running = own_world.lock().unwrap();
            own_watch.add_case(&own_site, &own_site.profile().cases[0]).unwrap();
            // Only the watch has the class from here on.
            own_site.reset().unwrap();
        });
        collect_young(site.family(), &world);
        compiler.join().unwrap();
        site.family().invalidate(Scope::key(swap(1))).unwrap();
        assert!(watch.has_fired(), "lost a redefinition");
    });
}
