//! A handler's program, as plain data.
//!
//! A program is a list of [`Node`]s, each of which computes one value from earlier ones, and then
//! what to do with those values. This is the built-in handler that returns a field:
//!
//! ```text
//! 0  FieldBase
//! 1  Operand(Offset)
//! 2  Arithmetic(Add, 0, 1)
//! 3  Load(64 bits at node 2)
//!    Result = node 3, and return
//! ```
//!
//! A program may also have [exits](CheckedExit), which are tested in turn. It carries out the
//! [`Finish`] of the first exit that is taken, or else its own. A value is computed only once a
//! test or that finish needs it, so a load that follows an exit is not made if the exit is taken.

use std::borrow::Cow;

use super::action::{Operand, Role};
use super::key::{Path, Width};
use super::operator::{Operator, Relation};

/// The most values in a program.
pub const MAX_NODES: usize = 32;
/// The most stores in a program.
pub const MAX_STORES: usize = 4;
/// The most registers that one finish sets.
pub const MAX_OUTPUTS: usize = 4;
/// The most comparisons in all of a program's exits together.
pub const MAX_COMPARISONS: usize = 8;

/// The index of a node in its program.
pub type NodeId = u8;
/// Some of a program's nodes, with a bit for each [`NodeId`].
pub type NodeSet = u32;

/// The size of a load or a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    Bits8,
    Bits16,
    Bits32,
    Bits64,
}

impl Size {
    pub fn bytes(self) -> u8 {
        match self {
            Size::Bits8 => 1,
            Size::Bits16 => 2,
            Size::Bits32 => 4,
            Size::Bits64 => 8,
        }
    }

    /// The largest unsigned number of this size.
    pub fn largest(self) -> u64 {
        u64::MAX >> (64 - 8 * self.bytes())
    }
}

/// What a load of fewer than 64 bits puts in the bits above them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extension {
    Zero,
    Sign,
}

impl Extension {
    /// Extends `bits`, which is an unsigned number of `size`.
    pub fn apply(self, size: Size, bits: u64) -> u64 {
        let spare = 64 - 8 * size.bytes();
        match self {
            Extension::Zero => bits,
            Extension::Sign => ((bits << spare).cast_signed() >> spare).cast_unsigned(),
        }
    }
}

impl From<Width> for Size {
    #[inline]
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

/// One value of a program, computed from earlier nodes only.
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
    /// The operator is not a shift.
    Arithmetic(Operator, NodeId, NodeId),
    /// The operator is a shift, by fewer than 64 bits.
    Shift(Operator, NodeId, u8),
    Load(Access, Extension),
}

impl Node {
    /// The nodes that this one is computed from.
    fn inputs(self) -> [Option<NodeId>; 2] {
        match self {
            Node::Arithmetic(_, left, right) => [Some(left), Some(right)],
            Node::Shift(_, value, _) => [Some(value), None],
            Node::Load(access, _) => [Some(access.base), None],
            _ => [None; 2],
        }
    }

    /// The same operation, with each input replaced by the node that `name` gives for it.
    pub fn renamed(self, name: impl Fn(NodeId) -> NodeId) -> Node {
        match self {
            Node::Arithmetic(operator, left, right) => {
                Node::Arithmetic(operator, name(left), name(right))
            }
            Node::Shift(operator, value, bits) => Node::Shift(operator, name(value), bits),
            Node::Load(access, extension) => {
                Node::Load(Access { base: name(access.base), ..access }, extension)
            }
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

/// Holds if the value of `left` has the `relation` to that of `right`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Comparison {
    pub relation: Relation,
    pub left: NodeId,
    pub right: NodeId,
}

/// A way out of a program, to code of the VM's.
///
/// Every exit is tested before any store is made, even one that the VM wrote after a store. No load
/// sees the program's own stores, so that changes no result. It lets an inline slot leave any exit
/// to its fallback, which then finds that nothing has happened.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CheckedExit {
    /// The exit is taken if all of these hold, and there is at least one. They are tried in order,
    /// as far as the first that fails.
    pub comparisons: Vec<Comparison>,
    /// How many of the program's stores come before the exit, and so are made if it is taken.
    pub stores: usize,
    /// As [`CheckedProgram::outputs`].
    pub outputs: Vec<(Output, NodeId)>,
    /// The node with the address to jump to.
    pub target: NodeId,
}

/// What a program does once its tests are over: its stores in order, then all its outputs at once,
/// and last a jump or a return. Every load that those need comes first.
#[derive(Clone, Copy)]
pub struct Finish<'a> {
    pub stores: &'a [(Access, NodeId)],
    pub outputs: &'a [(Output, NodeId)],
    pub target: Option<NodeId>,
}

