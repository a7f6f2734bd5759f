//! Giving shapes and names other words.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use picache::{Error, WordRole};

use super::Properties;
use super::family::{FIRST_NAME, FIRST_SHAPE, Guard, PropertyFamily};
use crate::collector::{permuted, relocate_either_way};

impl Properties {
    /// # Safety
    /// The world is stopped.
    pub unsafe fn move_shapes(&self, random: &mut Rng) -> Result<(), Error> {
        // Some have 32 bits, so that a guard's code changes its length.
        let shapes = Vec::from_iter((FIRST_SHAPE..FIRST_SHAPE + 6).chain(0x1000..0x1003));
        let names = Vec::from_iter(FIRST_NAME..FIRST_NAME + 6);
        for PropertyFamily { family, definitions } in &self.families {
            let mut forwarded = HashMap::new();
            for (role, words) in [(WordRole::Key, &shapes), (WordRole::Selector, &names)] {
                forwarded
                    .extend(words.iter().map(|&word| (role, word)).zip(permuted(words, random)));
            }
            let moved = |role, word| forwarded.get(&(role, word)).copied().unwrap_or(word);
            let update = |role, word: &AtomicU64| {
                word.store(moved(role, word.load(Ordering::Relaxed)), Ordering::Relaxed)
            };
            for property in &definitions.properties {
                update(WordRole::Key, &property.shape);
                match definitions.guard {
                    Guard::Shape => {}
                    Guard::TwoShapes => update(WordRole::Key, &property.second),
                    Guard::ShapeAndName => update(WordRole::Selector, &property.second),
                }
            }
            // SAFETY: the caller's promise is the same.
            let report = unsafe { relocate_either_way(family, moved, random) }?;
            assert!(report.sites.is_empty() && report.watches.is_empty(), "{report:?}");
        }
        Ok(())
    }
}
