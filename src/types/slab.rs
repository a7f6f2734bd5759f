//! Records named by 32-bit indexes, and lists threaded through them.

use std::ops::{Index, IndexMut};

/// The index of no record.
pub const NONE: u32 = u32::MAX;

/// Growing by chunks avoids both the slack and the copy of one big vector.
const CHUNK: usize = 1024;

pub struct Slab<T> {
    chunks: Vec<Vec<Option<T>>>,
    free: Vec<u32>,
    len: usize,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Slab { chunks: Vec::new(), free: Vec::new(), len: 0 }
    }
}

impl<T> Slab<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The index that the next `insert` returns.
    pub fn next_index(&self) -> u32 {
        self.free.last().copied().unwrap_or(self.len as u32)
    }

    pub fn insert(&mut self, value: T) -> u32 {
        let index = self.next_index();
        // Hundreds of gigabytes in, this is running out of memory by another name.
        assert!(index != NONE, "picache holds at most 2^32 - 1 records of a kind");
        if self.free.pop().is_some() {
            *self.slot(index) = Some(value);
        } else {
            if self.len.is_multiple_of(CHUNK) {
                self.chunks.push(Vec::with_capacity(if self.len == 0 { 0 } else { CHUNK }));
            }
            self.chunks[self.len / CHUNK].push(Some(value));
        }
        self.len += 1;
        index
    }

    pub fn remove(&mut self, index: u32) -> T {
        self.free.push(index);
        self.len -= 1;
        self.slot(index).take().expect("a live record")
    }

    fn slot(&mut self, index: u32) -> &mut Option<T> {
        &mut self.chunks[index as usize / CHUNK][index as usize % CHUNK]
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        self.chunks[index as usize / CHUNK][index as usize % CHUNK].as_ref().expect("a live record")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.slot(index).as_mut().expect("a live record")
    }
}

/// A record's place in a doubly linked list, whose owner keeps the first index.
#[derive(Clone, Copy)]
pub struct Node {
    previous: u32,
    next: u32,
}

impl Node {
    pub const ALONE: Node = Node { previous: NONE, next: NONE };

    pub fn next(self) -> u32 {
        self.next
    }
}

pub trait Listed {
    fn node(&self) -> Node;
    fn node_mut(&mut self) -> &mut Node;
}

impl<T: Listed> Slab<T> {
    pub fn push_front(&mut self, first: &mut u32, index: u32) {
        *self[index].node_mut() = Node { previous: NONE, next: *first };
        if *first != NONE {
            self[*first].node_mut().previous = index;
        }
        *first = index;
    }

    pub fn unlist(&mut self, first: &mut u32, index: u32) {
        let Node { previous, next } = self[index].node();
        if previous == NONE {
            *first = next;
        } else {
            self[previous].node_mut().next = next;
        }
        if next != NONE {
            self[next].node_mut().previous = previous;
        }
    }

    pub fn list(&self, first: u32) -> impl Iterator<Item = u32> {
        let some = |index| (index != NONE).then_some(index);
        std::iter::successors(some(first), move |&index| some(self[index].node().next))
    }
}
