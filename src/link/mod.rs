//! What machine code does about what sites know.

pub mod links;
pub mod miss_entries;
pub mod stubs;
