//! A handshake with the threads that call, which stops none of them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const ABSENT: u64 = u64::MAX;

pub struct Safepoints {
    requested: AtomicU64,
    /// By thread, the latest request that it has seen.
    seen: Vec<AtomicU64>,
}

impl Safepoints {
    /// Handshakes wait for each of `threads` from now until it has entered and left.
    pub fn new(threads: usize) -> Safepoints {
        let seen = (0..threads).map(|_| AtomicU64::new(0)).collect();
        Safepoints { requested: AtomicU64::new(0), seen }
    }

    pub fn enter(&self, thread: usize) -> Presence<'_> {
        Presence { requested: &self.requested, seen: &self.seen[thread] }
    }

    /// Returns once every thread has been at a safepoint.
    pub fn handshake(&self) {
        let request = self.requested.fetch_add(1, Ordering::AcqRel) + 1;
        while self.seen.iter().any(|seen| seen.load(Ordering::Acquire) < request) {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

pub struct Presence<'a> {
    requested: &'a AtomicU64,
    seen: &'a AtomicU64,
}

impl Presence<'_> {
    /// The thread is between calls or in a callee, and holds no object.
    pub fn poll(&self) {
        self.seen.store(self.requested.load(Ordering::Acquire), Ordering::Release);
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.seen.store(ABSENT, Ordering::Release);
    }
}
