//! The part of a watch that its families and its watchpoints share.

use std::sync::atomic::{AtomicBool, Ordering};

/// Whether a watch has fired, and the word that the VM knows it by.
#[derive(Debug)]
pub struct WatchState {
    pub user_word: u64,
    /// In an engine with machine code it is set with the code heap locked, as watchpoints are
    /// added. The fence that completes an invalidation shows it to other threads.
    has_fired: AtomicBool,
}

impl WatchState {
    pub fn new(user_word: u64) -> WatchState {
        WatchState { user_word, has_fired: AtomicBool::new(false) }
    }

    /// A number that no other live watch has: its address.
    pub(super) fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    pub fn has_fired(&self) -> bool {
        self.has_fired.load(Ordering::Acquire)
    }

    /// Marks the watch as fired. Returns whether this is the first time.
    pub(super) fn fire(&self) -> bool {
        !self.has_fired.swap(true, Ordering::AcqRel)
    }
}
