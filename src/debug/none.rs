//! The stand-in for `linux` on a platform with no profiler or debugger that we can tell of code.

use std::ops::Range;

use super::tools::{OpenDebugger, Tool, ToolOptions};
use super::unwinding::Registration;
use crate::error::Error;

/// The unwinder of Windows takes code that it does not know for a leaf, which is right for all of
/// ours. Elsewhere no machine code runs.
pub const NEEDS_UNWIND_INFO: bool = false;

pub const OPEN_GDB: Option<OpenDebugger> = None;

pub fn open_profilers(_: &ToolOptions) -> Result<Vec<Box<dyn Tool>>, Error> {
    Ok(Vec::new())
}

pub fn register_leaves(_: Range<u64>) -> Registration {
    Box::new(())
}
