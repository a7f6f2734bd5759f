//! An engine says when a reclaim is worth its cost.

use picache::{Engine, Family};
use picache_testkit::numbers;
use picache_testkit::rounds::reclaim;
#[cfg(machine_code)]
use picache_testkit::{
    asm::{Form, LONGEST_SLOT, SlotFunction},
    block::Memory,
    gates::Inlined,
    port::COLD_CALLS,
};

fn family(budget: usize) -> Family {
    numbers::summing(&Engine::builder().budget(budget).build().unwrap()).build().unwrap()
}

#[test]
fn once_garbage_is_a_256th_of_the_budget() {
    for (budget, worthwhile) in [(1 << 16, 4 << 10), (1 << 20, 4 << 10), (16 << 20, 64 << 10)] {
        let family = family(budget);
        let engine = family.engine();
        for _ in 0..2 {
            let mut selectors = 0..;
            while engine.stats().garbage_bytes < worthwhile {
                assert!(!engine.wants_reclaim());
                family.site(selectors.next().unwrap()).lookup(0);
            }
            assert!(engine.wants_reclaim());
            reclaim(engine);
        }
    }
}

#[test]
#[cfg(machine_code)]
fn once_the_vm_has_dropped_as_much_code() {
    let family = family(16 << 20);
    let engine = family.engine();
    for _ in 0..2 {
        let [small, large] = [1 << 10, 64 << 10].map(|len| engine.allocate(len).unwrap());
        drop(small);
        assert!(!engine.wants_reclaim());
        drop(large);
        assert!(engine.wants_reclaim());
        reclaim(engine);
    }
}

#[test]
#[cfg(machine_code)]
fn once_a_hot_slot_waits_for_a_better_body() {
    for is_roomy in [true, false] {
        let family = family(256 << 20);
        let engine = family.engine();
        let site = family.site(0);
        site.lookup(1);
        let code = if is_roomy {
            Inlined::of(&site, &SlotFunction::new(Form::Plain, LONGEST_SLOT), Memory::Ours).unwrap()
        } else {
            Inlined::fitted(&site, Form::Plain, Memory::Ours)
        };
        let is_served = || numbers::serves(&code, 2);
        for _ in 0..COLD_CALLS + 2 {
            assert!(!engine.wants_reclaim() && !is_served());
        }
        assert!(engine.wants_reclaim());
        reclaim(engine);
        // Only the reclaim finds out whether the body fits. If it does not, none is asked for again.
        for _ in 0..4 * COLD_CALLS {
            assert_eq!((is_served(), engine.wants_reclaim()), (is_roomy, false));
        }
    }
}
