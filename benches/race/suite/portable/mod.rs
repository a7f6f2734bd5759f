//! The rows that need no machine code: an interpreter's lookups, and classes that come and go.

pub mod churn;
pub mod lookups;
pub mod vm;

/// Each cell's label, with `|` between its parts, and its time in nanoseconds.
pub type Times = Vec<(String, f64)>;
