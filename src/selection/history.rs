//! A family's latest invalidations.
//!
//! A resolver runs with no lock held, so it may read a method just before the VM redefines that.
//! The invalidation that follows cannot find the answer, which is not cached yet: it *overtakes*
//! the answer. So a miss notes how many invalidations there have been before it asks, and
//! afterwards tests its answer against those that came meanwhile (rule `invalidation-completes`).

use std::collections::VecDeque;

use super::Selection;

/// The number of invalidations that are kept. An answer that took longer than this many is assumed
/// to have been overtaken.
const REMEMBERED: usize = 256;

/// The selections of the latest invalidations, and the count of all that there have been.
#[derive(Default)]
pub struct History {
    /// The newest comes first.
    latest: VecDeque<Selection>,
    count: u64,
}

impl History {
    /// Adds an invalidation. Returns how many there have now been.
    pub fn record(&mut self, selection: &Selection) -> u64 {
        self.latest.truncate(REMEMBERED - 1);
        self.latest.push_front(match selection {
            // A set of pairs may be large. It comes from listing all answers, which has just
            // overtaken everything anyway.
            Selection::Pairs(_) => Selection::All,
            other => other.clone(),
        });
        self.count += 1;
        self.count
    }

    /// Whether `is_relevant` accepts any invalidation after the first `seen`, or may have accepted
    /// one that has been forgotten.
    pub fn any_since(&self, seen: u64, is_relevant: impl FnMut(&Selection) -> bool) -> bool {
        // A count that the VM hands back may be anything, even one from the future.
        let since = self.count.wrapping_sub(seen);
        since > self.latest.len() as u64 || self.latest.iter().take(since as usize).any(is_relevant)
    }
}
