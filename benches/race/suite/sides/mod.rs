//! The sides that race in machine code: ours, the peers, and hand-emitted code.
//!
//! Only ours and the empty caches can miss. The others are filled in advance and jump to a trap, so
//! they are spared the slow path that each site of a real cache has.

pub mod closure;
mod data;
pub mod data_caches;
pub mod element;
pub mod empty_caches;
pub mod hand;
mod hash;
pub mod keyed;
pub mod operator;
pub mod ours;
pub mod vtable;

pub use data::Place;
pub use hash::Hash;

use super::vm::runner::Runner;

/// One of the competitors for the place of a cell's peer.
pub struct Peer<'a> {
    pub name: String,
    pub runner: Runner<'a>,
}
