//! A value that any thread may hold, and only the thread that made it may use.

use std::mem::ManuallyDrop;
use std::thread::{self, ThreadId};

/// A value that need not be `Send` or `Sync`, inside something that must be both.
///
/// If another thread drops it, the value is leaked, since its destructor must not run there.
pub struct ThreadBound<T> {
    value: ManuallyDrop<T>,
    owner: ThreadId,
}

// SAFETY: only the owner borrows or drops the value, and no other thread ever has the owner's id.
unsafe impl<T> Send for ThreadBound<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for ThreadBound<T> {}

impl<T> ThreadBound<T> {
    pub fn new(value: T) -> ThreadBound<T> {
        ThreadBound { value: ManuallyDrop::new(value), owner: thread::current().id() }
    }

    /// The value, if this thread made it.
    pub fn get(&self) -> Option<&T> {
        (thread::current().id() == self.owner).then(|| &*self.value)
    }
}

impl<T> Drop for ThreadBound<T> {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: the value is dropped only here.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
