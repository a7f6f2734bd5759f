//! The parts of a family's tables that a reader may still be in (rule `grace-period`).

use std::sync::Arc;

use crate::sync::{Garbage, Retired, Tick};

/// Old buckets, the cells of closed tables, and the records of removed answers.
pub struct TableGarbage {
    parts: Retired<Arc<dyn Send + Sync>>,
    /// The latest epoch whose grace period is over.
    pub reclaimed: Tick,
    pub engine: Arc<Garbage>,
}

impl TableGarbage {
    pub fn new(engine: Arc<Garbage>) -> TableGarbage {
        TableGarbage { parts: Retired::default(), reclaimed: Tick::default(), engine }
    }

    /// Keeps `part` until a later epoch is reclaimed. It owns `more_bytes` besides its own.
    pub fn retire<T: Send + Sync + 'static>(&mut self, part: Arc<T>, more_bytes: usize) {
        self.parts.push(part, size_of::<T>() + more_bytes, &self.engine);
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.reclaimed = self.reclaimed.max(epoch);
        self.parts.reclaim(epoch, &self.engine);
    }
}
