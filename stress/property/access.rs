//! One get or set, on an object made for it, and which answer it turns out to have run.

use memoffset::offset_of;

const FIELDS: usize = 3;
const VERSION_BITS: u32 = 40;
const PROPERTY_BITS: u32 = 16;

/// It takes an object, the guard's second argument, and the value to store.
pub type Accessor = unsafe extern "C-unwind" fn(*mut Object, u64, u64) -> u64;

/// A site's selector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Get,
    Set,
}

/// Which answer: a property, which no other family has, and its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(pub u64);

impl Stamp {
    pub fn new(property: usize, version: u64) -> Stamp {
        Stamp((property as u64) << VERSION_BITS | version)
    }

    /// The inverse of [`gotten`](Self::gotten).
    pub fn in_result(result: u64) -> Stamp {
        Stamp(result % blank(0))
    }

    pub fn property(self) -> usize {
        (self.0 >> VERSION_BITS) as usize
    }

    pub fn version(self) -> u64 {
        self.0 % (1 << VERSION_BITS)
    }

    /// It moves with the version, so a mixture of two bodies is noticed.
    fn field(self) -> usize {
        self.version() as usize % FIELDS
    }

    pub fn offset(self) -> i32 {
        (offset_of!(Object, fields) + 8 * self.field()) as i32
    }

    /// What a get returns: the stamp, added to the field.
    pub fn gotten(self) -> u64 {
        self.0 + blank(self.field())
    }
}

/// What a field starts with, above the bits of any stamp.
fn blank(field: usize) -> u64 {
    (field as u64 + 1) << (VERSION_BITS + PROPERTY_BITS)
}

/// The code that an access goes through marks its object.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Object {
    pub shape: u64,
    /// A word that a slot's fallback sets to other than zero.
    pub fell_back: u64,
    pub has_jumped: bool,
    pub is_optimised: bool,
    is_set: bool,
    fields: [u64; FIELDS],
}

impl Object {
    pub fn new(shape: u64, operation: Operation) -> Object {
        let is_set = operation == Operation::Set;
        let fields = std::array::from_fn(blank);
        Object { shape, is_set, fields, ..Object::default() }
    }

    /// The answer that would have left the object so, if any would.
    pub fn stamp(&self, value: u64, result: u64) -> Option<Stamp> {
        let mut changed = (0..FIELDS).filter(|&field| self.fields[field] != blank(field));
        match (self.is_set, changed.next(), changed.next()) {
            (false, None, _) => {
                Some(Stamp::in_result(result)).filter(|stamp| stamp.gotten() == result)
            }
            (true, Some(field), None) => Some(Stamp(self.fields[field].wrapping_sub(value)))
                .filter(|stamp| stamp.field() == field),
            _ => None,
        }
    }

    /// Does what the handlers do.
    fn access(&mut self, stamp: Stamp, value: u64) -> u64 {
        if self.is_set {
            self.fields[stamp.field()] = stamp.0.wrapping_add(value);
        }
        stamp.gotten()
    }
}

/// What a handler jumps to.
pub extern "C-unwind" fn accessor(object: &mut Object, stamp: u64, value: u64) -> u64 {
    object.has_jumped = true;
    object.access(Stamp(stamp), value)
}

/// The rest of optimised code, once it is past its watchpoint.
pub extern "C-unwind" fn optimised(object: &mut Object, stamp: u64, value: u64) -> u64 {
    object.is_optimised = true;
    object.access(Stamp(stamp), value)
}
