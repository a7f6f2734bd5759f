//! What a stub does, as plain data.
//!
//! A [`plan::Plan`] has three executors: the two lowerings in `arch` and [`eval`], which defines
//! its meaning.
#![forbid(unsafe_code)]

pub mod action;
pub mod arrange;
pub mod dispatch;
pub mod eval;
pub mod handlers;
pub mod key;
pub mod plan;
pub mod program;
pub mod record;
pub mod run;
pub mod shape;
pub mod table;
