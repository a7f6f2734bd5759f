//! A VM that moves a megamorphic site's keys again and again, and never reclaims.

use picache::{Action, Engine, Fate, SiteOptions};
use picache_testkit::port::{Port, Way};

use super::{call, family, key, minor, shift, site};

const BUDGET: usize = 1 << 20;
const CLASSES: u64 = 400;
const COLLECTIONS: u64 = 300;
const MOVE: u64 = 0x1000_0000;

/// Moves every word at each collection, and makes a call in between. Returns the most garbage that
/// there was, and the most stubs.
fn most_garbage_and_stubs(way: Way, is_minor: bool) -> (u64, u64) {
    let engine = Engine::builder().budget(BUDGET).build().unwrap();
    let family = family(&engine);
    let site = site(&family, SiteOptions::new());
    let port = Port::open(&site, way);
    for class in 0..CLASSES {
        site.lookup(key(class));
    }

    let mut most_garbage = 0;
    let mut most_stubs = 0;
    for collection in 1..=COLLECTIONS {
        if is_minor {
            minor(&family, |_, word| Fate::Young(word + MOVE));
        } else {
            shift(&family, MOVE);
        }
        let moved = key(CLASSES - 1) + collection * MOVE;
        assert_eq!(site.peek(moved), Some(Action::constant(moved + 8)));
        assert_eq!(call(&port, moved), moved + 8);
        most_garbage = most_garbage.max(engine.stats().garbage_bytes);
        most_stubs = most_stubs.max(engine.stats().stubs);
    }
    (most_garbage, most_stubs)
}

#[test]
fn lookups_leave_no_garbage_from_one_collection_to_the_next() {
    for is_minor in [false, true] {
        let (garbage, _) = most_garbage_and_stubs(Way::Lookup, is_minor);
        assert!(garbage < BUDGET as u64 / 8, "{garbage} bytes");
    }
}

#[test]
#[cfg(machine_code)]
fn the_tables_of_old_stubs_count_as_garbage_and_stop_at_the_budget() {
    for is_minor in [false, true] {
        let (garbage, stubs) = most_garbage_and_stubs(Way::Entry, is_minor);
        assert!((BUDGET..BUDGET + BUDGET / 8).contains(&(garbage as usize)), "{garbage} bytes");
        assert!(stubs < COLLECTIONS / 2, "{stubs} stubs");
    }
}
