//! The synchronisation that the protocol rests on: the standard library's, or loom's.
//!
//! Reference counts and approximate counters are not part of the protocol and use `std` directly.

#[cfg(picache_loom)]
use loom::sync as imp;
#[cfg(not(picache_loom))]
use std::sync as imp;

pub use imp::atomic::{AtomicPtr, AtomicU64, Ordering, fence};
pub use imp::{Mutex, MutexGuard};

/// Locks `mutex`. The VM's code never unwinds under our locks, so poison carries no news.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs `body`, and aborts if it panics. Loom reports its findings by panic, so there it unwinds.
pub fn abort_on_panic<T>(body: impl FnOnce() -> T) -> T {
    extern "C" fn without_unwinding<T>(body: impl FnOnce() -> T) -> T {
        body()
    }
    if cfg!(picache_loom) { body() } else { without_unwinding(body) }
}
