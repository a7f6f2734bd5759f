//! Stubs, inline slots and entries, whose code has the old words in it.

use picache::{Action, Engine, Key, SiteOptions};
use picache_testkit::asm;
use picache_testkit::gates::{Inlined, SETTINGS};
use picache_testkit::port::{Port, Way, heat, is_cold};

use super::{MOVES, SELECTOR, call, family, key, misses, shift, site};

#[test]
fn a_stub_that_fits_is_rewritten_with_no_patch_and_no_memory() {
    for classes in [1, 2, 6] {
        let engine = Engine::new().unwrap();
        let callee = asm::install(&engine, &asm::returning(77)).unwrap();
        let action = Action::call(callee.publish().unwrap());
        let family = engine.family(Key::arg(0), move |_| action).build().unwrap();
        let sites = [0; 2].map(|_| site(&family, SiteOptions::new()));
        let ports = sites.each_ref().map(|site| Port::open(site, Way::Attached));
        let call_all = |base| {
            for class in 0..classes {
                assert_eq!(call(&ports[0], key(class) + base), 77);
            }
        };
        call_all(0);
        heat(|| call(&ports[0], key(0)));
        let before = engine.stats();
        shift(&family, 0x1000);
        call_all(0x1000);
        let after = engine.stats();
        assert_eq!((after.patches, after.stub_bytes), (before.patches, before.stub_bytes));
        // Another site that meets the moved keys shares the rewritten stub.
        for class in 0..classes {
            call(&ports[1], key(class) + 0x1000);
        }
        heat(|| call(&ports[1], key(0) + 0x1000));
        assert_eq!((engine.stats().stubs, engine.stats().stub_users), (1, 2));
    }
}

#[test]
fn cold_cases_are_rewritten_with_no_patch_and_no_memory() {
    for way in Way::MACHINE {
        let engine = Engine::new().unwrap();
        let family = family(&engine);
        let site = site(&family, SiteOptions::new());
        let port = Port::open(&site, way);
        let mut keys = [0, 1, 2].map(key);
        assert_eq!(keys.map(|key| call(&port, key)), keys.map(|key| key + 8));
        let before = engine.stats();
        for by in MOVES {
            shift(&family, by);
            keys = keys.map(|key| key.wrapping_add(by));
            assert_eq!(keys.map(|key| call(&port, key)), keys.map(|key| key + 8));
        }
        assert_eq!((is_cold(&site), engine.stats()), (true, before));
    }
}

#[test]
fn a_slot_is_armed_again_at_once() {
    for setting in SETTINGS {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new());
        let len = family.slot_len(u64::MAX / 3, 0, Action::constant(u64::MAX / 3)).unwrap();
        let fallback = family.engine().family(Key::arg(0), |_| Action::constant(0));
        let code = Inlined::with_fallback(&site, &fallback.build().unwrap().site(0), len, setting);
        site.lookup(key(0));
        let mut key = key(0);
        for by in MOVES {
            let old = key;
            key = old.wrapping_add(by);
            shift(&family, by);
            // SAFETY: keys load nothing.
            assert_eq!([old, key].map(|key| unsafe { code.call(key, 0) }), [0, key + 8]);
        }
    }
}

#[test]
fn a_slot_that_was_too_short_is_armed_once_its_words_fit() {
    const FAR: u64 = 0x7654_3210_fedc_0000;
    for setting in SETTINGS {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new());
        let near = key(0);
        let len = family.slot_len(near, 0, Action::constant(near + 8)).unwrap();
        let fallback = family.engine().family(Key::arg(0), |_| Action::constant(0));
        let code = Inlined::with_fallback(&site, &fallback.build().unwrap().site(0), len, setting);
        site.lookup(near + FAR);
        shift(&family, FAR.wrapping_neg());
        // SAFETY: keys load nothing.
        assert_eq!(unsafe { code.call(near, 0) }, near + 8);
    }
}

#[test]
fn a_full_budget_only_makes_calls_slow() {
    let engine = Engine::builder().budget(1 << 17).build().unwrap();
    let family = family(&engine);
    let site = site(&family, SiteOptions::new());
    let port = Port::open(&site, Way::Attached);
    call(&port, key(0));
    call(&port, key(1));
    heat(|| call(&port, key(1)));
    let _hoard = Vec::from_iter(std::iter::from_fn(|| engine.allocate(16).ok()));
    shift(&family, MOVES[1]);
    for key in [0, 1, 0].map(|class| key(class) + MOVES[1]) {
        assert_eq!(call(&port, key), key + 8);
    }
    assert_eq!(misses(&family), 2);
}

#[test]
fn a_detached_call_asks_for_its_selectors_new_value() {
    let family =
        Engine::new().unwrap().family(Key::arg(0), |miss| Action::constant(miss.selector()));
    let family = family.build().unwrap();
    let entry = family.site(SELECTOR).entry().unwrap();
    shift(&family, MOVES[0]);
    // SAFETY: nothing has been reclaimed, so the entry still leads to a miss.
    let selector = unsafe { entry.cast::<extern "C" fn(u64) -> u64>() }(1);
    assert_eq!(selector, SELECTOR + MOVES[0]);
}
