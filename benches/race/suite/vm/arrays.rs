//! The arrays that the row on elements reads and writes. Each kind of array is a class of the
//! workload.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use memoffset::offset_of;

use super::boxes::{self, INT_TAG, OBJECT_TAG};
use super::heap::Heap;

/// An element that an array does not have. It is the boxed null pointer.
pub const HOLE: u64 = OBJECT_TAG;
const ARRAYS_OF_A_KIND: usize = 4;
const ELEMENTS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ArrayKind {
    /// Boxed values, any of which might be a hole.
    Values,
    /// Integers of 32 bits, which a read boxes.
    Int32,
    /// Bytes, which a read boxes too.
    Uint8,
}

/// The kind that each class of the workload stands for.
pub const ARRAY_KINDS: [ArrayKind; 3] = [ArrayKind::Values, ArrayKind::Int32, ArrayKind::Uint8];

impl ArrayKind {
    fn bits(self) -> usize {
        match self {
            ArrayKind::Values => 64,
            ArrayKind::Int32 => 32,
            ArrayKind::Uint8 => 8,
        }
    }
}

#[repr(C)]
pub struct Array {
    class_word: u32,
    length: u64,
    /// Machine code writes the elements through shared references.
    elements: Box<[AtomicU64; ELEMENTS]>,
    kind: ArrayKind,
}

pub const LENGTH: u32 = offset_of!(Array, length) as u32;
pub const FIRST_ELEMENT: u32 = offset_of!(Array, elements) as u32;

impl Array {
    /// The word that has the element at a boxed `index`, and the shift and the mask that find the
    /// element in that word.
    fn place(&self, index: u64) -> (&AtomicU64, usize, u64) {
        let bits = self.kind.bits();
        let first_bit = (index - INT_TAG) as usize * bits;
        (&self.elements[first_bit / 64], first_bit % 64, u64::MAX >> (64 - bits))
    }

    /// The element at a boxed `index`, as a boxed value.
    pub fn get(&self, index: u64) -> u64 {
        let (word, shift, mask) = self.place(index);
        let element = word.load(Relaxed) >> shift & mask;
        if self.kind == ArrayKind::Values { element } else { INT_TAG | element }
    }

    /// Stores as many of the low bits of `value` as an element has.
    pub fn set(&self, index: u64, value: u64) {
        let (word, shift, mask) = self.place(index);
        word.store(word.load(Relaxed) & !(mask << shift) | (value & mask) << shift, Relaxed);
    }
}

#[derive(Default)]
pub struct Arrays {
    /// Those of each class in turn.
    all: Vec<Array>,
}

impl Arrays {
    /// A few arrays of each kind, with random elements and no holes.
    pub fn new(heap: &Heap, rng: &mut Rng) -> Arrays {
        let mut all = Vec::new();
        for (class, kind) in ARRAY_KINDS.into_iter().enumerate() {
            for _ in 0..ARRAYS_OF_A_KIND {
                let elements = Box::new(std::array::from_fn(|_| AtomicU64::new(rng.u64(..HOLE))));
                let class_word = heap.class_word(class);
                all.push(Array { class_word, length: ELEMENTS as u64, elements, kind });
            }
        }
        Arrays { all }
    }

    /// A boxed array of `class`, and a boxed index that is within its bounds.
    pub fn random_operands(&self, class: usize, rng: &mut Rng) -> [u64; 2] {
        let array = &self.all[class * ARRAYS_OF_A_KIND + rng.usize(..ARRAYS_OF_A_KIND)];
        [boxes::pointing_to(array), INT_TAG | rng.u64(..array.length)]
    }

    /// The array that a boxed value stands for.
    pub fn unboxed(&self, value: u64) -> &Array {
        boxes::find_in(&self.all, value)
    }

    /// The words that hold the elements of all the arrays.
    pub fn words(&self) -> impl Iterator<Item = &AtomicU64> {
        self.all.iter().flat_map(|array| array.elements.iter())
    }
}
