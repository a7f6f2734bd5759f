//! The memory of one table that machine code probes. `stubs/table.rs` defines its format.
//!
//! A stub has the table's address in its code, and its record holds a reference that keeps the
//! table allocated. A polymorphic stub's own tables never change. A selector's table has one
//! writer, who alone calls the private methods here (rule `table-generations`).

use crate::host_memory::HostMemory;
use crate::os::{Host, Os};
use crate::stubs::action::Action;
use crate::stubs::arrange::{Needs, arrange};
use crate::stubs::key::Keys;
use crate::stubs::table::Probe;
use crate::sync::{AtomicU64, Ordering};

const _: () = assert!(Host::IS_MODEL || size_of::<AtomicU64>() == 8);

/// An array of buckets, of one to three words each. The first word of a bucket has its key.
pub struct StubTable {
    probe: Probe,
    words: Vec<AtomicU64>,
}

impl StubTable {
    /// A table of these keys, each with its value. `None` if they cannot be [arranged](arrange).
    pub fn new(entries: &[(Keys, u64)], needs: Needs) -> Option<StubTable> {
        let (probe, words) = arrange(entries, needs)?;
        let mut words: Vec<_> = words.into_iter().map(AtomicU64::new).collect();
        words.shrink_to_fit();
        Some(StubTable { probe: Probe { buckets: words.as_ptr() as u64, ..probe }, words })
    }

    /// All that a stub must know in order to probe the table.
    #[inline]
    pub fn probe(&self) -> &Probe {
        &self.probe
    }

    /// The number of buckets.
    pub(super) fn len(&self) -> usize {
        self.words.len() / self.probe.bucket_words()
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<StubTable>() + 8 * self.words.len()
    }

    fn words_of(&self, bucket: usize) -> &[AtomicU64] {
        &self.words[bucket * self.probe.bucket_words()..][..self.probe.bucket_words()]
    }

    fn first_word(&self, bucket: usize) -> u64 {
        self.words_of(bucket)[0].load(Ordering::Relaxed)
    }

    /// Whether the bucket is neither empty nor a tombstone.
    pub(super) fn has_answer(&self, bucket: usize) -> bool {
        let key = self.probe.key(self.first_word(bucket));
        // Zero marks an empty bucket, except in the first, which is the home of the key zero.
        (key != 0 || bucket == 0) && key != self.probe.tombstone(bucket)
    }

    /// Whether an inline slot, which looks only in a key's home, finds `key`. Any thread may ask.
    pub fn has_at_home(&self, key: Keys) -> bool {
        let probe = Probe { may_collide: false, ..self.probe };
        // SAFETY: only the table's own buckets are read.
        probe.locate(key, &unsafe { HostMemory::new() }).is_some()
    }

    /// Whether some key of two words in the table folds into this one word.
    pub(super) fn has_folded_key(&self, folded: u64) -> bool {
        // SAFETY: only the table's own buckets are read.
        self.probe.locate_folded(folded, &unsafe { HostMemory::new() }).is_some()
    }

    /// The key and the action in a bucket, if it has an answer.
    ///
    /// # Safety
    /// If the bucket points to a record, that is still allocated.
    pub(super) unsafe fn answer_in(&self, bucket: usize) -> Option<(Keys, Action)> {
        if !self.has_answer(bucket) {
            return None;
        }
        let word = self.first_word(bucket);
        // SAFETY: only the bucket and its record are read.
        let memory = unsafe { HostMemory::new() };
        Some((self.probe.unfold(bucket, word, &memory), self.probe.action(bucket, word, &memory)))
    }

    /// Puts an answer in a bucket. The key comes last, so a reader that finds the key finds its
    /// value.
    pub(super) fn fill(&self, bucket: usize, [first, rest @ ..]: [u64; 3]) {
        let words = self.words_of(bucket);
        // These stores release too, since a reader that found the same key before its removal may
        // load them, and follow the value to a record.
        for (word, new) in words[1..].iter().zip(rest) {
            word.store(new, Ordering::Release);
        }
        let order = safeguard!("key-stored-relaxed", Ordering::Release, mutant = Ordering::Relaxed);
        words[0].store(first, order);
    }

    /// Removes the key if the table has it, and returns its bucket.
    pub(super) fn remove(&self, key: Keys) -> Option<usize> {
        // SAFETY: only the table's own buckets are read.
        let (bucket, _) = self.probe.locate(key, &unsafe { HostMemory::new() })?;
        self.leave_tombstone(bucket);
        Some(bucket)
    }

    pub(super) fn remove_all(&self) {
        for bucket in (0..self.len()).filter(|&bucket| self.has_answer(bucket)) {
            self.leave_tombstone(bucket);
        }
    }

    /// Replaces a bucket's key with a tombstone. The value stays, for a reader that has already
    /// found the key, and may share the key's word.
    fn leave_tombstone(&self, bucket: usize) {
        let word = self.first_word(bucket);
        let without_key = word ^ self.probe.key(word);
        self.words_of(bucket)[0]
            .store(without_key ^ self.probe.tombstone(bucket), Ordering::Relaxed);
    }
}
