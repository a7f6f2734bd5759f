//! A handler's program: straight-line code, as plain data.

use std::borrow::Cow;

use super::action::{Operand, Role};
use super::key::{Path, Width};

/// The most values in a program.
pub const MAX_NODES: usize = 32;
pub const MAX_STORES: usize = 4;
/// The most registers that a program sets.
pub const MAX_OUTPUTS: usize = 4;

/// The index of a node in its program.
pub type NodeId = u8;

/// The size of a load, which is zero-extended, or of a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    Bits8,
    Bits32,
    Bits64,
}

impl From<Width> for Size {
    fn from(width: Width) -> Size {
        if width == Width::Bits32 { Size::Bits32 } else { Size::Bits64 }
    }
}

/// The `size` bits at `offset` from a node's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub size: Size,
    pub base: NodeId,
    pub offset: i32,
}

/// One value. It names only earlier nodes. Arithmetic wraps, and shifts are logical and below 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// An index into [`Registers::arguments`](super::plan::Registers::arguments).
    Argument(usize),
    /// A register that is not scratch, by hardware number.
    Pinned(u8),
    FieldBase,
    Operand(Operand),
    Constant(u64),
    Add(NodeId, NodeId),
    And(NodeId, NodeId),
    ShiftLeft(NodeId, u8),
    ShiftRight(NodeId, u8),
    Load(Access),
}

impl Node {
    /// The same operation on other nodes.
    pub fn renamed(self, name: impl Fn(NodeId) -> NodeId) -> Node {
        match self {
            Node::Add(left, right) => Node::Add(name(left), name(right)),
            Node::And(left, right) => Node::And(name(left), name(right)),
            Node::ShiftLeft(value, bits) => Node::ShiftLeft(name(value), bits),
            Node::ShiftRight(value, bits) => Node::ShiftRight(name(value), bits),
            Node::Load(access) => Node::Load(Access { base: name(access.base), ..access }),
            leaf => leaf,
        }
    }
}

/// A register that a program sets as it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Result,
    Data,
    Argument(usize),
}

/// All its loads, then its stores in order, then its outputs at once, then a jump or a return. The
/// stores and the ending need every node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CheckedProgram {
    pub nodes: Cow<'static, [Node]>,
    pub stores: Cow<'static, [(Access, NodeId)]>,
    /// They name distinct registers, of which at most one is scratch.
    pub outputs: Cow<'static, [(Output, NodeId)]>,
    /// `None` to return.
    pub target: Option<NodeId>,
    pub roles: [Role; 2],
}

impl CheckedProgram {
    pub const fn leaf(
        nodes: &'static [Node],
        outputs: &'static [(Output, NodeId)],
        target: Option<NodeId>,
    ) -> CheckedProgram {
        let roles = [Role::Plain; 2];
        let (nodes, outputs) = (Cow::Borrowed(nodes), Cow::Borrowed(outputs));
        CheckedProgram { nodes, stores: Cow::Borrowed(&[]), outputs, target, roles }
    }

    /// Whether it loads anything, for itself or on the way to the field base.
    pub fn has_load(&self, field_base: &Path) -> bool {
        self.nodes.iter().any(|node| match node {
            Node::Load(_) => true,
            Node::FieldBase => field_base.has_load(),
            _ => false,
        })
    }

    /// Whether it could fault.
    pub fn touches_memory(&self) -> bool {
        !self.stores.is_empty()
            || self.nodes.iter().any(|node| matches!(node, Node::Load(_) | Node::FieldBase))
    }
}

const FIRST: Node = Node::Operand(Operand::First);
const SECOND: Node = Node::Operand(Operand::Second);

const fn field(size: Size) -> [Node; 4] {
    let load = Node::Load(Access { size, base: 2, offset: 0 });
    [Node::FieldBase, Node::Operand(Operand::Offset), Node::Add(0, 1), load]
}

/// The programs of [`Handler::CALL`](super::action::Handler::CALL) and the rest, in order. Their
/// ids know their roles.
pub static BUILT_IN: [CheckedProgram; 5] = [
    CheckedProgram::leaf(&[FIRST], &[], Some(0)),
    CheckedProgram::leaf(&[FIRST, SECOND], &[(Output::Data, 1)], Some(0)),
    CheckedProgram::leaf(&[SECOND], &[(Output::Result, 0)], None),
    CheckedProgram::leaf(&field(Size::Bits64), &[(Output::Result, 3)], None),
    CheckedProgram::leaf(&field(Size::Bits32), &[(Output::Result, 3)], None),
];
