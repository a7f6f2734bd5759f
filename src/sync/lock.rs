//! The one kind of lock. `docs/protocol.md` gives the order in which they are taken.

use std::sync::PoisonError;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::os::sync::{Mutex, MutexGuard};
use crate::os::{Host, Os};

/// Most locks are held for well under a microsecond, and across a page fault or a `CodeWriter` for
/// a few. Sleeping costs more than that.
const SPINS: u32 = 1000;
/// Bounds the wait for a sleeper that the OS does not run.
const YIELDS: u32 = 2000;

pub type Locked<'a, T> = MutexGuard<'a, T>;

/// On a cache line of its own, so that taking it does not disturb readers of its neighbours.
#[repr(align(64))]
pub struct Lock<T> {
    mutex: Mutex<T>,
    sleepers: AtomicU32,
}

impl<T> Lock<T> {
    pub fn new(data: T) -> Lock<T> {
        Lock { mutex: Mutex::new(data), sleepers: AtomicU32::new(0) }
    }

    /// Poisoning is ignored: the VM's code never unwinds under one of our locks.
    #[inline]
    pub fn lock(&self) -> Locked<'_, T> {
        if !Host::IS_MODEL
            && let Ok(guard) = self.mutex.try_lock()
        {
            return guard;
        }
        self.wait()
    }

    #[cold]
    fn wait(&self) -> Locked<'_, T> {
        for _ in (0..SPINS).take_while(|_| !Host::IS_MODEL) {
            std::hint::spin_loop();
            if let Ok(guard) = self.mutex.try_lock() {
                return guard;
            }
        }
        self.sleepers.fetch_add(1, Relaxed);
        let guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_sub(1, Relaxed);
        guard
    }

    /// Lets sleepers go first. They would never wake in time for the gaps in a loop of `lock`s.
    pub fn give_way(&self) {
        let is_wanted = |_: &u32| !Host::IS_MODEL && self.sleepers.load(Relaxed) > 0;
        (0..YIELDS).take_while(is_wanted).for_each(|_| std::thread::yield_now());
    }

    /// In a forked child, whose other threads are gone.
    pub fn forget_sleepers(&self) {
        self.sleepers.store(0, Relaxed);
    }
}
