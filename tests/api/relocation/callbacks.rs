//! Collections that meet the VM's own code: a resolver that is running, or the event hook.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};

use picache::{Action, Engine, Family, Key, Scope, Site, SiteOptions, WordRole};
use picache_testkit::port::{Port, Way};

use super::{MOVES, SELECTOR, USER_WORD, call, family, relocate, shift, site};

/// The resolver of key 1 waits while another thread moves everything.
#[test]
fn a_parked_miss_is_cached_only_if_it_refreshes() {
    for (way, refreshes) in Way::ALL.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let pause = Arc::new(Barrier::new(2));
        let seen = Arc::new(AtomicU64::new(0));
        let own_pause = Arc::clone(&pause);
        let own_seen = Arc::clone(&seen);
        let family = Engine::new().unwrap().family(Key::arg(0), move |miss| {
            // The collection runs between these two.
            own_pause.wait();
            own_pause.wait();
            match (refreshes, miss.arg_mut(0)) {
                (false, _) => {}
                (true, None) => miss.refresh_with(1 + MOVES[0], 0),
                (true, Some(receiver)) => {
                    *receiver += MOVES[0];
                    // SAFETY: keys load nothing.
                    unsafe { miss.refresh() }
                }
            }
            own_seen.store(miss.selector() + miss.user_word(), Relaxed);
            Action::constant(miss.key())
        });
        let family = family.build().unwrap();
        let site = site(&family, SiteOptions::new());
        std::thread::scope(|threads| {
            threads.spawn(|| call(&Port::open(&site, way), 1));
            pause.wait();
            shift(&family, MOVES[0]);
            pause.wait();
        });
        let by = if refreshes { MOVES[0] } else { 0 };
        assert_eq!(seen.load(Relaxed), SELECTOR + USER_WORD + 2 * by);
        let cached = Vec::from_iter(site.profile().cases.iter().map(|case| case.key));
        assert_eq!(cached, Vec::from_iter(refreshes.then_some(1 + by)));
    }
}

/// A family that runs `hook` on its next event, and a site of it that has cached keys 1 and 2.
fn hooked(hook: impl Fn(&Family) + Send + Sync + 'static) -> (Family, Site) {
    let cell = Arc::new(Mutex::new(None));
    let own = Arc::clone(&cell);
    let engine = Engine::builder().on_event(move |_| {
        let family = own.lock().unwrap().take();
        if let Some(family) = family {
            hook(&family);
        }
    });
    let family = family(&engine.build().unwrap());
    let site = site(&family, SiteOptions::new());
    site.lookup(1);
    site.lookup(2);
    *cell.lock().unwrap() = Some(family.clone());
    (family, site)
}

/// A collection in which key 1 dies, and key 2 takes its place.
fn slide(role: WordRole, word: u64) -> Option<u64> {
    if role == WordRole::Key { (word == 2).then_some(1) } else { Some(word) }
}

#[test]
fn the_hook_invalidates_by_the_new_words() {
    let (family, site) = hooked(|family| _ = family.invalidate(Scope::key(1)).unwrap());
    relocate(&family, slide);
    assert_eq!(site.peek(1), None);
}

#[test]
fn a_hook_that_panics_leaves_nothing_unmoved() {
    let (family, site) = hooked(|_| panic!("the VM's own"));
    catch_unwind(AssertUnwindSafe(|| relocate(&family, slide))).unwrap_err();
    assert_eq!([site.peek(1), site.peek(2)], [Some(Action::constant(2 + 8)), None]);
}

#[test]
#[cfg(machine_code)]
fn a_miss_whose_site_has_gone_refreshes_only_its_keys() {
    let held = Arc::new(Mutex::new(None));
    let own = Arc::clone(&held);
    let family = Engine::new().unwrap().family(Key::arg(0), move |miss| {
        drop(own.lock().unwrap().take());
        shift(&miss.family(), MOVES[0]);
        *miss.arg_mut(0).unwrap() += MOVES[0];
        // SAFETY: keys load nothing.
        unsafe { miss.refresh() };
        assert_eq!(miss.site(), None);
        Action::constant(miss.selector() << 32 | miss.key())
    });
    let family = family.build().unwrap();
    let entry = held.lock().unwrap().insert(family.site(SELECTOR)).entry().unwrap();
    // SAFETY: keys load nothing, and the answer is a constant.
    let asked = unsafe { entry.cast::<extern "C" fn(u64) -> u64>() }(1);
    assert_eq!(asked, SELECTOR << 32 | (1 + MOVES[0]));
    family.visit(|case| panic!("{case:?} was cached"));
}
