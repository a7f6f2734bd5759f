//! The parts of a backend that run on this very processor, and are the same under every OS.
//!
//! Under loom, and where there is no machine code, `no_cpu.rs` stands in for this file.

pub use crate::arch::host::flush::store_patch;
use crate::arch::host::thread::FloatEnvironment;
pub use crate::arch::host::trampoline::{address as trampoline, caller, returner};

/// Runs `body`, then puts back the floating-point modes and exception flags
/// (rule `miss-leaves-no-trace`).
#[inline]
pub fn keeping_floats(body: impl FnOnce()) {
    let environment = FloatEnvironment::read();
    body();
    environment.restore();
}
