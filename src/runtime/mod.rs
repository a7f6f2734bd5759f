//! What ties the parts together, under locks.

pub mod engine;
pub mod invalidate;
pub mod miss;
pub mod reclaim;
pub mod state;
