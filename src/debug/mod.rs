//! What profilers, debuggers and unwinders are told.

mod names;
mod unwind_info;
mod unwinding;

pub use names::{Named, Names};
pub use unwind_info::UnwindInfo;
pub use unwinding::Unwinding;
