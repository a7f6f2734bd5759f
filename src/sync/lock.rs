//! The one kind of lock, and the order in which the engine's locks are taken.
//!
//! # Rule `lock-order`
//!
//! **A thread takes locks in the order of this list**, and may skip any. Each lock is private to
//! the module that is named. Only a fork or `stats` holds two locks of one kind. No code of the
//! VM's runs under a lock, except a `CodeWriter`.
//!
//! 1. **Engines** (one in the process, in `engine`) guards the list of engines that a fork goes
//!    through. A miss never takes it.
//! 2. **Families** (one for each engine, in `engine`) guards the list of families, which of them
//!    are retired, and the making of a shard. A miss takes it only if its resolver asks for the
//!    family, or if it tidies (rule `one-thread`).
//! 3. **Shard** (up to 8 for each family, in `family`) guards the shard's sites, case sets and
//!    counters. It also guards their patch points, cold tables and inline slots, and the shard's
//!    run of free code memory. A miss takes it before and after the resolver.
//! 4. **Family** (one for each family, in `family`) guards the hashed tables, the history of
//!    invalidations, what is watched, the number of shards, and the adding of a handler. A miss
//!    takes it to use a hashed table, or if an invalidation came while the resolver ran. So does a
//!    miss whose call was detached, or whose site forgets a case that it has shown.
//! 5. **Stubs** (one for each family, in `link`) guards which stubs exist, and their users. A miss
//!    takes it to find or add the new stub, and to let go of the old one.
//! 6. **Names** (one for each family, in `link`) guards the names of selectors and keys. A miss
//!    takes it to name a stub for a profiler or a debugger.
//! 7. **Slot tables** (one for each family, in `link`) guards the tables of polymorphic sites'
//!    slots, and their memory. A miss takes it if it arms a slot that has such a table.
//! 8. **Code heap** (one for each engine, in `link`) guards free code memory, miss entries, thunks,
//!    the record of where gates are, the firing of watches, watchpoints' gates, and every
//!    `CodeWriter`. A miss takes it for a new run or miss entry, for a slot's gate, to use a
//!    `CodeWriter`, or to tell a profiler or a debugger.
//! 9. **Origins** (one for each engine, in `link`) guards the map of where each patch point ends.
//!    The map is edited only with the code heap locked too. A miss takes this lock once, with no
//!    other held, unless the family remembers the origin.
//! 10. **Worklist** (one for each engine, in `engine`) guards which parts of families an epoch and
//!     a reclaim must visit. A miss takes it if its shard or family was not yet listed.
//! 11. **Registries** (one in the process, in `debug`) guards our edits of the unwinder's list and
//!     GDB's, so that a fork splits none. A miss takes it to tell GDB of a stub, or under
//!     `UnwindInfo::All` for an arena's first miss entry.
//!
//! Three plain mutexes are not in the list. Each is taken only under a lock that is, so a fork
//! never finds it held: a watch's list of conditions (`watch.rs`), the page protection of the ready
//! `CodeWriter` (`memory/protection.rs`), and the pages of a mapping (`os/linux/views.rs`).
//!
//! A stub that has several guards or a table is made with only its shard locked, so two shards may
//! make the same stub at once. The second to add it takes the first's instead. It frees its own at
//! once, since no patch point has led there.
//!
//! Any thread may read these with no lock:
//!
//! - a site's pointer to its case set, and the hashed tables (rules `lock-free-lookups` and
//!   `table-generations`);
//! - the cold tables (rule `cold-table`);
//! - a family's handlers and its recent origins;
//! - the clock, the counts of invalidations and of reclaims, and whether a watch has fired;
//! - the list of arenas, the bytes that describe them (rule `granule-bytes`), and the map of inline
//!   slots (rule `lasting-slot-map`).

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
