//! Inline slots follow their sites through a trial.

use picache::Site;
use picache_testkit::asm::{Form, LONGEST_SLOT, SlotFunction};
use picache_testkit::block::{MEMORIES, Memory};
use picache_testkit::gates::Inlined;
use picache_testkit::numbers::serves;
use picache_testkit::rounds::{TRIAL_RECLAIMS, reclaim, reclaim_times};

use super::{LIMIT, family, site};

fn warm(site: &Site, width: u64) {
    for key in (0..width).chain(0..width) {
        site.lookup(key);
    }
}

fn roomy(site: &Site, memory: Memory) -> Inlined {
    Inlined::of(site, &SlotFunction::new(Form::Plain, LONGEST_SLOT), memory).unwrap()
}

#[test]
fn a_slot_closes_for_a_trial_and_then_serves_only_what_its_site_has_kept() {
    for memory in MEMORIES {
        for width in [LIMIT, 32] {
            let family = family();
            let site = site(&family);
            warm(&site, width);
            let code = roomy(&site, memory);
            reclaim_times(family.engine(), TRIAL_RECLAIMS - 1);
            assert!(serves(&code, 2));
            reclaim(family.engine());
            assert!(!code.is_armed());
            for _ in 0..TRIAL_RECLAIMS {
                serves(&code, 2);
                reclaim(family.engine());
            }
            assert_eq!([2, 1].map(|key| serves(&code, key)), [true, false], "{}", site.dump());
        }
    }
}

#[test]
fn a_slot_with_room_for_one_case_gets_the_one_that_is_left() {
    for width in [LIMIT, 32] {
        let family = family();
        let site = site(&family);
        site.lookup(1);
        let code = Inlined::fitted(&site, Form::Plain, Memory::Ours);
        warm(&site, width);
        reclaim(family.engine());
        assert_eq!((serves(&code, 2), family.engine().stats().small_slots), (false, 1));
        for _ in 1..2 * TRIAL_RECLAIMS {
            serves(&code, 2);
            reclaim(family.engine());
        }
        assert_eq!((serves(&code, 2), family.engine().stats().small_slots), (true, 0));
    }
}

#[test]
fn the_slot_of_a_steady_site_is_back_one_reclaim_after_its_trial() {
    for width in [LIMIT, 32] {
        let family = family();
        let site = site(&family);
        warm(&site, width);
        let code = roomy(&site, Memory::Ours);
        reclaim_times(family.engine(), TRIAL_RECLAIMS);
        for key in 0..width {
            serves(&code, key);
        }
        reclaim(family.engine());
        assert!((0..width).all(|key| serves(&code, key)), "{}", site.dump());
    }
}

#[test]
fn a_site_on_trial_asks_for_the_same_length_of_slot() {
    for width in [LIMIT, 32] {
        let family = family();
        let site = site(&family);
        warm(&site, width);
        let len = || site.slot_len(&Form::Plain.options()).unwrap();
        let before = len();
        assert!(before.is_some());
        reclaim_times(family.engine(), TRIAL_RECLAIMS);
        assert_eq!(len(), before);
        site.lookup(1);
        assert_eq!(len(), before);
    }
}
