//! The values that a handler computes.

use super::exit::Predicate;
use super::register::Register;
use crate::address::CodePtr;
use crate::stubs::action::Operand;
use crate::stubs::operator::{Operator, Relation};
use crate::stubs::program::{Access, Extension, MAX_NODES, Node, NodeId, Size};

/// A 64-bit value in a handler's [`Program`](crate::Program). Arithmetic wraps.
///
/// An [`Operand`], a `u64` and a [`CodePtr`] each convert to one. A value is computed when it is
/// first needed, and equal values are computed once, except as [`Predicate::and`] says. Comparisons
/// are unsigned, so a negative index [is at least](Self::is_at_least) any length.
#[derive(Clone, Debug)]
#[must_use]
pub struct Value {
    nodes: Nodes,
    /// The node whose result is the value.
    root: NodeId,
}

/// An expression as a list, in which each node refers only to earlier ones and no two are equal.
///
/// The list stops growing at one node past the limit, so that a huge expression costs little. Its
/// ids then mean nothing, but no handler can be made of it.
#[derive(Clone, Debug, Default)]
pub(super) struct Nodes(pub Vec<Node>);

impl Nodes {
    /// The id of `node`, which is added unless an equal one is there.
    fn add(&mut self, node: Node) -> NodeId {
        if let Some(known) = self.0.iter().position(|&other| other == node) {
            return known as NodeId;
        }
        if self.0.len() <= MAX_NODES {
            self.0.push(node);
        }
        (self.0.len() - 1) as NodeId
    }

    /// Adds all of `value`'s nodes, and returns the id that its result has here.
    pub fn merge(&mut self, value: &Value) -> NodeId {
        let mut new_ids = Vec::new();
        for node in &value.nodes.0 {
            let new_id = self.add(node.renamed(|id| new_ids[usize::from(id)]));
            new_ids.push(new_id);
        }
        new_ids[usize::from(value.root)]
    }
}

impl Value {
    fn leaf(node: Node) -> Value {
        Value { nodes: Nodes(vec![node]), root: 0 }
    }

    /// A value that is computed from this one, by the node that `node` makes.
    fn derive(&self, node: impl FnOnce(&mut Nodes) -> Node) -> Value {
        let mut nodes = self.nodes.clone();
        let node = node(&mut nodes);
        Value { root: nodes.add(node), nodes }
    }

    /// The integer argument at `index`, as the call passed it.
    pub fn arg(index: usize) -> Value {
        Value::leaf(Node::Argument(index))
    }

    /// The family's [field base](crate::FamilyBuilder::field_base): by default the receiver,
    /// untagged.
    pub fn field_base() -> Value {
        Value::leaf(Node::FieldBase)
    }

    /// What the caller has in `register`, which is not scratch: a thread or a card table, say.
    pub fn pinned(register: Register) -> Value {
        Value::leaf(Node::Pinned(register.0))
    }

    /// The sum. An element of an array is at `start.plus(index.shift_left(3))`, say, and a load or
    /// a store there does that arithmetic itself.
    pub fn plus(&self, other: impl Into<Value>) -> Value {
        self.arithmetic(Operator::Add, &other.into())
    }

    /// The difference.
    pub fn minus(&self, other: impl Into<Value>) -> Value {
        self.arithmetic(Operator::Subtract, &other.into())
    }

    /// The bits that both have.
    pub fn mask(&self, other: impl Into<Value>) -> Value {
        self.arithmetic(Operator::And, &other.into())
    }

    /// The bits that either has.
    pub fn or(&self, other: impl Into<Value>) -> Value {
        self.arithmetic(Operator::Or, &other.into())
    }

    /// The bits that only one of the two has.
    pub fn xor(&self, other: impl Into<Value>) -> Value {
        self.arithmetic(Operator::Xor, &other.into())
    }

    fn arithmetic(&self, operator: Operator, other: &Value) -> Value {
        self.derive(|nodes| Node::Arithmetic(operator, self.root, nodes.merge(other)))
    }

