//! The values that a handler computes.

use super::convention::Register;
use crate::address::CodePtr;
use crate::stubs::action::Operand;
use crate::stubs::program::{Access, MAX_NODES, Node, NodeId, Size};

/// A 64-bit value in a handler's [`Program`](crate::Program). Arithmetic wraps.
///
/// An [`Operand`], a `u64` and a [`CodePtr`] each convert to one. Equal values are computed once.
#[derive(Clone, Debug)]
#[must_use]
pub struct Value {
    nodes: Nodes,
    root: NodeId,
}

/// Distinct nodes. Past the limit they stop growing, and no handler can be made of them.
#[derive(Clone, Debug, Default)]
pub(super) struct Nodes(pub Vec<Node>);

impl Nodes {
    fn add(&mut self, node: Node) -> NodeId {
        let known = self.0.iter().position(|&it| it == node);
        if known.is_none() && self.0.len() <= MAX_NODES {
            self.0.push(node);
        }
        known.unwrap_or(self.0.len() - 1) as NodeId
    }

    pub fn merge(&mut self, value: &Value) -> NodeId {
        let mut names = Vec::new();
        for node in &value.nodes.0 {
            let name = self.add(node.renamed(|id| names[usize::from(id)]));
            names.push(name);
        }
        names[usize::from(value.root)]
    }
}

impl Value {
    fn leaf(node: Node) -> Value {
        Value { nodes: Nodes(vec![node]), root: 0 }
    }

    fn then(&self, node: impl FnOnce(&mut Nodes) -> Node) -> Value {
        let mut nodes = self.nodes.clone();
        let node = node(&mut nodes);
        Value { root: nodes.add(node), nodes }
    }

    /// The integer argument at `index`, as the call passed it.
    pub fn arg(index: usize) -> Value {
        Value::leaf(Node::Argument(index))
    }

    /// The family's [field base](crate::FamilyBuilder::field_base): by default the receiver, untagged.
    pub fn field_base() -> Value {
        Value::leaf(Node::FieldBase)
    }

    /// What the caller has in `register`, which is not scratch: a thread or a card table, say.
    pub fn pinned(register: Register) -> Value {
        Value::leaf(Node::Pinned(register.0))
    }

    /// The sum.
    pub fn plus(&self, other: impl Into<Value>) -> Value {
        self.then(|nodes| Node::Add(self.root, nodes.merge(&other.into())))
    }

    /// The bits that both have.
    pub fn mask(&self, other: impl Into<Value>) -> Value {
        self.then(|nodes| Node::And(self.root, nodes.merge(&other.into())))
    }

    /// Shifted by fewer than 64 `bits`.
    pub fn shift_left(&self, bits: u32) -> Value {
        self.then(|_| Node::ShiftLeft(self.root, u8::try_from(bits).unwrap_or(u8::MAX)))
    }

    /// Shifted by fewer than 64 `bits`, and filled with zeros.
    pub fn shift_right(&self, bits: u32) -> Value {
        self.then(|_| Node::ShiftRight(self.root, u8::try_from(bits).unwrap_or(u8::MAX)))
    }

    /// The byte at `offset` from this address, as it is before any of the handler's stores.
    pub fn load8(&self, offset: i32) -> Value {
        self.load(Size::Bits8, offset)
    }

    /// As [`load8`](Self::load8), for 32 bits. Both are zero-extended.
    pub fn load32(&self, offset: i32) -> Value {
        self.load(Size::Bits32, offset)
    }

    /// As [`load8`](Self::load8), for 64 bits.
    pub fn load64(&self, offset: i32) -> Value {
        self.load(Size::Bits64, offset)
    }

    fn load(&self, size: Size, offset: i32) -> Value {
        self.then(|_| Node::Load(Access { size, base: self.root, offset }))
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
