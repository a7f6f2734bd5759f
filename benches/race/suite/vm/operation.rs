//! What the sites of a row do, and what each selector means for each class.

use super::callees::Body;
use super::heap::FIELDS;
use crate::suite::workload::SELECTORS;

/// `object[name]` sees every pair of this many shapes and names. Each pair is a class of the
/// workload.
pub const KEYED_SHAPES: usize = 4;
pub const KEYED_NAMES: usize = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Operation {
    /// Calls a method of three instructions. Each class has its own.
    #[default]
    TinyMethods,
    /// Calls a realistic method, which classes may inherit.
    Methods,
    /// As `Methods`, but half of the selectors name getters.
    HalfGetters,
    /// Reads a field, whose offset classes may inherit.
    Fields,
    /// Reads a property of a boxed object.
    Get,
    /// Writes a property of a boxed object.
    Set,
    /// Reads the property of a boxed object that the second operand names.
    Keyed,
    /// Calls a binary operator on two boxed values.
    Operator,
    /// Reads the element of a boxed array that the second operand gives the index of.
    GetElement,
    /// Writes such an element.
    SetElement,
    /// Calls a boxed closure.
    Closure,
}

/// The meaning of a selector for a class.
#[derive(Clone, Copy)]
pub enum Member {
    Method(Body),
    Field(usize),
    /// An element of an array, whose kind is the class.
    Element,
}

impl Operation {
    /// Whether the receiver is boxed, so that a site must test its tag.
    pub fn is_boxed(self) -> bool {
        use Operation::{Fields, HalfGetters, Methods, TinyMethods};
        !matches!(self, TinyMethods | Methods | HalfGetters | Fields)
    }

    /// Whether any site calls a method.
    pub fn calls(self) -> bool {
        use Operation::{Closure, HalfGetters, Methods, Operator, TinyMethods};
        matches!(self, TinyMethods | Methods | HalfGetters | Operator | Closure)
    }

    pub fn stores(self) -> bool {
        matches!(self, Operation::Set | Operation::SetElement)
    }

    pub fn is_on_elements(self) -> bool {
        matches!(self, Operation::GetElement | Operation::SetElement)
    }

    /// Whether a site loads a second operand.
    pub fn has_two_operands(self) -> bool {
        self.has_two_keys() || self.is_on_elements()
    }

    /// Whether the second operand gives a second word to the key.
    pub fn has_two_keys(self) -> bool {
        matches!(self, Operation::Keyed | Operation::Operator)
    }

    /// The number of the implementation of `selector` that `class` has. Where classes inherit, 40%
    /// of selectors have one implementation, 20% have two, and the rest have one for each class.
    pub fn implementation(self, selector: usize, class: usize) -> usize {
        if !matches!(self, Operation::Methods | Operation::HalfGetters | Operation::Fields) {
            return class;
        }
        match scramble(selector, Trait::Inheritance as usize) % 10 {
            0..4 => 0,
            4..6 => scramble(selector, class) % 2,
            _ => class,
        }
    }

    pub fn member(self, selector: usize, class: usize) -> Member {
        let implementation = self.implementation(selector, class);
        let random = scramble(selector, implementation);
        let is_getter = scramble(selector, Trait::Getter as usize).is_multiple_of(2);
        match self {
            Operation::TinyMethods => Member::Method(Body::Tiny { salt: salt(selector, class) }),
            Operation::HalfGetters if is_getter => {
                Member::Method(Body::Getter { field: random % FIELDS })
            }
            Operation::Methods | Operation::HalfGetters => Member::Method(Body::realistic(random)),
            Operation::Operator => Member::Method(Body::Operator { salt: salt(selector, class) }),
            Operation::Closure => Member::Method(Body::Closure { salt: salt(selector, class) }),
            Operation::GetElement | Operation::SetElement => Member::Element,
            Operation::Fields | Operation::Get | Operation::Set | Operation::Keyed => {
                Member::Field(random % FIELDS)
            }
        }
    }
}

/// The traits that a selector is given at random. Their numbers are higher than any class's.
enum Trait {
    Inheritance = 1 << 30,
    Getter,
}

/// A constant that differs for each selector and class, so that a wrong callee spoils the sum of the
/// results. `Peer.java` has the same ones for selector 0.
pub const fn salt(selector: usize, class: usize) -> u32 {
    ((selector * SELECTORS + class + 1) as u32).wrapping_mul(40503)
}

/// A random number that depends only on the two arguments.
fn scramble(selector: usize, other: usize) -> usize {
    fastrand::Rng::with_seed((selector << 32 | other) as u64).usize(..)
}
