//! The profilers, the debugger and the unwinder of Linux.

mod eh_frame;
mod elf;
mod gdb;
mod jitdump;
mod kept_file;
mod log_file;
mod perf_map;
mod unwinder;

use gdb::Gdb;
use jitdump::Jitdump;
use perf_map::PerfMap;
pub use unwinder::register_leaves;

use super::tools::{OpenDebugger, Tool, ToolOptions};
use crate::error::Error;

/// The unwinder stops at code that it has not been told of.
pub const NEEDS_UNWIND_INFO: bool = true;

/// The way to join GDB's interface. Only a program that uses this constant links GDB's symbols.
pub const OPEN_GDB: Option<OpenDebugger> = Some(|| Box::new(Gdb::open()));

/// Opens each of the files for `perf` that `options` asks for.
pub fn open_profilers(options: &ToolOptions) -> Result<Vec<Box<dyn Tool>>, Error> {
    let mut profilers: Vec<Box<dyn Tool>> = Vec::new();
    if options.perf_map {
        profilers.push(Box::new(PerfMap::open()?));
    }
    if let Some(directory) = &options.jitdump {
        profilers.push(Box::new(Jitdump::open(directory)?));
    }
    Ok(profilers)
}
