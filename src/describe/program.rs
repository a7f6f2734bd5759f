//! What a handler does, and the checks on it.

use super::convention::has_duplicates;
use super::exit::{Exit, Predicate};
use super::register::Register;
use super::value::{Nodes, Value};
use crate::arch::handler::{Placement, Unfit};
use crate::arch::host::lower::handler;
use crate::error::Error;
use crate::stubs::action::{Operand, Role};
use crate::stubs::plan::{Layout, Registers};
use crate::stubs::program::{
    Access, CheckedExit, CheckedProgram, Comparison, MAX_COMPARISONS, MAX_NODES, MAX_OUTPUTS,
    MAX_STORES, Node, NodeId, Output, Size,
};

/// What a [`Handler`](crate::Handler) does: a few loads, tests and stores, with no loop, call or
/// frame.
///
/// Unless it takes an [exit](Self::exit_if), it makes all its loads, then its stores in order, and
/// then returns or jumps. Other threads see the stores in that order. The loads come after those of
/// the key, so a handler that finds a shape which another thread has just stored also finds the
/// field. With neither [`returns`](Self::returns) nor [`jumps_to`](Self::jumps_to), it returns and
/// leaves the result register alone.
///
/// It has at most 32 distinct values, 8 comparisons and 4 stores, and sets at most 4 registers. The
/// values that it holds at once must fit the convention's scratch registers, and on x86-64 four
/// words of stack. If it has exits, its code may have about 60 instructions, counting theirs.
/// [`Family::handler`](crate::Family::handler) refuses one that is impossible, and says why.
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
///
/// // This field holds only odd words. The first operand is code that deals with any other.
/// let set_integer = Program::new()
///     .exit_if(Value::arg(1).mask(1).equals(0), Operand::First)
///     .store64(&field, 0, Value::arg(1));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Program {
    nodes: Nodes,
    exits: Vec<CheckedExit>,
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

    /// Leaves by `exit` if `predicate` holds. The stores before this point are then made, and
    /// nothing after it is done: in particular, no load is made that only later steps need.
    ///
    /// An exit is not a miss. The site keeps its case, and the resolver is not asked.
    ///
    /// Like every load, those of `predicate` see memory as it is before any of the stores. A load
    /// that is first needed after the exit is ordered after them, on every ISA.
    pub fn exit_if(mut self, predicate: Predicate, exit: impl Into<Exit>) -> Program {
        let Exit { code, outputs } = exit.into();
        let mut checked = CheckedExit {
            comparisons: Vec::new(),
            stores: self.stores.len(),
            outputs: Vec::new(),
            target: self.nodes.merge(&code),
        };
        for (relation, left, right) in predicate.comparisons {
            let left = self.nodes.merge(&left);
            let right = self.nodes.merge(&right);
            checked.comparisons.push(Comparison { relation, left, right });
        }
        for (output, value) in outputs {
            checked.outputs.push((output, self.nodes.merge(&value)));
        }
        self.exits.push(checked);
        self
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

    /// As [`store8`](Self::store8), for the low 16 bits.
    pub fn store16(
        self,
        address: impl Into<Value>,
        offset: i32,
        value: impl Into<Value>,
    ) -> Program {
        self.store(Size::Bits16, &address.into(), offset, &value.into())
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
        self.check_limits()?;
        let fault = self.nodes.0.iter().find_map(|&node| node_fault(node, layout));
        if let Some(why) = fault.or_else(|| self.ending_fault(layout)) {
            return Err(Error::InvalidHandler { why });
        }
        let program = self.as_checked()?;
        for placement in [Placement::Stub, Placement::Slot] {
            let why = match handler::check(layout, &program, placement) {
                Ok(()) => continue,
                Err(Unfit::NoRoom) => {
                    "it holds more values at once than the convention has scratch registers for"
                }
                Err(Unfit::TooLong) => {
                    "its code is too long; each exit has its own copy of the stores before it, \
                     and of the values that it needs"
                }
            };
            return Err(Error::InvalidHandler { why });
        }
        Ok(program)
    }

    /// The program in the form that stubs are made from. Only its operands' roles are checked.
    pub(crate) fn as_checked(&self) -> Result<CheckedProgram, Error> {
        Ok(CheckedProgram {
            nodes: self.nodes.0.clone().into(),
            exits: self.exits.clone(),
            stores: self.stores.clone().into(),
            outputs: self.outputs.clone().into(),
            target: self.targets.first().copied(),
            roles: self.roles()?,
        })
    }

    fn check_limits(&self) -> Result<(), Error> {
        let within = |what, count: usize, most: usize| {
            Error::check_range(what, count as u64, 0..=most as u64)
        };
        let comparisons = self.exits.iter().map(|exit| exit.comparisons.len()).sum();
        within("a handler's number of values", self.nodes.0.len(), MAX_NODES)?;
        within("a handler's number of comparisons", comparisons, MAX_COMPARISONS)?;
        within("a handler's number of stores", self.stores.len(), MAX_STORES)?;
        for outputs in self.output_lists() {
            within("the number of registers that a handler sets", outputs.len(), MAX_OUTPUTS)?;
        }
        Ok(())
    }

    /// The registers that the program sets if it takes no exit, and then those that each exit sets.
    fn output_lists(&self) -> impl Iterator<Item = &Vec<(Output, NodeId)>> {
        [&self.outputs].into_iter().chain(self.exits.iter().map(|exit| &exit.outputs))
    }

    /// What is wrong with any way that the program ends, if anything is.
    fn ending_fault(&self, Layout { registers, .. }: &Layout) -> Option<&'static str> {
        let results = self.outputs.iter().filter(|&&(output, _)| output == Output::Result).count();
        if results + self.targets.len() > 1 {
            Some("it ends more than once")
        } else if self.targets.is_empty() && results < self.outputs.len() {
            Some("it sets data or an argument, but jumps to no code that could use it")
        } else {
            self.output_lists().find_map(|outputs| outputs_fault(outputs, registers))
        }
    }

    /// The roles of the two 64-bit operands.
    fn roles(&self) -> Result<[Role; 2], Error> {
        let mut roles = self.roles;
        // An operand that the program jumps to is code, whether or not the VM has said so.
        for &target in self.targets.iter().chain(self.exits.iter().map(|exit| &exit.target)) {
            if let Node::Operand(operand) = self.nodes.0[usize::from(target)]
                && *roles[operand as usize].get_or_insert(Role::Code) != Role::Code
            {
                return Err(Error::InvalidHandler {
                    why: "it jumps to an operand whose role is not code",
                });
            }
        }
        match roles.map(Option::unwrap_or_default) {
            [first, second, Role::Plain] => Ok([first, second]),
            _ => Err(Error::InvalidHandler {
                why: "an offset is too short to be a reference or code",
            }),
        }
    }
}

/// Why no stub could set these registers at once, if none could.
fn outputs_fault(outputs: &[(Output, NodeId)], registers: &Registers) -> Option<&'static str> {
    let mut numbers = Vec::new();
    for &(output, _) in outputs {
        if matches!(output, Output::Argument(index) if index >= registers.arguments.len()) {
            return Some("it sets an argument that is not passed in a register");
        }
        numbers.push(registers.of(output));
    }
    has_duplicates(&numbers).then_some("it sets a register twice")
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
        Node::Shift(_, _, 64..) => Some("a shift must be below 64"),
        _ => None,
    }
}
