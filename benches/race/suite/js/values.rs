//! Boxes, shapes and objects.

use std::cell::Cell;
use std::fmt;

use fastrand::Rng;
use picache::{Convention, Key};

use crate::suite::isa::js::TAG_REGISTER;
use crate::suite::workload::{SELECTORS, shuffled};

/// The tag of an int32. Every word below it is a double.
pub const INT: u64 = 0xfffe << 48;
/// The tag of a pointer, and the highest.
pub const OBJECT: u64 = 0xffff << 48;

/// The keys of immediates, which no shape has.
pub const DOUBLE_KEY: u64 = 1;
pub const INT_KEY: u64 = 2;

/// An object is its shape word, padding, and a slot for each name.
const OBJECT_WORDS: usize = 1 + SELECTORS;
pub const LAST_OFFSET: u32 = slot_offset(SELECTORS - 1);

pub const fn slot_offset(slot: usize) -> u32 {
    8 * (1 + slot as u32)
}

/// The class of the value in `argument`. Doubles have gone by the second test, so it needs one bound.
pub fn key(argument: usize) -> Key {
    let numbers = Key::arg(argument).immediate_range(0..=INT - 1, DOUBLE_KEY);
    numbers.immediate_range(0..=OBJECT - 1, INT_KEY).mask(!OBJECT).load32(0)
}

/// Both sides may use the register that has the tag.
pub fn convention() -> Convention {
    Convention::c().tag_in(TAG_REGISTER, OBJECT)
}

pub fn int(rng: &mut Rng) -> u64 {
    INT | u64::from(rng.u32(..))
}

pub fn double(rng: &mut Rng) -> u64 {
    rng.f64().to_bits()
}

/// How a peer checks for an object and gets its address.
#[derive(Clone, Copy)]
pub enum Unbox {
    /// Subtracts the tag, which has a register to itself. A borrow means that it is no object.
    Pinned,
    /// Shifts the tag out, which needs no register.
    Shifted,
}

impl Unbox {
    pub const ALL: [Unbox; 2] = [Unbox::Pinned, Unbox::Shifted];
}

impl fmt::Display for Unbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Unbox::Pinned => "pinned tag",
            Unbox::Shifted => "shifted tag",
        })
    }
}

pub struct Shape {
    pub word: u32,
    /// By name.
    pub offsets: Vec<u32>,
}

impl Shape {
    /// Shapes with unevenly spaced words, each with the names in an order of its own.
    pub fn many(count: usize, rng: &mut Rng) -> Vec<Shape> {
        let mut word = 1 << 20;
        let shape = |_| {
            word += 8 * rng.u32(1..1 << 16);
            Shape { word, offsets: shuffled(SELECTORS, rng).into_iter().map(slot_offset).collect() }
        };
        (0..count).map(shape).collect()
    }
}

/// Objects that machine code reads and writes.
pub struct Heap(Vec<Cell<u64>>);

impl Heap {
    /// An object for each of the shape words, with a random int32 in every slot.
    pub fn new(shapes: impl IntoIterator<Item = u32>, rng: &mut Rng) -> Heap {
        let mut words = Vec::new();
        for shape in shapes {
            words.push(Cell::new(shape.into()));
            words.extend((0..SELECTORS).map(|_| Cell::new(int(rng))));
        }
        Heap(words)
    }

    pub fn word(&self, object: usize, offset: u32) -> &Cell<u64> {
        &self.0[object * OBJECT_WORDS + offset as usize / 8]
    }

    pub fn address(&self, object: usize) -> u64 {
        (self.0.as_ptr().expose_provenance() + 8 * object * OBJECT_WORDS) as u64
    }

    pub fn boxed(&self, object: usize) -> u64 {
        assert_eq!(self.address(object) & OBJECT, 0, "an address of more than 48 bits");
        OBJECT | self.address(object)
    }

    pub fn contents(&self) -> Vec<u64> {
        self.0.iter().map(Cell::get).collect()
    }

    pub fn holds(&self, contents: &[u64]) -> bool {
        self.0.iter().map(Cell::get).eq(contents.iter().copied())
    }

    pub fn restore(&self, contents: &[u64]) {
        self.0.iter().zip(contents).for_each(|(word, &value)| word.set(value));
    }
}
