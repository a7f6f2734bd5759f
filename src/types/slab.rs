//! Records named by ids, and lists threaded through them.

use std::ops::{Index, IndexMut};

use super::id::Id;

/// Growing by chunks avoids both the slack and the copy of one big vector.
const CHUNK: usize = 64;

/// A record never moves.
#[repr(C)]
pub struct Slab<I, T> {
    len: usize,
    free: Vec<I>,
    chunks: Vec<Box<[Option<T>; CHUNK]>>,
}

impl<I, T> Default for Slab<I, T> {
    fn default() -> Self {
        Slab { chunks: Vec::new(), free: Vec::new(), len: 0 }
    }
}

impl<I: Id, T> Slab<I, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the next `insert` takes an id that has never been used.
    pub fn has_no_gaps(&self) -> bool {
        self.free.is_empty()
    }

    /// The id that the next `insert` returns.
    #[inline]
    pub fn next_id(&self) -> I {
        self.free.last().copied().unwrap_or_else(|| I::at(self.len))
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> I {
        let id = self.free.pop().unwrap_or_else(|| I::at(self.len));
        if id.index() == self.chunks.len() * CHUNK {
            self.grow();
        }
        self.len += 1;
        // The slot is empty, and is not worth a cache miss to make sure.
        std::mem::forget(self.slot(id).replace(value));
        id
    }

    #[cold]
    fn grow(&mut self) {
        self.chunks.push(Box::new([const { None }; CHUNK]));
    }

    pub fn remove(&mut self, id: I) -> T {
        self.free.push(id);
        self.len -= 1;
        self.slot(id).take().expect("a live record")
    }

    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        self.chunks.get(id.index() / CHUNK)?[id.index() % CHUNK].as_ref()
    }

    pub fn for_each_mut(&mut self, mut visit: impl FnMut(I, &mut T)) {
        let slots = self.chunks.iter_mut().flat_map(|chunk| chunk.iter_mut()).enumerate();
        slots.for_each(|(index, slot)| {
            slot.iter_mut().for_each(|record| visit(I::at(index), record))
        });
    }

    #[inline]
    fn slot(&mut self, id: I) -> &mut Option<T> {
        &mut self.chunks[id.index() / CHUNK][id.index() % CHUNK]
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
