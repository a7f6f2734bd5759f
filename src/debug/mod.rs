//! What profilers, debuggers and unwinders are told.

mod names;
mod unwind_info;

pub use names::{Named, Names};
pub use unwind_info::UnwindInfo;
