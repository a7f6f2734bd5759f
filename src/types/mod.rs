//! Plain data that every layer uses.

pub mod action;
pub mod case_set;
pub mod error;
pub mod event;
pub mod interner;
pub mod slab;
