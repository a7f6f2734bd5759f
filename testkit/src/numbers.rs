//! A family with no objects: its receiver is a number, which is its own key.

use picache::{Action, Engine, FamilyBuilder, Key};

/// A family whose answer is a constant: the key plus `addend`.
pub fn adding(engine: &Engine, addend: u64) -> FamilyBuilder {
    engine.family(Key::arg(0), move |miss| Action::constant(miss.key() + addend))
}
