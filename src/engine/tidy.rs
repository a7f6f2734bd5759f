//! *Tidying*: how an engine with one thread frees its own garbage.
//!
//! # Rule `one-thread`
//!
//! **A single-threaded engine is at a safepoint whenever its thread is in the engine**, with no
//! peek or lookup under way. There is no other thread to be in a stub, a slot or a peek, so the
//! engine needs no grace period from the VM.
//!
//! - At the end of a miss or an invalidation, if there is enough to free, the engine takes an epoch
//!   and reclaims it. What the VM can see still waits for the VM's own reclaim: entries, blocks of
//!   code, detached calls and families.
//! - That epoch starts or ends trials only after a miss. Doing so may call the hook for any family,
//!   and an invalidation may be part of a collection that has yet to relocate some families. The
//!   hook must not be given words that have moved.
//! - The engine may rewrite a slot at once, without the wait of rule `slot-bodies`. It closes the
//!   gate, drops the instructions that the thread has fetched, and arms the slot.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::core::EngineCore;
use super::reclaim::{reclaim_caches, review, take_epoch};
use crate::sync::{self, Garbage};

/// The operation that has just ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum After {
    Miss,
    /// An invalidation, or another change that the VM has asked for.
    Edit,
}

/// When an engine is next to tidy.
pub struct Tidying {
    pub(super) is_single_threaded: bool,
    /// The bytes of garbage at which it is due.
    due_at: AtomicUsize,
    /// The last tidying reviewed no sites, so the next miss is to tidy again.
    owes_review: AtomicBool,
}

impl Tidying {
    pub(super) fn new(is_single_threaded: bool, garbage: &Garbage) -> Tidying {
        let due_at = AtomicUsize::new(garbage.worthwhile_bytes());
        Tidying { is_single_threaded, due_at, owes_review: AtomicBool::new(false) }
    }

    #[inline]
    pub fn is_due(&self, garbage: &Garbage, after: After) -> bool {
        safeguard!("every-engine-tidies", self.is_single_threaded, mutant = true)
            && (garbage.bytes() >= self.due_at.load(Relaxed)
                || (after == After::Miss && self.owes_review.load(Relaxed)))
    }

    /// Counts from the garbage that there is now, which tidying may be unable to free.
    pub(super) fn start_again(&self, garbage: &Garbage) {
        self.due_at.store(garbage.bytes().saturating_add(garbage.worthwhile_bytes()), Relaxed);
    }
}

impl EngineCore {
    /// Tidies, if that is due. It is for the end of an operation that may have left garbage, when
    /// no lock is held and nothing is borrowed from a cache.
    #[inline]
    pub fn tidy_if_due(&self, after: After) {
        if self.shared.tidying.is_due(&self.shared.garbage, after) {
            self.tidy(after);
        }
    }

    #[cold]
    fn tidy(&self, after: After) {
        let shared = &self.shared;
        // This may be the end of a miss, which must not unwind.
        let events = sync::abort_on_panic(|| {
            let events = if after == After::Miss { review(self) } else { Vec::new() };
            shared.tidying.owes_review.store(after != After::Miss, Relaxed);
            let epoch = take_epoch(self).expect("a barrier for one thread makes no system call");
            // SAFETY: the only thread is here, and so at a safepoint.
            unsafe { reclaim_caches(self, epoch) };
            shared.tidying.start_again(&shared.garbage);
            events
        });
        shared.notify(&events);
    }
}
