//! Plain data that every layer uses: ids, addresses, errors, answers and what a VM can observe.

pub mod action;
pub mod address;
pub mod error;
pub mod event;
pub mod id;
pub mod interner;
pub mod profile;
pub mod shrink;
pub mod slab;
pub mod stats;
pub mod unwind_info;
pub mod watch;
pub mod words;
