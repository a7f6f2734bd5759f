//! Records named by ids, and lists threaded through them.

use std::ops::{Index, IndexMut};

use super::shrink::trim;
use crate::id::Id;

/// Growing by chunks avoids both the slack and the copy of one big vector.
const CHUNK: usize = 64;
/// A shrinking goes through at most this many free ids for each removal since the last.
const STEPS_PER_REMOVAL: usize = 2 * CHUNK;

/// A record never moves.
#[repr(C)]
pub struct Slab<I, T> {
    len: usize,
    free: Vec<I>,
    chunks: Vec<Option<Box<[Option<T>; CHUNK]>>>,
    /// The first id of each chunk that has been freed, the lowest last. None of its ids is in `free`.
    vacant: Vec<I>,
    /// Since it was last shrunk.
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

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> I {
        // With no free id, any chunk that has room is the last, and is filled in order.
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.len.is_multiple_of(CHUNK) => self.grow(),
            None => I::at(self.len),
        };
        self.len += 1;
        // The slot is empty, and is not worth a cache miss to make sure.
        std::mem::forget(self.slot(id).replace(value));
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
        let mut ids = std::mem::take(&mut self.free);
        let never_used = self.len + spare + self.vacant.len() * CHUNK..self.chunks.len() * CHUNK;
        ids.extend(never_used.map(I::at));
        sort_downwards(&mut ids);
        for of_chunk in ids.chunk_by(|a, b| a.index() / CHUNK == b.index() / CHUNK) {
            match of_chunk.get(CHUNK - 1) {
                Some(&first) => {
                    self.chunks[first.index() / CHUNK] = None;
                    self.vacant.push(first);
                }
                None => self.free.extend(of_chunk),
            }
        }
        trim(&mut self.chunks, Option::is_none);
        self.vacant.retain(|first| first.index() < self.chunks.len() * CHUNK);
        sort_downwards(&mut self.vacant);
        self.vacant.shrink_to_fit();
        self.free.shrink_to_fit();
        self.removals = 0;
        true
    }

    pub fn remove(&mut self, id: I) -> T {
        self.free.push(id);
        self.len -= 1;
        self.removals += 1;
        self.slot(id).take().expect("a live record")
    }

    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        self.chunks.get(id.index() / CHUNK)?.as_ref()?[id.index() % CHUNK].as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.chunks.iter().flatten().flat_map(|chunk| chunk.iter().flatten())
    }

    pub fn for_each_mut(&mut self, mut visit: impl FnMut(I, &mut T)) {
        for (number, chunk) in self.chunks.iter_mut().enumerate() {
            let Some(chunk) = chunk else { continue };
            for (index, slot) in (number * CHUNK..).zip(chunk.iter_mut()) {
                slot.iter_mut().for_each(|record| visit(I::at(index), record));
            }
        }
    }

    #[inline]
    fn slot(&mut self, id: I) -> &mut Option<T> {
        &mut self.chunks[id.index() / CHUNK].as_mut().expect("a live record")[id.index() % CHUNK]
    }
}

/// By way of plain numbers, so that a program has one copy of the sort and not one for each slab.
pub fn sort_downwards<I: Id>(ids: &mut [I]) {
    let mut indexes = Vec::from_iter(ids.iter().map(|id| id.index()));
    indexes.sort_unstable();
    ids.iter_mut().rev().zip(indexes).for_each(|(id, index)| *id = I::at(index));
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
        self.slot(id).as_mut().expect("a live record")
    }
}

/// A record's place in a doubly linked list, whose owner keeps the first id.
#[derive(Clone, Copy)]
pub struct Node<I> {
    previous: Option<I>,
    next: Option<I>,
}

impl<I> Node<I> {
    pub const ALONE: Node<I> = Node { previous: None, next: None };

    pub fn next(self) -> Option<I> {
        self.next
    }
}

pub trait Listed<I> {
    fn node(&self) -> Node<I>;
    fn node_mut(&mut self) -> &mut Node<I>;
}

impl<I: Id, T: Listed<I>> Slab<I, T> {
    #[inline(always)]
    pub fn push_front(&mut self, first: &mut Option<I>, id: I) {
        *self[id].node_mut() = Node { previous: None, next: *first };
        if let Some(second) = first.replace(id) {
            self[second].node_mut().previous = Some(id);
        }
    }

    pub fn unlist(&mut self, first: &mut Option<I>, id: I) {
        let Node { previous, next } = self[id].node();
        match previous {
            None => *first = next,
            Some(previous) => self[previous].node_mut().next = next,
        }
        if let Some(next) = next {
            self[next].node_mut().previous = previous;
        }
    }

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
        let (mut slab, mut live) = (Slab::<PatchPointId, PatchPointId>::default(), Vec::new());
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
