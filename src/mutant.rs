//! Mutants: switches that each break one safeguard of the protocol, to show that a loom model
//! notices.
//!
//! They do nothing outside loom. When you read the code:
//!
//! - `safeguard!("name", x)` is just `x`. The name says what goes wrong without it.
//! - `mutant!("name", { … })` is nothing at all.
//!
//! Under loom, the environment variable `PICACHE_MUTANT` turns on the switch that it names.
//! `tests/loom/mutants.rs` lists the switches, each with the model that must catch it.

/// An expression that the protocol relies on. The mutant has the value after `mutant =` in its
/// place, or else its type's default: `()`, `false`, `None` and so on.
macro_rules! safeguard {
    ($name:literal, $right:expr) => {
        safeguard!($name, $right, mutant = Default::default())
    };
    ($name:literal, $right:expr, mutant = $wrong:expr) => {
        if $crate::mutant::is_on($name) { $wrong } else { $right }
    };
}

/// Code that only the mutant runs.
macro_rules! mutant {
    ($name:literal, $wrong:block) => {
        if $crate::mutant::is_on($name) $wrong
    };
}

#[cfg(not(picache_loom))]
#[inline(always)]
pub const fn is_on(_name: &str) -> bool {
    false
}

#[cfg(picache_loom)]
pub fn is_on(name: &str) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<String>> =
        std::sync::LazyLock::new(|| std::env::var("PICACHE_MUTANT").ok());
    CHOSEN.as_deref() == Some(name)
}
