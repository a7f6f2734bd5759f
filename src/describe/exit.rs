//! A handler's exits: when one is taken, and where it leads.

use super::value::Value;
use crate::stubs::operator::Relation;
use crate::stubs::program::{MAX_COMPARISONS, Output};

/// The test for an [exit](crate::Program::exit_if). It starts as a comparison of two values, such
/// as [`Value::equals`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Predicate {
    /// The predicate holds if all of these do.
    pub(super) comparisons: Vec<(Relation, Value, Value)>,
}

impl Predicate {
    pub(super) fn new(relation: Relation, left: Value, right: Value) -> Predicate {
        Predicate { comparisons: vec![(relation, left, right)] }
    }

    /// Holds if both do. As with `&&`, `other` is tried only if this one holds, and only then makes
    /// its loads. If the exit is not taken, and a later step needs one of those, it loads again.
    ///
    /// For *either* of two predicates, write two exits.
    pub fn and(mut self, other: Predicate) -> Predicate {
        self.comparisons.extend(other.comparisons);
        // One past the limit is enough to be refused, and then a huge predicate costs little.
        self.comparisons.truncate(MAX_COMPARISONS + 1);
        self
    }
}

/// Where an [exit](crate::Program::exit_if) leads: code of the VM's, which then returns to the
/// caller.
///
/// Anything that converts to a [`Value`] converts to an exit that leaves the arguments as they are.
#[derive(Clone, Debug)]
#[must_use]
pub struct Exit {
    pub(super) code: Value,
    pub(super) outputs: Vec<(Output, Value)>,
}

impl Exit {
    /// An exit that jumps to `code`. If that is an operand, its role is
    /// [`Role::Code`](crate::Role::Code).
    pub fn to(code: impl Into<Value>) -> Exit {
        Exit { code: code.into(), outputs: Vec::new() }
    }

    /// The code gets `value` in the [convention's](crate::Convention) data register.
    pub fn set_data(mut self, value: impl Into<Value>) -> Exit {
        self.outputs.push((Output::Data, value.into()));
        self
    }

    /// The code gets `value` as its integer argument at `index`.
    pub fn set_arg(mut self, index: usize, value: impl Into<Value>) -> Exit {
        self.outputs.push((Output::Argument(index), value.into()));
        self
    }
}

impl<T: Into<Value>> From<T> for Exit {
    fn from(code: T) -> Exit {
        Exit::to(code)
    }
}