    /// Shifted by fewer than 64 `bits`.
    pub fn shift_left(&self, bits: u32) -> Value {
        self.shift(Operator::ShiftLeft, bits)
    }

    /// Shifted by fewer than 64 `bits`, and filled with zeros.
    pub fn shift_right(&self, bits: u32) -> Value {
        self.shift(Operator::ShiftRight, bits)
    }

    /// Shifted by fewer than 64 `bits`, and filled with copies of the top bit.
    pub fn shift_right_signed(&self, bits: u32) -> Value {
        self.shift(Operator::ShiftRightSigned, bits)
    }

    fn shift(&self, operator: Operator, bits: u32) -> Value {
        self.derive(|_| Node::Shift(operator, self.root, u8::try_from(bits).unwrap_or(u8::MAX)))
    }

    /// The byte at `offset` from this address, as it is before any of the handler's stores. It is
    /// zero-extended.
    pub fn load8(&self, offset: i32) -> Value {
        self.load(Size::Bits8, Extension::Zero, offset)
    }

    /// As [`load8`](Self::load8), for 16 bits.
    pub fn load16(&self, offset: i32) -> Value {
        self.load(Size::Bits16, Extension::Zero, offset)
    }

    /// As [`load8`](Self::load8), for 32 bits.
    pub fn load32(&self, offset: i32) -> Value {
        self.load(Size::Bits32, Extension::Zero, offset)
    }

    /// As [`load8`](Self::load8), for 64 bits.
    pub fn load64(&self, offset: i32) -> Value {
        self.load(Size::Bits64, Extension::Zero, offset)
    }

    /// As [`load8`](Self::load8), but sign-extended.
    pub fn load8_signed(&self, offset: i32) -> Value {
        self.load(Size::Bits8, Extension::Sign, offset)
    }

    /// As [`load16`](Self::load16), but sign-extended.
    pub fn load16_signed(&self, offset: i32) -> Value {
        self.load(Size::Bits16, Extension::Sign, offset)
    }

    /// As [`load32`](Self::load32), but sign-extended.
    pub fn load32_signed(&self, offset: i32) -> Value {
        self.load(Size::Bits32, Extension::Sign, offset)
    }

    fn load(&self, size: Size, extension: Extension, offset: i32) -> Value {
        self.derive(|_| Node::Load(Access { size, base: self.root, offset }, extension))
    }

    /// Holds if `self == other`.
    pub fn equals(&self, other: impl Into<Value>) -> Predicate {
        Predicate::new(Relation::Equal, self.clone(), other.into())
    }

    /// Holds if `self != other`.
    pub fn differs_from(&self, other: impl Into<Value>) -> Predicate {
        Predicate::new(Relation::NotEqual, self.clone(), other.into())
    }

    /// Holds if `self < other`.
    pub fn is_below(&self, other: impl Into<Value>) -> Predicate {
        Predicate::new(Relation::Below, self.clone(), other.into())
    }

    /// Holds if `self >= other`.
    pub fn is_at_least(&self, other: impl Into<Value>) -> Predicate {
        Predicate::new(Relation::AtLeast, self.clone(), other.into())
    }

    /// Holds if `self > other`.
    pub fn is_above(&self, other: impl Into<Value>) -> Predicate {
        Predicate::new(Relation::Above, self.clone(), other.into())
    }

    /// Holds if `self <= other`.
    pub fn is_at_most(&self, other: impl Into<Value>) -> Predicate {
        Predicate::new(Relation::AtMost, self.clone(), other.into())
    }
}

impl From<&Value> for Value {
    fn from(value: &Value) -> Value {
        value.clone()
    }
}

impl From<Operand> for Value {
    fn from(operand: Operand) -> Value {
        Value::leaf(Node::Operand(operand))
    }
}

impl From<u64> for Value {
    fn from(constant: u64) -> Value {
        Value::leaf(Node::Constant(constant))
    }
}

/// A constant, which no invalidation finds: code that lasts as long as the family.
impl From<CodePtr> for Value {
    fn from(code: CodePtr) -> Value {
        code.0.into()
    }
}
