//! Finds a record's index by a hash of its content.

use std::hash::{BuildHasher, Hash};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

/// Each index is kept with its digest, so that growing reads no record.
#[derive(Default)]
pub struct Interner(HashTable<(Digest, u32)>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Digest(u32);

impl Digest {
    pub fn of(content: impl Hash) -> Digest {
        Digest(FxBuildHasher.hash_one(content) as u32)
    }

    /// The table takes bits from both ends.
    fn spread(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}

impl Interner {
    pub fn find(&self, digest: Digest, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let found = self.0.find(digest.spread(), |&(other, id)| other == digest && is_wanted(id));
        found.map(|&(_, id)| id)
    }

    pub fn insert(&mut self, digest: Digest, id: u32) {
        self.0.insert_unique(digest.spread(), (digest, id), |(digest, _)| digest.spread());
    }

    pub fn remove(&mut self, digest: Digest, id: u32) {
        if let Ok(entry) = self.0.find_entry(digest.spread(), |&(_, other)| other == id) {
            entry.remove();
        }
    }
}
