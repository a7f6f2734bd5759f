//! Tells which barrier covers an edit, whichever lock the edit was made under.
//!
//! Time is counted in barriers begun. Misses only read it, so they share its cache line in peace.

use super::{AtomicU64, Ordering, fence};
use crate::error::Error;

/// The span between the starts of two barriers. The default is before any edit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(u64);

#[repr(align(64))]
pub struct Clock {
    now: AtomicU64,
    last_edit: AtomicU64,
    /// A finished barrier covers the edits up to this tick.
    settled: AtomicU64,
}

impl Clock {
    pub fn new() -> Clock {
        Clock { now: AtomicU64::new(1), last_edit: AtomicU64::new(0), settled: AtomicU64::new(0) }
    }

    /// A tick whose end comes after all that this thread has done.
    #[inline]
    pub fn now(&self) -> Tick {
        // With the fence in `close`: whoever ends this tick sees our stores.
        if !mutant!("tick-read-with-no-fence") {
            fence(Ordering::SeqCst);
        }
        Tick(self.now.load(Ordering::Relaxed))
    }

    /// Counts an edit that has just been made, and that machine code may see late.
    #[inline]
    pub fn note_edit(&self) -> Tick {
        let Tick(now) = self.now();
        if self.last_edit.load(Ordering::Relaxed) < now {
            self.last_edit.fetch_max(now, Ordering::Relaxed);
        }
        Tick(now)
    }

    /// Of the edits that happened before this call.
    pub fn last_edit(&self) -> Tick {
        Tick(self.last_edit.load(Ordering::Relaxed))
    }

    /// Ends the current tick, and returns it once every thread sees its edits.
    pub fn close(&self, barrier: impl FnOnce() -> Result<(), Error>) -> Result<Tick, Error> {
        let ended = self.now.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        barrier()?;
        self.settled.fetch_max(ended, Ordering::Release);
        Ok(Tick(ended))
    }

    /// Returns once every thread sees the edits up to `edit`, whichever thread made them.
    pub fn settle(
        &self,
        Tick(edit): Tick,
        barrier: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.settled.load(Ordering::Acquire) < edit {
            return self.close(barrier).map(drop);
        }
        // Lookups read data, for which this is enough.
        fence(Ordering::SeqCst);
        Ok(())
    }
}
