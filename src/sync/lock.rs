//! The one kind of lock.
//!
//! A thread takes locks in this order, and may skip any. `docs/protocol.md` says what each guards.
//!
//! ```text
//! in `engine`   the list of engines, then an engine's list of families
//! in `family`   a shard's lock, then the family's lock
//! in `link`     the family's stubs, its names, the code heap, the origins
//! in `engine`   the worklist
//! ```

use std::sync::PoisonError;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::os::sync::{Mutex, MutexGuard};
use crate::os::{Host, Os};

/// How often to try a lock before sleeping. Most are held for well under a microsecond, and across
/// a page fault or a `CodeWriter` for a few, and sleeping costs more than that.
const SPINS: u32 = 1000;
/// How often to yield to a sleeper, in case the OS does not run it.
const YIELDS: u32 = 2000;

/// The data of a lock that is held, until this is dropped.
pub type Locked<'a, T> = MutexGuard<'a, T>;

/// A mutex that spins before it sleeps. It has a cache line of its own, so that taking it does not
/// disturb readers of its neighbours.
#[repr(align(64))]
pub struct Lock<T> {
    mutex: Mutex<T>,
    /// The number of threads that have stopped spinning.
    sleepers: AtomicU32,
}

impl<T> Lock<T> {
    pub fn new(data: T) -> Lock<T> {
        Lock { mutex: Mutex::new(data), sleepers: AtomicU32::new(0) }
    }

    /// Takes the lock. Poisoning is ignored: the VM's code never unwinds under one of our locks.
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
        let spins = if Host::IS_MODEL { 0 } else { SPINS };
        for _ in 0..spins {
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

    /// Waits, for a while, until no thread is asleep on the lock. A loop that takes the lock again
    /// and again calls this in between, since a sleeper would never wake in time for the gap.
    pub fn give_way(&self) {
        for _ in 0..YIELDS {
            if Host::IS_MODEL || self.sleepers.load(Relaxed) == 0 {
                return;
            }
            std::thread::yield_now();
        }
    }

    /// Resets the count of sleepers in a forked child, where those threads do not exist.
    pub fn forget_sleepers(&self) {
        self.sleepers.store(0, Relaxed);
    }
}
