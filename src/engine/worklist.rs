//! The parts of families that `reclaim` must visit (rule `worklist`).
//!
//! An engine may have thousands of families, of which few have changed since the last reclaim. So a
//! part joins the worklist whenever it is locked, and leaves once a reclaim finds no garbage in it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::families::FamilyRef;
use crate::sync::{Lock, Locked};
use crate::util::shrink::room_for;

/// What one of a family's locks guards.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    /// What the shards share: the hashed tables, the history and the watches.
    State,
    Shard(u8),
}

/// Names a part of a family.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PartRef {
    pub family: FamilyRef,
    pub part: Part,
}

/// The worklist, while a fork holds its lock.
pub type LockedWorklist<'a> = Locked<'a, FxHashSet<PartRef>>;

/// The parts that may have garbage.
pub struct Worklist(Lock<FxHashSet<PartRef>>);

impl Worklist {
    pub fn new() -> Worklist {
        Worklist(Lock::new(FxHashSet::default()))
    }

    /// A copy of the list. The parts stay on it, so that a reclaim on another thread finds them
    /// too.
    pub fn parts(&self) -> Vec<PartRef> {
        Vec::from_iter(self.0.lock().iter().copied())
    }

    pub fn remove(&self, part: PartRef) {
        let mut parts = self.0.lock();
        parts.remove(&part);
        let room = room_for(parts.len());
        parts.shrink_to(room);
    }

    /// Holds the list's lock, for a fork.
    pub fn freeze(&self) -> LockedWorklist<'_> {
        self.0.lock()
    }
}

/// The lock of a part. Taking it puts the part on the worklist, so no edit can forget to.
pub struct ListedLock<T> {
    lock: Lock<T>,
    /// Whether the part is on the worklist. Only the holder of the lock uses it.
    is_listed: AtomicBool,
    part: PartRef,
    worklist: Arc<Worklist>,
}

impl<T> ListedLock<T> {
    pub fn new(data: T, part: PartRef, worklist: &Arc<Worklist>) -> ListedLock<T> {
        let is_listed = AtomicBool::new(false);
        ListedLock { lock: Lock::new(data), is_listed, part, worklist: Arc::clone(worklist) }
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_, T> {
        let guard = self.lock.lock();
        if !self.is_listed.load(Relaxed) {
            self.join_worklist();
        }
        guard
    }

    /// The bare lock, for those who only read or wait, and would otherwise list every part there
    /// is.
    pub fn unlisted(&self) -> &Lock<T> {
        &self.lock
    }

    #[cold]
    fn join_worklist(&self) {
        self.worklist.0.lock().insert(self.part);
        self.is_listed.store(true, Relaxed);
    }

    /// Takes the part off the list, for a reclaim that has found no garbage in it. That must still
    /// hold the part's lock, or garbage that came meanwhile would never be visited.
    pub fn leave_worklist(&self, _locked: &Locked<'_, T>) {
        self.worklist.remove(self.part);
        self.is_listed.store(false, Relaxed);
    }
}
