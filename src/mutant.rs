//! Mutants: switches that each turn off one safeguard of the protocol, to show that a loom model
//! notices its absence.
//!
//! When you read the code, take every `mutant!(…)` as `false`. It only marks the line as one that a
//! model checks. Under loom, the environment variable `PICACHE_MUTANT` turns on the switch that it
//! names. `tests/loom/mutants.rs` lists the switches, each with the model that must catch it.

/// Whether the safeguard with this name has been turned off. Outside loom it never is.
#[cfg(not(picache_loom))]
macro_rules! mutant {
    ($name:literal) => {
        false
    };
}

#[cfg(picache_loom)]
macro_rules! mutant {
    ($name:literal) => {
        $crate::mutant::CHOSEN.as_deref() == Some($name)
    };
}

/// The name of the mutant that this process runs, if any.
#[cfg(picache_loom)]
pub static CHOSEN: std::sync::LazyLock<Option<String>> =
    std::sync::LazyLock::new(|| std::env::var("PICACHE_MUTANT").ok());
