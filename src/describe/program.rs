//! What a handler does, and the checks on it.

use super::convention::Register;
use super::convention::has_duplicates;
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
/// which another thread has just stored also finds the field. With neither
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
/// // Objects have a shape at +0, and at +8 a pointer to their fields.
/// let field = Value::field_base().load64(8).plus(Operand::Offset);
/// let get = Program::new().returns(field.load64(0));
/// let add = Program::new()
///     .store64(&field, 0, Value::arg(1))
///     .store64(Value::field_base(), 0, Operand::First)
///     .role(Operand::First, Role::Key);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Program {
    nodes: Nodes,
    stores: Vec<(Access, NodeId)>,
    outputs: Vec<(Output, NodeId)>,
    /// The code that it jumps to. More than one is an error, which is reported when the program is
    /// checked.
    targets: Vec<NodeId>,
    /// The role that the VM has given to each operand, if any.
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

    /// The code that it jumps to gets `value` in the [convention's](crate::Convention) data
    /// register.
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

    /// Checks the program against a family's convention, and gives it in the form that stubs are
    /// made from.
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
        let program = CheckedProgram {
            nodes: nodes.into(),
            stores: stores.into(),
            outputs: outputs.into(),
            target: targets.first().copied(),
            roles: self.roles()?,
        };
        if !handler::fits(layout, &program) {
            let why = "it holds more values at once than the convention has scratch registers for";
            return Err(Error::InvalidHandler { why });
        }
        Ok(program)
    }

    /// What is wrong with the way that the program ends, if anything is.
    fn ending_fault(&self, Layout { registers, .. }: &Layout) -> Option<&'static str> {
        let outputs = Vec::from_iter(self.outputs.iter().map(|&(output, _)| output));
        let results = outputs.iter().filter(|&&output| output == Output::Result).count();
        let lacks_register = |output: &Output| matches!(*output, Output::Argument(index) if index >= registers.arguments.len());
        if results + self.targets.len() > 1 {
            Some("it ends more than once")
        } else if self.targets.is_empty() && results < outputs.len() {
            Some("it sets data or an argument, but jumps to no code that could use it")
        } else if outputs.iter().any(lacks_register) {
            Some("it sets an argument that is not passed in a register")
        } else if has_duplicates(&Vec::from_iter(
            outputs.iter().map(|&output| registers.of(output)),
        )) {
            Some("it sets a register twice")
        } else {
            None
        }
    }

    /// The roles of the two 64-bit operands.
    fn roles(&self) -> Result<[Role; 2], Error> {
        let mut roles = self.roles;
        // An operand that the program jumps to is code, whether or not the VM has said so.
        let target = self.targets.first().map(|&id| self.nodes.0[usize::from(id)]);
        if let Some(Node::Operand(operand)) = target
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

/// Why no stub could compute this value, if none could.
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