impl Finish<'_> {
    /// The nodes whose values it uses.
    pub fn inputs(self) -> impl Iterator<Item = NodeId> {
        let of_stores = self.stores.iter().flat_map(|&(access, value)| [access.base, value]);
        let of_outputs = self.outputs.iter().map(|&(_, value)| value);
        of_stores.chain(of_outputs).chain(self.target)
    }
}

/// A program that is known to be well formed, and in which every node is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CheckedProgram {
    pub nodes: Cow<'static, [Node]>,
    pub exits: Vec<CheckedExit>,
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
    /// A program that has no exits and no stores, and whose operands are plain.
    pub const fn leaf(
        nodes: &'static [Node],
        outputs: &'static [(Output, NodeId)],
        target: Option<NodeId>,
    ) -> CheckedProgram {
        CheckedProgram {
            nodes: Cow::Borrowed(nodes),
            exits: Vec::new(),
            stores: Cow::Borrowed(&[]),
            outputs: Cow::Borrowed(outputs),
            target,
            roles: [Role::Plain; 2],
        }
    }

    /// What the program does if it takes no exit.
    #[inline]
    pub fn finish(&self) -> Finish<'_> {
        Finish { stores: &self.stores, outputs: &self.outputs, target: self.target }
    }

    /// What the program does if it takes `exit`, which is one of its own.
    pub fn finish_of<'a>(&'a self, exit: &'a CheckedExit) -> Finish<'a> {
        let stores = &self.stores[..exit.stores];
        Finish { stores, outputs: &exit.outputs, target: Some(exit.target) }
    }

    /// Every register that the program may set, whichever way it finishes.
    pub fn possible_outputs(&self) -> impl Iterator<Item = Output> {
        let of_exits = self.exits.iter().flat_map(|exit| &exit.outputs);
        self.outputs.iter().chain(of_exits).map(|&(output, _)| output)
    }

    #[inline]
    pub fn all_nodes(&self) -> NodeSet {
        ((1_u64 << self.nodes.len()) - 1) as NodeSet
    }

    /// The nodes in `wanted`, and all that those are computed from.
    pub fn needed_for(&self, wanted: impl IntoIterator<Item = NodeId>) -> NodeSet {
        let mut unvisited = wanted.into_iter().fold(0, |set: NodeSet, id| set | 1 << id);
        let mut needed = 0;
        // A node's inputs come before it, so the last of those that are left is never seen again.
        while let Some(last) = unvisited.checked_ilog2() {
            needed |= 1 << last;
            unvisited &= !(1 << last);
            for input in self.nodes[last as usize].inputs().into_iter().flatten() {
                unvisited |= 1 << input;
            }
        }
        needed
    }

    /// The nodes that an inline slot computes. A slot leaves each exit to its fallback, and so needs
    /// no node that only an exit's finish uses.
    pub fn needed_in_slot(&self) -> NodeSet {
        let comparisons = self.exits.iter().flat_map(|exit| &exit.comparisons);
        let compared = comparisons.flat_map(|comparison| [comparison.left, comparison.right]);
        self.needed_for(compared.chain(self.finish().inputs()))
    }

    /// The nodes that are [needed in a slot](Self::needed_in_slot), one by one.
    pub fn nodes_in_slot(&self) -> impl Iterator<Item = Node> {
        let needed = self.needed_in_slot();
        let nodes = self.nodes.iter().enumerate();
        nodes.filter(move |(index, _)| needed & 1 << index != 0).map(|(_, &node)| node)
    }

    /// Whether the program loads anything, itself or on the way to the field base.
    pub fn has_load(&self, field_base: &Path) -> bool {
        self.nodes.iter().any(|node| match node {
            Node::Load(..) => true,
            Node::FieldBase => field_base.has_load(),
            _ => false,
        })
    }

    /// Whether the program may load or store, and so could fault.
    pub fn touches_memory(&self) -> bool {
        !self.stores.is_empty()
            || self.nodes.iter().any(|node| matches!(node, Node::Load(..) | Node::FieldBase))
    }
}

const FIRST: Node = Node::Operand(Operand::First);
const SECOND: Node = Node::Operand(Operand::Second);

/// The nodes of a program that loads a field. The last is the field's value.
const fn field(size: Size) -> [Node; 4] {
    let address = Node::Arithmetic(Operator::Add, 0, 1);
    let load = Node::Load(Access { size, base: 2, offset: 0 }, Extension::Zero);
    [Node::FieldBase, Node::Operand(Operand::Offset), address, load]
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
