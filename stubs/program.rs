//! A handler's program: straight-line code, as plain data.
//!
//! A program is a list of [`Node`]s, each of which computes one value from earlier ones, and then
//! what to do with those values. This is the built-in handler that returns a field:
//!
//! ```text
//! 0  FieldBase
//! 1  Operand(Offset)
//! 2  Add(0, 1)
//! 3  Load(64 bits at node 2)
//!    Result = node 3, and return
//! ```

use std::borrow::Cow;

use super::action::{Operand, Role};
use super::key::{Path, Width};

/// The most values in a program.
pub const MAX_NODES: usize = 32;
/// The most stores in a program.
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

impl Size {
    pub fn bytes(self) -> u8 {
        match self {
            Size::Bits8 => 1,
            Size::Bits32 => 4,
            Size::Bits64 => 8,
        }
    }
}

impl From<Width> for Size {
    fn from(width: Width) -> Size {
        if width == Width::Bits32 { Size::Bits32 } else { Size::Bits64 }
    }
}

/// The memory that a load or a store touches: `size` bits, at `offset` from the value of `base`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub size: Size,
    pub base: NodeId,
    pub offset: i32,
}

/// One value of a program, computed from earlier nodes only. Arithmetic wraps. Shifts are logical,
/// and by fewer than 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// One of the call's arguments, as an index into
    /// [`Registers::arguments`](super::plan::Registers::arguments).
    Argument(usize),
    /// A register that the VM keeps something in, by hardware number. It is not a scratch register.
    Pinned(u8),
    /// The result of [`Layout::field_base`](super::plan::Layout::field_base).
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
    /// The same operation, with each input replaced by the node that `name` gives for it.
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

/// A program that is known to be well formed, and in which every node is used.
///
/// It runs in four phases: all its loads, then its stores in order, then all its outputs at once,
/// and last a jump or a return.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CheckedProgram {
    pub nodes: Cow<'static, [Node]>,
    /// The stores, each with the node whose value it writes.
    pub stores: Cow<'static, [(Access, NodeId)]>,
    /// The registers to set, each with the node whose value it gets. The registers are distinct,
    /// and at most one of them is a scratch register.
    pub outputs: Cow<'static, [(Output, NodeId)]>,
    /// The node with the address to jump to, or `None` if the program returns.
    pub target: Option<NodeId>,
    /// The roles of the first and the second operand.
    pub roles: [Role; 2],
}

impl CheckedProgram {
    /// A program that has no stores, and whose operands are plain.
    pub const fn leaf(
        nodes: &'static [Node],
        outputs: &'static [(Output, NodeId)],
        target: Option<NodeId>,
    ) -> CheckedProgram {
        CheckedProgram {
            nodes: Cow::Borrowed(nodes),
            stores: Cow::Borrowed(&[]),
            outputs: Cow::Borrowed(outputs),
            target,
            roles: [Role::Plain; 2],
        }
    }

    /// Whether the program loads anything, itself or on the way to the field base.
    pub fn has_load(&self, field_base: &Path) -> bool {
        self.nodes.iter().any(|node| match node {
            Node::Load(_) => true,
            Node::FieldBase => field_base.has_load(),
            _ => false,
        })
    }

    /// Whether the program may load or store, and so could fault.
    pub fn touches_memory(&self) -> bool {
        !self.stores.is_empty()
            || self.nodes.iter().any(|node| matches!(node, Node::Load(_) | Node::FieldBase))
    }
}

const FIRST: Node = Node::Operand(Operand::First);
const SECOND: Node = Node::Operand(Operand::Second);

/// The nodes of a program that loads a field. The last is the field's value.
const fn field(size: Size) -> [Node; 4] {
    let load = Node::Load(Access { size, base: 2, offset: 0 });
    [Node::FieldBase, Node::Operand(Operand::Offset), Node::Add(0, 1), load]
}

/// The programs of [`Handler::CALL`](super::action::Handler::CALL) and the other built-in handlers,
/// in the order of their ids. The `roles` here are not used:
/// [`Handler::role`](super::action::Handler::role) knows those of a built-in handler.
pub static BUILT_IN: [CheckedProgram; 5] = [
    CheckedProgram::leaf(&[FIRST], &[], Some(0)),
    CheckedProgram::leaf(&[FIRST, SECOND], &[(Output::Data, 1)], Some(0)),
    CheckedProgram::leaf(&[SECOND], &[(Output::Result, 0)], None),
    CheckedProgram::leaf(&field(Size::Bits64), &[(Output::Result, 3)], None),
    CheckedProgram::leaf(&field(Size::Bits32), &[(Output::Result, 3)], None),
];
