//! A retired family's id goes to another only once nothing bears it (rule `retiring-families`).

use picache::{Action, Engine, Family, Key, Scope, model};

use crate::vm::SELECTOR;

fn method(class: u64) -> Action {
    Action::call((0x1000 + 16 * class) as *const u8)
}

/// These have the same answers, and differ in where they find the key.
fn keyed_by(engine: &Engine, argument: usize) -> Family {
    engine.family(Key::arg(argument), |miss| method(miss.key())).build().unwrap()
}

fn reclaim(engine: &Engine) {
    // SAFETY: no other thread is in a call.
    unsafe { engine.reclaim(engine.epoch().unwrap()) }.unwrap();
}

#[test]
fn the_next_family_against_a_reclaim() {
    model::check(|| {
        let engine = Engine::new().unwrap();
        let old = keyed_by(&engine, 0);
        let site = old.site(SELECTOR);
        site.lookup(0);
        site.entry().unwrap();

        // Its epoch may come before the old entry is dropped, and its end after the retiring.
        let other = engine.clone();
        let reclaimer = model::spawn(move || reclaim(&other));
        drop(site);
        // SAFETY: no call is made through it.
        unsafe { old.retire() }.unwrap();
        let new = keyed_by(&engine, 1);
        reclaimer.join().unwrap();
        // If the old family's id was free too soon, this gives its entry to the new family.
        reclaim(&engine);

        for family in [new, keyed_by(&engine, 1)] {
            let site = family.site(SELECTOR);
            site.lookup(0);
            // SAFETY: the key loads nothing, and the engine outlives the call.
            let action = unsafe { model::call(site.entry().unwrap(), &[0, 1]) };
            assert_eq!(action, method(1), "wrong method");
        }
    });
}

#[test]
fn the_next_family_against_a_watch_that_is_dropped() {
    model::check(|| {
        let engine = Engine::new().unwrap();
        let (old, stale, fresh) = (keyed_by(&engine, 0), engine.watch(0), engine.watch(1));
        stale.add_token(&old, 5).unwrap();

        let dropper = model::spawn(move || drop(stale));
        // SAFETY: no call is made through it.
        unsafe { old.retire() }.unwrap();
        reclaim(&engine);
        let new = keyed_by(&engine, 0);
        fresh.add_token(&new, 5).unwrap();
        dropper.join().unwrap();

        new.invalidate(Scope::token(5)).unwrap();
        assert!(fresh.has_fired(), "lost a redefinition");
    });
}
