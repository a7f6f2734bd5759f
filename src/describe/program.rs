//! What a handler does, and the checks on it.

use super::convention::Register;
use super::value::{Nodes, Value};
use crate::arch::host::lower::handler;
use crate::error::Error;
use crate::stubs::action::{Operand, Role};
use crate::stubs::plan::Layout;
use crate::stubs::program::{
    Access, CheckedProgram, MAX_NODES, MAX_OUTPUTS, MAX_STORES, Node, NodeId, Output, Size,
};

/// What a [`Handler`](crate::Handler) does: straight-line code, with no branch, call or frame.
///
/// It makes all its loads, then its stores in order, and then returns or jumps. Other threads see
/// the stores in that order. The loads come after those of the key, so a handler that finds a shape
/// which another thread has just stored also finds the slot. With neither
/// [`returns`](Self::returns) nor [`jumps_to`](Self::jumps_to), it returns and leaves the result
/// register alone.
///
/// It has at most 32 distinct values and 4 stores, and sets at most 4 registers. The values that it
/// holds at once must fit the convention's scratch registers, and on x86-64 four words of stack.
/// [`Family::handler`](crate::Family::handler) refuses one that is impossible.
///
/// ```
/// use picache::{Operand, Program, Role, Value};
///
/// // Objects have a shape at +0, and at +8 a pointer to their slots.
/// let slot = Value::field_base().load64(8).plus(Operand::Offset);
/// let get = Program::new().returns(slot.load64(0));
/// let add = Program::new()
///     .store64(&slot, 0, Value::arg(1))
///     .store64(Value::field_base(), 0, Operand::First)
///     .role(Operand::First, Role::Key);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Program {
    nodes: Nodes,
    stores: Vec<(Access, NodeId)>,
    outputs: Vec<(Output, NodeId)>,
    targets: Vec<NodeId>,
    roles: [Option<Role>; 3],
}

impl Program {
    /// One that does nothing, and returns.
    pub fn new() -> Program {
        Program::default()
    }

    /// Stores the low byte of `value` at `offset` from `address`.
    pub fn store8(
        self,
        address: impl Into<Value>,
        offset: i32,
        value: impl Into<Value>,
    ) -> Program {
        self.store(Size::Bits8, &address.into(), offset, &value.into())
    }

    /// As [`store8`](Self::store8), for the low 32 bits.
    pub fn store32(
        self,
        address: impl Into<Value>,
        offset: i32,
        value: impl Into<Value>,
    ) -> Program {
        self.store(Size::Bits32, &address.into(), offset, &value.into())
    }

    /// As [`store8`](Self::store8), for 64 bits.
    pub fn store64(
        self,
        address: impl Into<Value>,
        offset: i32,
        value: impl Into<Value>,
    ) -> Program {
        self.store(Size::Bits64, &address.into(), offset, &value.into())
    }

    fn store(mut self, size: Size, address: &Value, offset: i32, value: &Value) -> Program {
        let access = Access { size, base: self.nodes.merge(address), offset };
        self.stores.push((access, self.nodes.merge(value)));
        self
    }

    /// Ends by returning `value`, as [`Action::constant`](crate::Action::constant) does.
    pub fn returns(self, value: impl Into<Value>) -> Program {
        self.output(Output::Result, &value.into())
    }

    /// Ends by jumping to `code`, which then returns to the caller: a getter, a write barrier or an
    /// interpreter. If that is an operand, its role is [`Role::Code`].
    pub fn jumps_to(mut self, code: impl Into<Value>) -> Program {
        self.targets.push(self.nodes.merge(&code.into()));
        self
    }

    /// The code that it jumps to gets `value` in the [convention's](crate::Convention) data register.
    pub fn set_data(self, value: impl Into<Value>) -> Program {
        self.output(Output::Data, &value.into())
    }

    /// The code that it jumps to gets `value` as its integer argument at `index`.
    pub fn set_arg(self, index: usize, value: impl Into<Value>) -> Program {
        self.output(Output::Argument(index), &value.into())
    }

    fn output(mut self, output: Output, value: &Value) -> Program {
        self.outputs.push((output, self.nodes.merge(value)));
        self
    }

    /// Says what a 64-bit operand means. The default is [`Role::Plain`].
    pub fn role(mut self, operand: Operand, role: Role) -> Program {
        self.roles[operand as usize] = Some(role);
        self
    }

    pub(crate) fn check(&self, layout: &Layout) -> Result<CheckedProgram, Error> {
        let Program { nodes: Nodes(nodes), stores, outputs, targets, .. } = self.clone();
        let within = |what, count: usize, most: usize| {
            Error::check_range(what, count as u64, 0..=most as u64)
        };
        within("a handler's number of values", nodes.len(), MAX_NODES)?;
        within("a handler's number of stores", stores.len(), MAX_STORES)?;
        within("the number of registers that a handler sets", outputs.len(), MAX_OUTPUTS)?;
        let fault = nodes.iter().find_map(|&node| node_fault(node, layout));
        if let Some(why) = fault.or_else(|| self.ending_fault(layout)) {
            return Err(Error::InvalidHandler { why });
        }
        let (nodes, stores, outputs) = (nodes.into(), stores.into(), outputs.into());
        let (target, roles) = (targets.first().copied(), self.roles()?);
        let program = CheckedProgram { nodes, stores, outputs, target, roles };
        let why = "it holds more values at once than the convention has scratch registers for";
        handler::fits(layout, &program).then_some(program).ok_or(Error::InvalidHandler { why })
    }

    fn ending_fault(&self, Layout { registers, .. }: &Layout) -> Option<&'static str> {
        let mut outputs = self.outputs.iter().map(|&(output, _)| output);
        let results = outputs.clone().filter(|&it| it == Output::Result).count();
        if results + self.targets.len() > 1 {
            return Some("it ends more than once");
        }
        if self.targets.is_empty() && results < self.outputs.len() {
            return Some("it sets data or an argument, but jumps to no code that could use it");
        }
        if outputs
            .any(|it| matches!(it, Output::Argument(index) if index >= registers.arguments.len()))
        {
            return Some("it sets an argument that is not passed in a register");
        }
        let set = Vec::from_iter(self.outputs.iter().map(|&(output, _)| registers.of(output)));
        (1..set.len())
            .any(|index| set[..index].contains(&set[index]))
            .then_some("it sets a register twice")
    }

    fn roles(&self) -> Result<[Role; 2], Error> {
        let mut roles = self.roles;
        if let Some(Node::Operand(operand)) =
            self.targets.first().map(|&id| self.nodes.0[usize::from(id)])
            && *roles[operand as usize].get_or_insert(Role::Code) != Role::Code
        {
            return Err(Error::InvalidHandler {
                why: "it jumps to an operand whose role is not code",
            });
        }
        match roles.map(Option::unwrap_or_default) {
            [first, second, Role::Plain] => Ok([first, second]),
            _ => Err(Error::InvalidHandler {
                why: "an offset is too short to be a reference or code",
            }),
        }
    }
}

fn node_fault(node: Node, Layout { registers, .. }: &Layout) -> Option<&'static str> {
    match node {
        Node::Argument(index) if index >= registers.arguments.len() => {
            Some("it reads an argument that is not passed in a register")
        }
        Node::Pinned(number) if !Register(number).is_usable() => {
            Some("it reads a register that is reserved or does not exist")
        }
        Node::Pinned(number) if registers.scratch.contains(&number) => {
            Some("it reads a scratch register, which the guard has destroyed")
        }
        Node::ShiftLeft(_, 64..) | Node::ShiftRight(_, 64..) => Some("a shift must be below 64"),
        _ => None,
    }
}
