//! A family with no objects: its receiver is a number, which is its own key.

use picache::{Action, Engine, FamilyBuilder, Key};

#[cfg(machine_code)]
use crate::gates::Inlined;
use crate::port::Port;

/// A family whose answer is a constant: the key plus `addend`.
pub fn adding(engine: &Engine, addend: u64) -> FamilyBuilder {
    engine.family(Key::arg(0), move |miss| Action::constant(miss.key() + addend))
}

/// A family whose [`answer`] tells apart selectors and second words too.
pub fn summing(engine: &Engine) -> FamilyBuilder {
    engine.family(Key::arg(0), |miss| answer(miss.selector(), miss.key(), miss.second_key()))
}

/// What a call through a [`summing`] family returns.
pub fn sum(selector: u64, key: u64, second_key: u64) -> u64 {
    (selector << 48).wrapping_add(second_key << 32).wrapping_add(key).wrapping_add(1)
}

pub fn answer(selector: u64, key: u64, second_key: u64) -> Action {
    Action::constant(sum(selector, key, second_key))
}

/// Calls with each of `keys`, and asserts that the result is the [`sum`] for the selector 0. The
/// port's family has numbers as its receivers, and constants as its answers.
#[track_caller]
pub fn check(port: &Port<'_>, keys: impl IntoIterator<Item = u64>) {
    for key in keys {
        // SAFETY: such a family loads nothing.
        assert_eq!(unsafe { port.call(key, 0) }, sum(0, key, 0), "{}", port.site.dump());
    }
}

/// As [`check`], for one call of a function with a slot. Returns whether the slot served it.
#[cfg(machine_code)]
#[track_caller]
pub fn serves(code: &Inlined, key: u64) -> bool {
    // SAFETY: such a family loads nothing, and ignores argument 1.
    let (result, is_served) = unsafe { code.call_and_tell(key) };
    assert_eq!(result, sum(0, key, 0));
    is_served
}
