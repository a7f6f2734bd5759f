//! An engine with one thread frees its garbage and rewrites its slots with no reclaim.

use picache::{Action, Engine, Family, Scope, SiteOptions, SiteState};
use picache_testkit::numbers::{self, check};
use picache_testkit::port::{Port, Way};

const BUDGET: u64 = 1 << 20;
/// The garbage at which such an engine tidies.
const WORTHWHILE: u64 = BUDGET / 256;

fn family() -> Family {
    // SAFETY: each test uses its engine on one thread.
    let engine = unsafe { Engine::builder().single_threaded() }.budget(BUDGET as usize);
    numbers::summing(&engine.build().unwrap()).relink_limit(0).build().unwrap()
}

/// Makes garbage that the VM cannot see, enough for dozens of tidyings.
fn churn(family: &Family) {
    for selector in 1..1000 {
        family.site(selector).lookup(0);
    }
}

#[test]
fn garbage_stays_small_whatever_makes_it() {
    let churns: [fn(&Port<'_>, u64); 5] = [
        |port, round| {
            check(port, [round]);
            port.site.family().invalidate(Scope::key(round)).unwrap();
        },
        |port, round| {
            check(port, [3 * round, 3 * round + 1, 3 * round + 2]);
            port.site.reset().unwrap();
        },
        |port, round| {
            let (old, new) = (Action::constant(round), Action::constant(round + 1));
            assert_eq!(port.site.lookup_with(0, |_| old), old);
            port.site.family().replace(old, new).unwrap();
        },
        |port, round| {
            let options = SiteOptions::new().counting(true);
            port.site.family().site_with(round, options).unwrap().lookup(0);
        },
        |port, round| {
            port.site.family().lookup(round, round);
            port.site.family().invalidate(Scope::selector(round)).unwrap();
        },
    ];
    for way in Way::USUAL_AND_SLOT {
        for (index, churn) in churns.into_iter().enumerate() {
            let family = family();
            let site = family.site(0);
            let port = Port::open(&site, way);
            for round in 0..1000 {
                churn(&port, round);
                let stats = family.engine().stats();
                assert!(stats.garbage_bytes < 2 * WORTHWHILE, "{way:?}, {index}: {stats:?}");
                assert!(stats.stub_bytes < 2 * WORTHWHILE, "{way:?}, {index}: {stats:?}");
            }
        }
    }
}

#[test]
fn sites_recover_with_no_reclaim_while_others_make_garbage() {
    for way in Way::USUAL_AND_SLOT {
        let family = family();
        let site = family.site(0);
        let port = Port::open(&site, way);
        check(&port, 0..32);
        for selector in 1..1000 {
            family.site(selector).lookup(0);
            check(&port, [5]);
        }
        assert_eq!(site.profile().state, SiteState::Monomorphic, "{way:?}");
    }
}

#[test]
fn a_resolver_may_make_the_engine_tidy_under_its_own_miss() {
    let family = family();
    let site = family.site(0);
    for key in 0..20 {
        let action = site.lookup_with(key, |miss| {
            churn(&miss.family());
            Action::constant(key)
        });
        assert_eq!((action, site.peek(key)), (Action::constant(key), Some(action)));
    }
}

#[cfg(machine_code)]
mod machine_code {
    use picache::{Engine, Scope};
    use picache_testkit::asm::{self, Form, LONGEST_SLOT, SlotFunction};
    use picache_testkit::block::MEMORIES;
    use picache_testkit::gates::Inlined;
    use picache_testkit::numbers::{self, serves};
    use picache_testkit::port::{COLD_CALLS, Method};
    use picache_testkit::rounds::reclaim;

    use super::{WORTHWHILE, churn, family};

    #[test]
    fn a_slot_is_rewritten_when_its_call_gets_its_best_code() {
        for memory in MEMORIES {
            // With the default budget, these few calls leave too little garbage for a tidying.
            // SAFETY: only this thread uses the engine.
            let engine = unsafe { Engine::builder().single_threaded() }.build().unwrap();
            let family = numbers::summing(&engine).build().unwrap();
            let site = family.site(0);
            let code =
                Inlined::of(&site, &SlotFunction::new(Form::Plain, LONGEST_SLOT), memory).unwrap();
            assert_eq!([1, 1].map(|key| serves(&code, key)), [false, true]);
            family.invalidate(Scope::key(1)).unwrap();
            assert_eq!([2, 2].map(|key| serves(&code, key)), [false, true]);

            // One call misses, and one more finds that the cold stub has served enough.
            assert!((0..COLD_CALLS + 2).all(|_| !serves(&code, 3)));
            assert_eq!([2, 3].map(|key| serves(&code, key)), [true, true]);

            for key in (0..40).chain(0..40) {
                serves(&code, key);
            }
            assert!((0..40).all(|key| serves(&code, key)), "{}", site.dump());
            assert!(!engine.wants_reclaim());
        }
    }

    #[test]
    fn what_the_vm_can_see_waits_for_its_own_reclaim() {
        let family = family();
        let engine = family.engine();
        let block = asm::install(engine, &asm::returning(5)).unwrap();
        let (start, entry) = (block.start(), family.site(3).entry().unwrap());
        let retired = numbers::summing(engine).build().unwrap();
        let retired_entry = retired.site(0).entry().unwrap();
        // SAFETY: no call is made through it.
        unsafe { retired.retire() }.unwrap();
        drop(block);
        let code_bytes = engine.stats().code_bytes;

        churn(&family);
        assert!(engine.stats().garbage_bytes < 2 * WORTHWHILE, "the engine has not tidied");
        assert_eq!(engine.stats().code_bytes, code_bytes);
        assert!(engine.is_stub(retired_entry.addr()));
        // SAFETY: neither has been reclaimed, and both are methods.
        let results = [start, entry].map(|code| unsafe { code.cast::<Method>()(1, 0) });
        assert_eq!(results, [5, numbers::sum(3, 1, 0)]);

        reclaim(engine);
        assert_eq!((engine.stats().code_bytes, code_bytes > 0), (0, true));
        assert!(!engine.is_stub(retired_entry.addr()));
    }
}

/// A collector tells one family after another, so the hook must not yet hear of the later ones.
#[test]
fn only_a_miss_lets_a_site_of_another_family_recover() {
    let moving = family();
    let other = numbers::summing(moving.engine()).build().unwrap();
    let site = other.site(0);
    check(&Port::open(&site, Way::Lookup), 0..3);
    let selectors = 0..1000;
    let sites = Vec::from_iter(selectors.clone().map(|selector| moving.site(selector)));
    for site in &sites {
        site.lookup(0);
    }
    for selector in selectors {
        moving.invalidate(Scope::selector(selector)).unwrap();
    }
    assert_eq!(moving.engine().stats().trials, 0);
    moving.lookup(0, 0);
    assert_eq!(moving.engine().stats().trials, 1);
}
