//! A JavaScript-like VM, with NaN-boxed values and shapes, whose peers are emitted in line.

pub mod keyed;
pub mod operator;
pub mod operator_peer;
pub mod property;
pub mod property_peer;
pub mod runner;
mod script;
pub mod values;
pub mod watchpoint;
