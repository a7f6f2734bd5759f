//! The parts of a family's tables that a reader may still be in (rule `grace-period`).

use std::sync::Arc;

use super::stub_table::StubTable;
use crate::sync::{Garbage, Retired, Tick};

/// What a family's tables have replaced, and what waits for a reclaim.
pub struct TableGarbage {
    /// Old buckets, the cells of closed tables, and the records of removed answers.
    parts: Retired<Arc<dyn Send + Sync>>,
    /// Emptied generations of stub tables. The stubs and slots that have them keep them allocated
    /// anyway. They are here so that their bytes count as garbage.
    generations: Retired<Arc<StubTable>>,
    /// The latest epoch whose grace period is over.
    pub reclaimed: Tick,
    pub engine: Arc<Garbage>,
}

impl TableGarbage {
    pub fn new(engine: Arc<Garbage>) -> TableGarbage {
        TableGarbage {
            parts: Retired::default(),
            generations: Retired::default(),
            reclaimed: Tick::default(),
            engine,
        }
    }

    /// Keeps `part` until a later epoch is reclaimed. It owns `more_bytes` besides its own.
    pub fn retire<T: Send + Sync + 'static>(&mut self, part: Arc<T>, more_bytes: usize) {
        self.parts.push(part, size_of::<T>() + more_bytes, &self.engine);
    }

    /// Takes a generation that its writer has emptied. If no stub or slot has it, it is freed now.
    pub fn retire_generation(&mut self, generation: Arc<StubTable>) {
        if Arc::strong_count(&generation) > 1 {
            let bytes = generation.heap_bytes();
            self.generations.push(generation, bytes, &self.engine);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.generations.is_empty()
    }

    /// Frees the parts with no grace period. The world is stopped (rule `stopped-world`).
    pub fn free_parts_now(&mut self) {
        self.parts.reclaim(Tick::LAST, &self.engine);
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.reclaimed = self.reclaimed.max(epoch);
        self.parts.reclaim(epoch, &self.engine);
        self.generations.reclaim(epoch, &self.engine);
    }
}
