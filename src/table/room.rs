//! How much a family's tables hold, and how much they may.
//!
//! The sizes here are what a thing *counts for*: about the most heap memory that it takes, with its
//! share of the buckets of both forms of its table, of the index and of the ages. They do not
//! follow the real allocations, so the same calls evict the same answers on every platform.

use super::lookup_table::TableAnswer;

const ANSWER_BYTES: usize = 1024;
/// What each token adds to an answer.
const TOKEN_BYTES: usize = 80;
/// What a selector's first answer adds, for the table itself.
const TABLE_BYTES: usize = 2048;

/// The number of answers and their bytes, each with its limit.
pub struct Room {
    answers: usize,
    most_answers: usize,
    bytes: usize,
    most_bytes: usize,
}

impl Room {
    pub fn new(most_answers: usize, most_bytes: usize) -> Room {
        Room { answers: 0, most_answers, bytes: 0, most_bytes }
    }

    pub fn answers(&self) -> usize {
        self.answers
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether an answer with this many tokens fits beside the others, even in a table of its own.
    #[inline]
    pub fn fits(&self, tokens: usize) -> bool {
        self.answers < self.most_answers && self.bytes + bytes_of(tokens, true) <= self.most_bytes
    }

    /// Whether it would fit if there were no others.
    pub fn could_fit(&self, tokens: usize) -> bool {
        bytes_of(tokens, true) <= self.most_bytes
    }

    /// Counts a new answer. It `is_alone` if its table has no other.
    pub fn take(&mut self, answer: &TableAnswer, is_alone: bool) {
        self.answers += 1;
        self.bytes += bytes_of(answer.tokens.len(), is_alone);
    }

    /// Counts an answer that has gone. It `was_alone` if its table has no other.
    pub fn give_back(&mut self, answer: &TableAnswer, was_alone: bool) {
        self.answers -= 1;
        self.bytes -= bytes_of(answer.tokens.len(), was_alone);
    }
}

#[inline]
fn bytes_of(tokens: usize, is_alone: bool) -> usize {
    ANSWER_BYTES + tokens * TOKEN_BYTES + if is_alone { TABLE_BYTES } else { 0 }
}
