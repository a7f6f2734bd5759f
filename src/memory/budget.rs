//! The limit on an engine's resident code memory.
#![forbid(unsafe_code)]

use crate::error::Error;

/// How many bytes of code memory an engine may have resident, and how many it has.
pub struct Budget {
    limit: u64,
    /// The size of the resident pages of all arenas. It never passes the limit.
    spent: u64,
}

impl Budget {
    pub fn new(limit: usize) -> Budget {
        Budget { limit: limit as u64, spent: 0 }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn spent(&self) -> u64 {
        self.spent
    }

    pub fn left(&self) -> u64 {
        self.limit - self.spent
    }

    /// Counts pages that have become resident. There must be that much [`left`](Self::left).
    pub fn spend(&mut self, bytes: u64) {
        self.spent += bytes;
    }

    /// Counts pages that have gone back to the system.
    pub fn refund(&mut self, bytes: u64) {
        self.spent -= bytes;
    }

    /// The error for a request that the budget cannot afford.
    pub fn exhausted(&self) -> Error {
        Error::BudgetExhausted { budget: self.limit as usize }
    }
}
