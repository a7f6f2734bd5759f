//! The memory of one table. Whoever bakes its address in holds a reference to it.

use std::fmt;

use crate::os::{Host, Os};
use crate::stubs::arrange::{Needs, arrange};
use crate::stubs::key::Keys;
use crate::stubs::table::Probe;
use crate::sync::{AtomicU64, Ordering};

const _: () = assert!(Host::IS_MODEL || size_of::<AtomicU64>() == 8);

pub struct StubTable {
    probe: Probe,
    words: Vec<AtomicU64>,
}

impl StubTable {
    /// `entries` are keys with their values. `None` if they cannot be [arranged](arrange).
    pub fn new(entries: &[(Keys, u64)], needs: Needs) -> Option<StubTable> {
        let (probe, words) = arrange(entries, needs)?;
        let mut words: Vec<_> = words.into_iter().map(AtomicU64::new).collect();
        words.shrink_to_fit();
        Some(StubTable { probe: Probe { slots: words.as_ptr() as u64, ..probe }, words })
    }

    #[inline]
    pub fn probe(&self) -> &Probe {
        &self.probe
    }

    pub fn len(&self) -> usize {
        self.words.len() / self.probe.slot_words()
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<StubTable>() + 8 * self.words.len()
    }

    /// For the one writer.
    pub fn first_word(&self, slot: usize) -> u64 {
        self.words[slot * self.probe.slot_words()].load(Ordering::Relaxed)
    }

    /// For the one writer.
    pub fn has_answer(&self, slot: usize) -> bool {
        let key = self.probe.key(self.first_word(slot));
        (key != 0 || slot == 0) && key != self.probe.tombstone(slot)
    }

    /// A reader that finds the key finds its value (rule `table-generations`).
    pub fn fill(&self, slot: usize, [first, value, second]: [u64; 3]) {
        let words = &self.words[slot * self.probe.slot_words()..];
        // One that found the same key before its removal may load these.
        for (word, new) in words[1..self.probe.slot_words()].iter().zip([value, second]) {
            word.store(new, Ordering::Release);
        }
        let order =
            if mutant!("key-stored-relaxed") { Ordering::Relaxed } else { Ordering::Release };
        words[0].store(first, order);
    }

    /// The value stays, for a reader that has already found the key.
    pub fn bury(&self, slot: usize) {
        let word = self.first_word(slot);
        let buried = word ^ self.probe.key(word) ^ self.probe.tombstone(slot);
        self.words[slot * self.probe.slot_words()].store(buried, Ordering::Relaxed);
    }

    pub fn bury_all(&self) {
        (0..self.len()).filter(|&slot| self.has_answer(slot)).for_each(|slot| self.bury(slot));
    }
}

/// By identity.
impl PartialEq for StubTable {
    fn eq(&self, other: &StubTable) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for StubTable {}

impl fmt::Debug for StubTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.probe.fmt(f)
    }
}
