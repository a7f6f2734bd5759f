//! The lock around the unwinder's list and GDB's list, which all engines of the process share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Keeps every other engine from editing either list. It is held around each edit, and across a
/// fork, so that no child inherits an edit that is half made.
pub fn lock_registries() -> MutexGuard<'static, ()> {
    static REGISTRIES: Mutex<()> = Mutex::new(());
    REGISTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}
