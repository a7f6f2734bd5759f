//! What the cache and the linker both know of a watch.

use std::sync::atomic::{AtomicBool, Ordering};

/// It is known by its address.
#[derive(Debug)]
pub struct WatchState {
    pub user_word: u64,
    /// Set with the linker locked. The fence that completes an invalidation publishes it.
    has_fired: AtomicBool,
}

impl WatchState {
    pub fn new(user_word: u64) -> WatchState {
        WatchState { user_word, has_fired: AtomicBool::new(false) }
    }

    #[inline]
    pub fn has_fired(&self) -> bool {
        self.has_fired.load(Ordering::Acquire)
    }

    /// Returns whether this is the first time.
    pub fn fire(&self) -> bool {
        !self.has_fired.swap(true, Ordering::AcqRel)
    }
}
