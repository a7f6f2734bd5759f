//! NaN-boxed values, and the layout of objects.
//!
//! | value | bits |
//! |---|---|
//! | a number | the double plus 2⁴⁹, so that one of the top 15 bits is set |
//! | `nil`, `false`, `true` | 2, 3 and 6, which all have bit 1 |
//! | an object | its address, as it is |
//!
//! An object starts with its shape and its size in bytes, 32 bits each. Words follow.
//!
//! | object | words |
//! |---|---|
//! | instance | its overflow object, then its inline slots |
//! | overflow | the slots that did not fit in line |
//! | class | an empty instance, whose header each new one copies |
//! | closure | a cell for each variable that it captures |
//! | cell | the variable's value |
//! | bound method | the receiver and the closure |
//! | string | its length, then its bytes |
//!
//! The unsafe methods all require a *live* object, one that was made or forwarded since the last
//! collection or is immortal, which has the word that is asked for.

use super::shapes::{self, ShapeId, Slot};

pub const NUMBER_TAG: u64 = 0xfffe << 48;
/// An object has none of these bits.
pub const NOT_OBJECT: u64 = NUMBER_TAG | 2;

pub const SHAPE: i32 = 0;
pub const SIZE: i32 = 4;

/// The offset of a word of an object.
pub const fn word(index: usize) -> i32 {
    8 + 8 * index as i32
}

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Value(pub u64);

impl Value {
    pub const NIL: Value = Value(2);
    pub const FALSE: Value = Value(3);
    pub const TRUE: Value = Value(6);
    /// In a global that has not been defined.
    pub const UNDEFINED: Value = Value(7);

    pub fn number(number: f64) -> Value {
        Value(number.to_bits().wrapping_sub(NUMBER_TAG))
    }

    pub fn bool(is_true: bool) -> Value {
        if is_true { Value::TRUE } else { Value::FALSE }
    }

    pub fn as_number(self) -> Option<f64> {
        (self.0 & NUMBER_TAG != 0).then(|| f64::from_bits(self.0.wrapping_add(NUMBER_TAG)))
    }

    pub fn is_object(self) -> bool {
        self.0 & NOT_OBJECT == 0
    }

    pub fn is_truthy(self) -> bool {
        self.0 > Value::FALSE.0
    }

    pub fn at<T>(self, offset: i32) -> *mut T {
        (self.0 as usize + offset as usize) as *mut T
    }

    /// What sites are keyed on. Any value has one, so this one need not be an object.
    pub unsafe fn shape(self) -> ShapeId {
        // SAFETY: see the module.
        if self.is_object() { unsafe { *self.at(SHAPE) } } else { shapes::IMMEDIATE }
    }

    pub unsafe fn set_shape(self, shape: ShapeId) {
        // SAFETY: see the module.
        unsafe { *self.at(SHAPE) = shape }
    }

    pub unsafe fn size(self) -> usize {
        // SAFETY: see the module.
        unsafe { *self.at::<u32>(SIZE) as usize }
    }

    pub unsafe fn get(self, offset: i32) -> Value {
        // SAFETY: see the module.
        unsafe { *self.at(offset) }
    }

    pub unsafe fn set(self, offset: i32, value: Value) {
        // SAFETY: see the module.
        unsafe { *self.at(offset) = value }
    }

    /// Where an instance keeps a field.
    pub unsafe fn slot(self, slot: Slot) -> *mut Value {
        match slot {
            Slot::Inline(offset) => self.at(offset),
            // SAFETY: see the module.
            Slot::Overflow(offset) => unsafe { self.get(word(0)).at(offset) },
        }
    }

    /// If the value is a string, its text, which lasts until the next collection.
    pub unsafe fn as_str<'a>(self) -> Option<&'a str> {
        // SAFETY: see the module. Strings are only ever made of whole `str`s.
        unsafe {
            (self.shape() == shapes::STRING).then(|| {
                let length = self.get(word(0)).0 as usize;
                str::from_utf8_unchecked(std::slice::from_raw_parts(self.at(word(1)), length))
            })
        }
    }

    /// Lox's `==`, for any two values.
    pub unsafe fn equals(self, other: Value) -> bool {
        if let (Some(left), Some(right)) = (self.as_number(), other.as_number()) {
            return left == right;
        }
        // SAFETY: see the module.
        self == other || unsafe { self.as_str().is_some_and(|text| other.as_str() == Some(text)) }
    }
}
