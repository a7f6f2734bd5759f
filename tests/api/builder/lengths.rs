//! How long the builder makes a slot.

use picache::{Action, Engine, Family, Key, Operand, Program, Site, SlotOptions, Value};
use picache_testkit::asm::{LONGEST_SLOT, NOP};
use picache_testkit::numbers;

use super::{calling, run, slot_function};

/// The length of the site's slot, at an offset where it needs no padding.
fn len_of(site: &Site, options: &SlotOptions) -> usize {
    site.family().engine().code_builder().slot(site, 0, options).unwrap().len()
}

/// A program that takes more code than any built-in action. It returns its first operand.
fn long_program() -> Program {
    let mut value = Value::from(Operand::First);
    for _ in 0..3 {
        value = value.plus(Value::arg(0).shift_left(40)).shift_left(32).shift_right(32);
    }
    Program::new().returns(value)
}

fn family() -> Family {
    numbers::adding(&Engine::new().unwrap(), 1).build().unwrap()
}

#[test]
fn a_warm_site_gets_what_it_needs_whatever_is_expected() {
    let family = family();
    let long = Action::handler(family.handler(&long_program()).unwrap());
    let site = family.site(0);
    for key in 1..20 {
        site.lookup(key);
        let needed = site.slot_len(&calling()).unwrap().unwrap();
        assert_eq!(len_of(&site, &calling().expects(long)), needed);
    }
}

#[test]
fn a_cold_site_gets_the_length_for_what_is_expected() {
    let family = family();
    let long = Action::handler(family.handler(&long_program()).unwrap());
    // The second time round, the family remembers each length.
    for action in [Action::constant(1), Action::field32(8), long].repeat(2) {
        let needed = family.cold_slot_len(action, &calling()).unwrap().unwrap();
        assert_eq!(len_of(&family.site(0), &calling().expects(action)), needed);
    }
}

#[test]
fn the_usual_cold_length_follows_new_handlers() {
    let family = Engine::new().unwrap().family(Key::arg(0), |miss| {
        Action::handler(miss.family().handler(&long_program()).unwrap()).first(miss.key())
    });
    let family = family.build().unwrap();
    let site = family.site(0);
    let before = len_of(&site, &SlotOptions::new());
    family.handler(&long_program()).unwrap();
    assert!(len_of(&site, &SlotOptions::new()) > before);

    let code = slot_function(&site, &SlotOptions::new(), 0);
    assert_eq!([7, 7].map(|key| run(&code, key)), [7, 7]);
    assert!(code.slots()[0].is_armed());
}

#[test]
fn spare_bytes_add_whole_instructions_up_to_the_longest_slot() {
    let family = family();
    let warm = family.site(0);
    warm.lookup(1);
    for site in [warm, family.site(1)] {
        let needed = len_of(&site, &calling());
        for spare in [1, 4, 5, u8::MAX] {
            let options = calling().spare_bytes(spare);
            let wanted = (needed + usize::from(spare)).next_multiple_of(NOP.len());
            assert_eq!(len_of(&site, &options), wanted.min(LONGEST_SLOT));
        }
    }
    let code = slot_function(&family.site(2), &calling().spare_bytes(u8::MAX), 0);
    assert_eq!([1, 1].map(|key| run(&code, key)), [2, 2]);
}
