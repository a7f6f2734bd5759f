//! What profilers, debuggers and unwinders are told of generated code.
//!
//! Each is reached through a pointer, so that a program with only lookups links none.

mod eh_frame;
mod elf;
mod gdb;
mod jitdump;
mod kept_file;
mod log_file;
mod perf_map;
mod unwinder;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use gdb::Gdb;
pub use jitdump::Jitdump;
pub use perf_map::PerfMap;
pub use unwinder::register_leaves;

/// A profiler or a debugger that is told the names of routines. Its methods report no errors: a
/// failure loses names, which is no reason to fail a call.
pub trait Tool: Send {
    /// Announces that `code` is at `start`, perhaps in place of what was added there before.
    fn add(&mut self, start: u64, code: &[u8], name: &str);

    /// Announces that the code at `start` has been freed.
    fn remove(&mut self, _start: u64) {}

    /// Returns whatever a forked child will need and cannot get for itself.
    fn before_fork(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Starts the child's own output. `_carried` is what [`before_fork`](Self::before_fork) returned.
    fn after_fork_in_child(&mut self, _carried: &[u8]) {}
}

/// Held around each edit of the unwinder's list or the debugger's, which all engines share.
pub fn lock_registries() -> MutexGuard<'static, ()> {
    static REGISTRIES: Mutex<()> = Mutex::new(());
    REGISTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}
