//! Records that are named by ids, and can also be found by their content.

use std::ops::{Index, IndexMut};

use hashbrown::HashTable;

use super::shrink::room_for;
use crate::id::Id;
use crate::util::digest::Digest;
use crate::util::slab::Slab;

/// A record that an [`Interner`] can hold.
pub trait Interned {
    /// The hash of the content that the record is found by.
    fn digest(&self) -> Digest;
}

/// A slab of records, and a hash table of their ids. Indexing it must not change a record's digest.
pub struct Interner<I, T> {
    all: Slab<I, T>,
    /// Each id has its digest beside it, so that the table can grow without reading any record.
    by_digest: HashTable<(I, Digest)>,
}

impl<I, T> Default for Interner<I, T> {
    fn default() -> Self {
        Interner { all: Slab::default(), by_digest: HashTable::new() }
    }
}

impl<I: Id, T: Interned> Interner<I, T> {
    /// A record with this digest that `is_wanted` accepts.
    #[inline]
    pub fn find(&self, digest: Digest, is_wanted: impl Fn(&T) -> bool) -> Option<I> {
        let found = self
            .by_digest
            .find(digest.widened(), |&(id, own)| own == digest && is_wanted(&self.all[id]));
        found.map(|&(id, _)| id)
    }

    #[inline]
    pub fn insert(&mut self, record: T) -> I {
        let digest = record.digest();
        let id = self.all.insert(record);
        list(&mut self.by_digest, id, digest);
        id
    }

    pub fn remove(&mut self, id: I) -> T {
        let record = self.all.remove(id);
        unlist(&mut self.by_digest, id, record.digest());
        record
    }

    /// Lets `edit` change the content of each record. Two records may then have the same.
    pub fn edit_all(&mut self, mut edit: impl FnMut(I, &mut T)) {
        for (id, record) in self.all.iter_mut() {
            let old = record.digest();
            edit(id, record);
            if record.digest() != old {
                unlist(&mut self.by_digest, id, old);
                list(&mut self.by_digest, id, record.digest());
            }
        }
    }

    /// Gives back the room that a peak left. The result is that of [`Slab::shrink`].
    pub fn shrink(&mut self) -> bool {
        self.by_digest.shrink_to(room_for(self.all.len()), |(_, digest)| digest.widened());
        self.all.shrink()
    }
}

#[inline]
fn list<I: Id>(table: &mut HashTable<(I, Digest)>, id: I, digest: Digest) {
    table.insert_unique(digest.widened(), (id, digest), |(_, digest)| digest.widened());
}

fn unlist<I: Id>(table: &mut HashTable<(I, Digest)>, id: I, digest: Digest) {
    if let Ok(entry) = table.find_entry(digest.widened(), |&(own, _)| own == id) {
        entry.remove();
    }
}

impl<I: Id, T> Index<I> for Interner<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        &self.all[id]
    }
}

impl<I: Id, T> IndexMut<I> for Interner<I, T> {
    #[inline]
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.all[id]
    }
}
