//! Records named by ids, and lists threaded through them.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut};

use super::shrink::trim;
use crate::id::Id;

/// The number of records in a chunk. Growing by chunks avoids both the slack and the copy of one
/// big vector.
const CHUNK: usize = 64;
/// A shrinking goes through at most this many free ids for each removal since the last.
const STEPS_PER_REMOVAL: usize = 2 * CHUNK;

/// Records of one kind, each named by an id. A record never moves, so a reader with no lock may
/// hold a pointer to one. The id of a removed record goes to a later one.
pub struct Slab<I, T> {
    len: usize,
    /// The ids that have no record, and whose chunks exist. The last is used next.
    free: Vec<I>,
    /// The records by id, in chunks. A chunk is `None` once it has been freed.
    chunks: Vec<Option<Box<[Option<T>; CHUNK]>>>,
    /// The first id of each chunk that has been freed, the lowest last. None of its ids is in
    /// `free`.
    vacant: Vec<I>,
    /// The number of removals since the slab was last shrunk.
    removals: usize,
}

impl<I, T> Default for Slab<I, T> {
    fn default() -> Self {
        Slab { chunks: Vec::new(), free: Vec::new(), len: 0, vacant: Vec::new(), removals: 0 }
    }
}

impl<I: Id, T> Slab<I, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the next `insert` takes an id above all others.
    pub fn has_no_gaps(&self) -> bool {
        self.free.is_empty() && self.vacant.is_empty()
    }

    /// The id that the next `insert` returns.
    #[inline]
    pub fn next_id(&self) -> I {
        self.free.last().or(self.vacant.last()).copied().unwrap_or_else(|| I::at(self.len))
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> I {
        // With no free id, any chunk that has room is the last, and is filled in order.
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.len.is_multiple_of(CHUNK) => self.grow(),
            None => I::at(self.len),
        };
        self.len += 1;
        // The place is empty. An assignment would read it, to drop it, and so wait for a cache
        // miss.
        std::mem::forget(self.place(id).replace(value));
        id
    }

    /// Makes a chunk, and returns its first id.
    #[cold]
    fn grow(&mut self) -> I {
        // Filled on the heap, since an array of large records would first be built on the stack.
        let mut empty = Vec::new();
        empty.resize_with(CHUNK, || None);
        let chunk = empty.into_boxed_slice().try_into().ok();
        let Some(first) = self.vacant.pop() else {
            self.chunks.push(chunk);
            return I::at(self.len);
        };
        self.chunks[first.index() / CHUNK] = chunk;
        self.free.extend((1..CHUNK).rev().map(|offset| I::at(first.index() + offset)));
        first
    }

    /// If it is mostly empty, frees the empty chunks, and puts low ids first in line so that others
    /// can empty. Returns whether it did, which is when lists by id are worth shrinking too.
    pub fn shrink(&mut self) -> bool {
        let spare = self.free.len();
        let is_due = spare >= self.len.max(2 * CHUNK) || (self.len == 0 && self.chunks.len() > 2);
        if !is_due || self.removals.saturating_mul(STEPS_PER_REMOVAL) < spare {
            return false;
        }
        // Gather every unused id, from the highest down, so that those of one chunk are together.
        let mut ids = std::mem::take(&mut self.free);
        let never_used = self.len + spare + self.vacant.len() * CHUNK..self.chunks.len() * CHUNK;
        ids.extend(never_used.map(I::at));
        ids.sort_unstable_by_key(|id| Reverse(id.index()));
        for of_chunk in ids.chunk_by(|a, b| a.index() / CHUNK == b.index() / CHUNK) {
            if of_chunk.len() == CHUNK {
                let first = of_chunk[CHUNK - 1];
                self.chunks[first.index() / CHUNK] = None;
                self.vacant.push(first);
            } else {
                self.free.extend(of_chunk);
            }
        }
        trim(&mut self.chunks, Option::is_none);
        self.vacant.retain(|first| first.index() < self.chunks.len() * CHUNK);
        self.vacant.sort_unstable_by_key(|id| Reverse(id.index()));
        self.vacant.shrink_to_fit();
        self.free.shrink_to_fit();
        self.removals = 0;
        true
    }

    pub fn remove(&mut self, id: I) -> T {
        self.free.push(id);
        self.len -= 1;
        self.removals += 1;
        self.place(id).take().expect("a live record")
    }

    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        self.chunks.get(id.index() / CHUNK)?.as_ref()?[id.index() % CHUNK].as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        let chunks = self.chunks.iter().enumerate();
        chunks.filter_map(|(number, chunk)| Some((number, chunk.as_ref()?))).flat_map(
            |(number, chunk)| {
                let places = (number * CHUNK..).zip(chunk.iter());
                places.filter_map(|(index, place)| Some((I::at(index), place.as_ref()?)))
            },
        )
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (I, &mut T)> {
        let chunks = self.chunks.iter_mut().enumerate();
        chunks.filter_map(|(number, chunk)| Some((number, chunk.as_mut()?))).flat_map(
            |(number, chunk)| {
                let places = (number * CHUNK..).zip(chunk.iter_mut());
                places.filter_map(|(index, place)| Some((I::at(index), place.as_mut()?)))
            },
        )
    }

    /// Where the record with this id is, or would be. Its chunk exists.
    #[inline]
    fn place(&mut self, id: I) -> &mut Option<T> {
        &mut self.chunks[id.index() / CHUNK].as_mut().expect("a live record")[id.index() % CHUNK]
    }
}

