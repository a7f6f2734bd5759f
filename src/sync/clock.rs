//! The engine's clock, which tells whether a barrier has covered an edit.
//!
//! Another core may go on running instructions that it fetched before an edit of code, until the
//! next *barrier*. A barrier is a system call, so one should cover as many edits as it can,
//! whichever threads made them and under whichever locks.
//!
//! Time is therefore counted in barriers begun. An edit notes the current [`Tick`], and a barrier
//! ends that tick. A miss only reads the clock, so misses on different cores do not fight over its
//! cache line.
//!
//! The same ticks date garbage. The VM's `Epoch` is a tick that a barrier has ended, and reclaiming
//! it frees the garbage of that tick and earlier ones.

use super::{AtomicU64, Ordering, fence};
use crate::error::Error;

/// The span between the starts of two barriers. The default is before any edit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(u64);

impl Tick {
    /// Later than any that the clock comes to.
    pub const LAST: Tick = Tick(u64::MAX);
}

/// Three ticks, on a cache line of their own.
#[repr(align(64))]
pub struct Clock {
    /// The current tick.
    now: AtomicU64,
    /// The latest tick in which code was edited.
    last_edit: AtomicU64,
    /// A finished barrier covers the edits up to this tick.
    settled: AtomicU64,
}

impl Clock {
    pub fn new() -> Clock {
        Clock { now: AtomicU64::new(1), last_edit: AtomicU64::new(0), settled: AtomicU64::new(0) }
    }

    /// The current tick. The barrier that ends it comes after all that this thread has done so far.
    #[inline]
    pub fn now(&self) -> Tick {
        // This fence pairs with the one in `end_tick`, so that whoever ends the tick sees our
        // stores.
        safeguard!("tick-read-with-no-fence", fence(Ordering::SeqCst));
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

    /// The tick of the latest edit that happened before this call.
    pub fn last_edit(&self) -> Tick {
        Tick(self.last_edit.load(Ordering::Relaxed))
    }

    /// Ends the current tick with a barrier, and returns that tick once every thread sees its
    /// edits.
    pub fn end_tick(&self, barrier: impl FnOnce() -> Result<(), Error>) -> Result<Tick, Error> {
        let ended = self.now.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        barrier()?;
        self.settled.fetch_max(ended, Ordering::Release);
        Ok(Tick(ended))
    }

    /// Returns once every thread sees the edits up to `edit`, whichever thread made them. It makes
    /// a barrier unless a finished one already covers them.
    pub fn settle(
        &self,
        Tick(edit): Tick,
        barrier: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.settled.load(Ordering::Acquire) < edit {
            return self.end_tick(barrier).map(drop);
        }
        // No code is stale. Lookups read only data, for which a fence is enough.
        fence(Ordering::SeqCst);
        Ok(())
    }
}
