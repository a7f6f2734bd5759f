//! A moving collector (rule `stopped-world`). A receiver is its own key, and a collection swaps classes 1 and 2.

use std::sync::Arc;

use picache::model::loom::sync::Mutex;
use picache::{Action, Engine, Family, Key, Site, SiteOptions, WordRole, model};

use crate::vm::{Door, SELECTOR, Way, call, check_each};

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
    check_each([Way::Entry, Way::Call], |way| call_against_a_collection(way, 2));
    check_each([Way::Entry, Way::Call], |way| call_against_a_collection(way, 8));
}

fn call_against_a_collection(way: Way, classes: u64) {
    let family = Engine::new().unwrap().family(Key::arg(0), |miss| method(miss.key(), false));
    let (family, world) = (family.build().unwrap(), World::default());
    let site = family.site_with(SELECTOR, SiteOptions::new().limit(8)).unwrap();
    (1..=classes).for_each(|key| _ = site.lookup(key));
    let door = Door::new(&site, way);
    let (address, own_world) = (door.address, Arc::clone(&world));
    let caller = model::spawn(move || {
        let has_swapped = own_world.lock().unwrap();
        assert_eq!(call(address, 1), method(1, *has_swapped), "wrong method");
    });
    collect(&family, &world);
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
