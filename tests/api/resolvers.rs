//! Families with no resolver, and those whose resolver belongs to one thread.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use picache::{Action, Engine, Family, Key, SiteOptions, SiteState};
use picache_testkit::port::{Port, Way};

/// The message of the panic that `body` must end in.
#[track_caller]
fn panic_of<T>(body: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(body)).err().expect("a panic");
    let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
    text.or_else(|| payload.downcast_ref::<String>().cloned()).expect("a message")
}

/// A local family whose resolver keeps a clone of `held`.
fn local_family_holding(held: &Arc<()>) -> Family {
    let held = Rc::new(Arc::clone(held));
    let resolver = move |_: &mut picache::Miss| Action::constant(Arc::strong_count(&held) as u64);
    Engine::new().unwrap().local_family(Key::arg(0), resolver).build().unwrap()
}

#[test]
fn a_family_with_no_resolver_caches_what_each_lookup_brings() {
    let family = Engine::new().unwrap().family_without_resolver(Key::arg(0)).build().unwrap();
    let site = family.site_with(0, SiteOptions::new().limit(4)).unwrap();
    for key in (1..10).chain(1..10) {
        assert_eq!(site.lookup_with(key, |_| Action::constant(key)), Action::constant(key));
        assert_eq!(site.lookup(key), Action::constant(key));
    }
    assert_eq!(site.profile().state, SiteState::Hashed);
    assert_eq!(family.lookup_with(5, 1, |_| Action::field64(8)), Action::field64(8));
}

#[test]
#[cfg_attr(not(panic = "unwind"), ignore = "it catches a panic")]
fn a_miss_with_no_resolver_panics_and_harms_nothing() {
    let family = Engine::new().unwrap().family_without_resolver(Key::arg(0)).build().unwrap();
    let site = family.site(0);
    for message in [panic_of(|| site.lookup(1)), panic_of(|| family.lookup(0, 1))] {
        assert!(message.contains("no resolver") && message.contains("lookup_with"), "{message}");
    }
    site.lookup_with(1, |_| Action::constant(2));
    assert_eq!(site.peek(1), Some(Action::constant(2)));
}

#[cfg(machine_code)]
#[test]
fn machine_code_cannot_call_a_family_with_no_resolver() {
    let engine = Engine::new().unwrap();
    let site = engine.family_without_resolver(Key::arg(0)).build().unwrap().site(0);
    site.lookup_with(1, |_| Action::constant(2));
    for way in Way::MACHINE.into_iter().chain([Way::Slot]) {
        assert_eq!(Port::try_open(&site, way).err(), Some(picache::Error::NoResolver), "{way:?}");
    }
    assert_eq!(engine.stats().links, 0);
}

#[test]
fn a_local_resolver_serves_every_way_on_its_own_thread() {
    for way in Way::ALL {
        let misses = Rc::new(Cell::new(0));
        let counter = Rc::clone(&misses);
        let family = Engine::new().unwrap().local_family(Key::arg(0), move |miss| {
            counter.set(counter.get() + 1);
            Action::constant(miss.key() + 1)
        });
        let site = family.build().unwrap().site(0);
        let port = Port::open(&site, way);
        // SAFETY: the family and its actions load nothing.
        assert_eq!([1, 2, 1].map(|key| unsafe { port.call(key, 0) }), [2, 3, 2]);
        assert_eq!(misses.get(), 2);
    }
}

#[test]
#[cfg_attr(target_family = "wasm", ignore = "it needs threads")]
fn another_thread_may_hit_in_a_local_family_but_panics_if_it_asks_the_resolver() {
    let site = local_family_holding(&Arc::new(())).site(0);
    let cached = site.lookup(1);
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(site.lookup(1), cached);
            assert_eq!(site.lookup_with(2, |_| Action::constant(9)), Action::constant(9));
            let message = panic_of(|| site.lookup(3));
            assert!(message.contains("a local family missed on another thread"), "{message}");
        });
    });
    assert_eq!(site.lookup(3), cached);
}

#[test]
fn a_local_resolver_is_dropped_with_its_engine_or_when_its_family_retires() {
    let held = Arc::new(());
    drop(local_family_holding(&held));
    assert_eq!(Arc::strong_count(&held), 1);

    let family = local_family_holding(&held);
    let _engine = family.engine().clone();
    assert_eq!(Arc::strong_count(&held), 2);
    // SAFETY: no call is made through the family.
    unsafe { family.retire() }.unwrap();
    assert_eq!(Arc::strong_count(&held), 1);
}

#[test]
#[cfg_attr(target_family = "wasm", ignore = "it needs threads")]
fn a_local_resolver_is_never_dropped_on_another_thread() {
    let held = Arc::new(());
    let family = local_family_holding(&held);
    thread::spawn(move || drop(family)).join().unwrap();
    assert_eq!(Arc::strong_count(&held), 2);
}

#[test]
#[cfg_attr(target_family = "wasm", ignore = "it needs threads")]
fn a_local_family_in_a_thread_local_ends_with_its_thread() {
    thread_local! { static FAMILY: RefCell<Option<Family>> = const { RefCell::new(None) }; }
    let held = Arc::new(());
    let for_thread = Arc::clone(&held);
    thread::spawn(move || FAMILY.set(Some(local_family_holding(&for_thread)))).join().unwrap();
    assert_eq!(Arc::strong_count(&held), 1);
}
