//! Work that `scripts/against-release` also builds against the first release, from `portable.rs`.
//!
//! So it may use only the released API, and of the race only `timing` and `workload`.

pub mod churn;
pub mod lookups;
pub mod vm;

/// Each cell's label, with `|` between its parts, and its time in nanoseconds.
pub type Times = Vec<(String, f64)>;
