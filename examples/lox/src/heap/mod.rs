//! A heap of two spaces, with allocation by bumping a pointer.

mod collector;
pub mod shapes;
pub mod value;

pub use collector::Moves;
use shapes::{ShapeId, Shapes};
use value::{SIZE, Value, word};

pub struct Heap {
    /// The next free address, and the one past which it is time to collect. Compiled code uses both.
    pub top: usize,
    pub limit: usize,
    pub shapes: Shapes,
    pub collections: u32,
    /// Only their capacity is used.
    space: Vec<u64>,
    spare: Vec<u64>,
    fixed_shapes: ShapeId,
    collects_always: bool,
}

impl Heap {
    /// It has no room until its first collection.
    pub fn new(functions: usize, collects_always: bool) -> Heap {
        let fixed_shapes = shapes::FIRST_FUNCTION + functions as ShapeId;
        let (space, spare) = (Vec::new(), Vec::new());
        let top = space.as_ptr() as usize;
        let shapes = Shapes { first: fixed_shapes, table: Vec::new() };
        Heap {
            top,
            limit: top,
            shapes,
            collections: 0,
            space,
            spare,
            fixed_shapes,
            collects_always,
        }
    }

    pub fn has_room(&self, size: usize) -> bool {
        size <= self.limit - self.top
    }

    /// There must be room. The caller fills in the words before the next collection.
    pub fn allocate(&mut self, shape: ShapeId, size: usize) -> Value {
        assert!(self.has_room(size) && size >= size_for(0));
        self.top += size;
        // SAFETY: the bytes were free, and are in the space.
        unsafe { initialize(self.top - size, shape, size) }
    }
}

/// The size of an object with so many words.
pub const fn size_for(words: usize) -> usize {
    8 + 8 * words
}

pub const fn size_for_string(length: usize) -> usize {
    size_for(1 + length.div_ceil(8))
}

/// An object outside the heap, which never moves or dies. It must not refer to one inside.
pub fn immortal(shape: ShapeId, size: usize) -> Value {
    let memory = vec![0u64; 1.max(size / 8)].leak();
    // SAFETY: the memory is new, and has room for a header.
    unsafe { initialize(memory.as_mut_ptr() as usize, shape, size) }
}

pub fn immortal_string(text: &str) -> Value {
    let string = immortal(shapes::STRING, size_for_string(text.len()));
    // SAFETY: it is of that size.
    unsafe { fill_string(string, [text, ""]) }
}

/// # Safety
/// `string` is new, and its size is for both parts together.
pub unsafe fn fill_string(string: Value, [left, right]: [&str; 2]) -> Value {
    // SAFETY: the caller's promise.
    unsafe {
        string.set(word(0), Value((left.len() + right.len()) as u64));
        let bytes = string.at::<u8>(word(1));
        bytes.copy_from_nonoverlapping(left.as_ptr(), left.len());
        bytes.add(left.len()).copy_from_nonoverlapping(right.as_ptr(), right.len());
    }
    string
}

/// # Safety
/// A header can be written at `address`.
unsafe fn initialize(address: usize, shape: ShapeId, size: usize) -> Value {
    let object = Value(address as u64);
    // SAFETY: the caller's promise.
    unsafe {
        object.set_shape(shape);
        *object.at(SIZE) = size as u32;
    }
    object
}