impl<I: Id, T> Index<I> for Slab<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        self.get(id).expect("a live record")
    }
}

impl<I: Id, T> IndexMut<I> for Slab<I, T> {
    #[inline]
    fn index_mut(&mut self, id: I) -> &mut T {
        self.place(id).as_mut().expect("a live record")
    }
}

/// A record's place in a doubly linked list, whose owner keeps the first id.
#[derive(Clone, Copy)]
pub struct ListNode<I> {
    previous: Option<I>,
    next: Option<I>,
}

impl<I> ListNode<I> {
    pub const ALONE: ListNode<I> = ListNode { previous: None, next: None };

    pub fn next(self) -> Option<I> {
        self.next
    }
}

/// A record that can be in a list.
pub trait Listed<I> {
    fn node(&self) -> ListNode<I>;
    fn node_mut(&mut self) -> &mut ListNode<I>;
}

impl<I: Id, T: Listed<I>> Slab<I, T> {
    #[inline]
    pub fn push_front(&mut self, first: &mut Option<I>, id: I) {
        *self[id].node_mut() = ListNode { previous: None, next: *first };
        if let Some(second) = first.replace(id) {
            self[second].node_mut().previous = Some(id);
        }
    }

    /// Takes `id` out of the list that starts at `first`.
    pub fn unlist(&mut self, first: &mut Option<I>, id: I) {
        let ListNode { previous, next } = self[id].node();
        match previous {
            None => *first = next,
            Some(previous) => self[previous].node_mut().next = next,
        }
        if let Some(next) = next {
            self[next].node_mut().previous = previous;
        }
    }

    /// The ids in the list that starts at `first`.
    pub fn list(&self, first: Option<I>) -> impl Iterator<Item = I> {
        std::iter::successors(first, |&id| self[id].node().next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::PatchPointId;

    #[test]
    fn records_stay_put_while_it_grows_and_shrinks() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut slab = Slab::<PatchPointId, PatchPointId>::default();
        let mut live = Vec::new();
        for _ in 0..200 {
            for _ in 0..random.usize(..1500) {
                let id = slab.next_id();
                assert!(slab.get(id).is_none() && slab.insert(id) == id);
                live.push((id, &raw const slab[id]));
            }
            let one_in = 1 << random.u8(..11);
            live.retain(|&(id, _)| random.usize(..one_in) == 0 || slab.remove(id) != id);
            if slab.shrink() {
                assert!(slab.chunks.iter().flatten().count() <= live.len());
            }
            assert!(live.iter().all(|&(id, at)| slab[id] == id && std::ptr::eq(at, &slab[id])));
        }
    }
}
