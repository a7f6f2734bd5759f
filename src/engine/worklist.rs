//! The parts of families that an epoch and a reclaim must visit.
//!
//! An engine may have thousands of families, of which few have changed since the last reclaim. So
//! `epoch` and `reclaim` visit only the parts that are on the worklist. A *part* is a shard, or
//! what the family's own lock guards.
//!
//! # Rule `worklist`
//!
//! **A part that has garbage is on the worklist.**
//!
//! - Whoever locks a part lists it before editing it.
//! - A reclaim takes a part off the list only if it finds no garbage there, and does so before it
//!   unlocks the part.
//! - A family's idle stubs count as garbage of each of its shards. A stub falls idle only under a
//!   shard's lock, so at least that shard is listed.
//! - A slot whose site has changed counts as garbage too.
//! - A reclaim reads the list without emptying it. So a reclaim on another thread visits the same
//!   parts, and neither frees a retired family too early (rule `retiring-families`).
//!
//! A part may also have sites or answers to review in some later round. Whoever puts one of those
//! on the part's agenda lists the part too. Each reclaim that visits the part sets its *alarm*,
//! under the part's lock, and an epoch reviews only the parts whose alarms are due.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::families::FamilyRef;
use crate::sync::{Agenda, Lock, Locked, Round};
use crate::util::shrink::room_for;

/// What one of a family's locks guards.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// What the shards share: the hashed tables, the history and the watches.
    State,
    Shard(u8),
}

/// Names a part of a family.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartRef {
    pub family: FamilyRef,
    pub part: Part,
}

/// The worklist, while a fork holds its lock.
pub type LockedWorklist<'a> = Locked<'a, Parts>;

/// What the worklist's lock guards.
#[derive(Default)]
pub struct Parts {
    /// The parts that may have garbage.
    listed: FxHashSet<PartRef>,
    /// The round in which each part next has something to review.
    alarms: Agenda<PartRef>,
}

/// The parts that an epoch or a reclaim must visit.
pub struct Worklist(Lock<Parts>);

impl Worklist {
    pub fn new() -> Worklist {
        Worklist(Lock::new(Parts::default()))
    }

    /// A copy of the list. The parts stay on it, so that a reclaim on another thread finds them
    /// too.
    pub fn parts(&self) -> Vec<PartRef> {
        Vec::from_iter(self.0.lock().listed.iter().copied())
    }

    pub fn remove(&self, part: PartRef) {
        let listed = &mut self.0.lock().listed;
        listed.remove(&part);
        let room = room_for(listed.len());
        listed.shrink_to(room);
    }

    /// The parts that have something to review by `now`. Their alarms stay until a reclaim sets
    /// them again.
    pub fn due_for_review(&self, now: Round) -> Vec<PartRef> {
        self.0.lock().alarms.due_by(now).collect()
    }

    pub fn cancel_alarm(&self, part: PartRef) {
        self.0.lock().alarms.cancel(part);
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
    /// Whether the part has an alarm. Only the holder of the lock uses it.
    has_alarm: AtomicBool,
    part: PartRef,
    worklist: Arc<Worklist>,
}

impl<T> ListedLock<T> {
    pub fn new(data: T, part: PartRef, worklist: &Arc<Worklist>) -> ListedLock<T> {
        ListedLock {
            lock: Lock::new(data),
            is_listed: AtomicBool::new(false),
            has_alarm: AtomicBool::new(false),
            part,
            worklist: Arc::clone(worklist),
        }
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
        self.worklist.0.lock().listed.insert(self.part);
        self.is_listed.store(true, Relaxed);
    }

    /// Has the epochs from that round on review the part. With no round, none will.
    pub fn set_alarm(&self, round: Option<Round>, _locked: &Locked<'_, T>) {
        let had_alarm = self.has_alarm.swap(round.is_some(), Relaxed);
        match round {
            Some(round) => self.worklist.0.lock().alarms.set(self.part, round, ()),
            None if had_alarm => self.worklist.cancel_alarm(self.part),
            None => {}
        }
    }

    /// Takes the part off the list, for a reclaim that has found no garbage in it. That must still
    /// hold the part's lock, or garbage that came meanwhile would never be visited.
    pub fn leave_worklist(&self, _locked: &Locked<'_, T>) {
        self.worklist.remove(self.part);
        self.is_listed.store(false, Relaxed);
    }
}
