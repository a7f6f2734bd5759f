//! What sites know.

pub mod case_sets;
pub mod counters;
pub mod hashed;
pub mod host_memory;
pub mod index;
pub mod policy;
pub mod sites;
pub mod tables;
