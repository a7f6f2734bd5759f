//! The ages of a family's answers, by which the tables find those that nothing uses.
//!
//! A hit leaves no trace. So once an answer has rested for some rounds it is *hidden*, and the next
//! call that needs it misses. That miss puts it back, with no question to the resolver, and it then
//! rests twice as long. An answer that stays hidden for as long as its first rest is *evicted*.
//!
//! # Rule `eviction`
//!
//! **An answer leaves a table in the same way whether it is invalidated or evicted.** Under the
//! family's lock, it is taken out of both forms of the table (rules `table-generations` and
//! `lock-free-lookups`). It is freed after a grace period (rule `grace-period`). So a later
//! invalidation of that answer, although it finds nothing, still waits for a barrier that covers
//! the eviction.
//!
//! - A hidden answer is put out of readers' reach in the same way, but stays in its table's index.
//!   So a sweep and a collector still find it. A miss may put it back, under the family's lock.
//! - A watch has its own copy of each answer (rule `watches`), and so loses nothing by an eviction.
//! - A miss may skip the table and ask the resolver (`admission.rs` says when). It is then like any
//!   other miss whose answer is not cached.

use crate::id::AnswerId;
use crate::sync::{Agenda, Round};

/// The rounds that a new answer rests, and that a hidden one waits for a call. It is several times
/// a site's first rest, since a table's answers are many, and each is used less often.
const FIRST_REST: u32 = if cfg!(picache_loom) { 1 } else { 32 };
/// How often the rest doubles. It ends at 1,024 rounds, as a site's does.
const MOST_DOUBLINGS: u8 = 5;
/// The most answers that one epoch hides or drops. That takes under a millisecond.
const ANSWERS_PER_EPOCH: usize = 4096;

/// When each answer is next to be looked at, and how often its rest has doubled.
#[derive(Default)]
pub struct Ages(Agenda<AnswerId, u8>);

impl Ages {
    pub fn add(&mut self, id: AnswerId, now: Round) {
        self.0.set(id, now.plus(FIRST_REST), 0);
    }

    pub fn remove(&mut self, id: AnswerId) {
        self.0.cancel(id);
    }

    /// Starts the wait of an answer that has just been hidden.
    pub fn note_hidden(&mut self, id: AnswerId, now: Round) {
        self.0.set(id, now.plus(FIRST_REST), self.doublings(id));
    }

    /// Starts the next rest of a hidden answer that a call has needed.
    pub fn note_used(&mut self, id: AnswerId, now: Round) {
        let doublings = (self.doublings(id) + 1).min(MOST_DOUBLINGS);
        self.0.set(id, now.plus(FIRST_REST << doublings), doublings);
    }

    fn doublings(&self, id: AnswerId) -> u8 {
        *self.0.note(id).expect("an answer in a table")
    }

    /// The answer to evict when the tables are full: the one that is due first. So an answer that
    /// has proved useful outlasts one that has not, and a new one outlasts an old one.
    pub fn least_wanted(&self) -> Option<AnswerId> {
        self.0.first()
    }

    /// The answers to hide or drop now.
    pub fn due(&self, now: Round) -> Vec<AnswerId> {
        self.0.due_by(now).take(ANSWERS_PER_EPOCH).collect()
    }

    /// The round in which an answer is next due.
    pub fn next_round(&self) -> Option<Round> {
        self.0.next_round()
    }
}
