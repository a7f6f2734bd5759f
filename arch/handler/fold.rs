//! Specialises a program: constants are folded, and sums become addresses.

use super::{Address, Inputs, Operator, Resources, Source, Use};
use crate::arch::chain::small;
use crate::stubs::action::Operand;
use crate::stubs::key::Step;
use crate::stubs::plan::Layout;
use crate::stubs::program::{Access, MAX_NODES, Node, NodeId, Program, Size};
use crate::stubs::table::RECORD_OPERANDS;

/// An index into [`Folded::values`].
pub type Id = usize;

/// It names only earlier values.
#[derive(Clone, Copy)]
pub enum Value {
    Constant(u64),
    /// A constant that is treated alike whatever it is: it always takes a register.
    Opaque(u64),
    InRegister(u8),
    Parked(u8),
    Arithmetic(Operator, Id, Id),
    Load(Size, Address<Id>),
}

impl Value {
    pub fn inputs(self) -> [Option<Id>; 2] {
        match self {
            Value::Arithmetic(_, left, right) => [Some(left), Some(right)],
            Value::Load(_, address) => [Some(address.base), address.index],
            _ => [None; 2],
        }
    }

    pub fn constant(self) -> Option<u64> {
        if let Value::Constant(value) | Value::Opaque(value) = self { Some(value) } else { None }
    }
}

#[derive(Default)]
pub struct Folded {
    pub values: Vec<Value>,
    /// Those of the VM's memory, in order.
    pub loads: Vec<Id>,
    pub stores: Vec<(Size, Address<Id>, Id)>,
    /// By register. One that is scratch comes last.
    pub outputs: Vec<(u8, Id)>,
    pub target: Option<Id>,
}

impl Folded {
    pub fn fold(
        &mut self,
        layout: &Layout,
        program: &Program,
        resources: &Resources,
        inputs: Inputs,
        folds_operands: bool,
    ) {
        self.values.clear();
        self.loads.clear();
        self.stores.clear();
        self.outputs.clear();
        let mut ids = [0; MAX_NODES];
        for (index, &node) in program.nodes.iter().enumerate() {
            let of = |node: NodeId| ids[usize::from(node)];
            ids[index] = match node {
                Node::Argument(index) => self.register(layout.registers.arguments[index]),
                Node::Pinned(number) => self.register(number),
                Node::FieldBase => match inputs.field_base {
                    Some(register) => self.register(register),
                    None => self.field_base(layout),
                },
                Node::Operand(operand) => self.operand(operand, inputs, folds_operands),
                Node::Constant(value) => self.push(Value::Constant(value)),
                Node::Add(left, right) => self.combine(Operator::Add, of(left), of(right)),
                Node::And(left, right) => self.combine(Operator::And, of(left), of(right)),
                Node::ShiftLeft(it, bits) => self.apply(Operator::ShiftLeft, of(it), bits.into()),
                Node::ShiftRight(it, bits) => self.apply(Operator::ShiftRight, of(it), bits.into()),
                Node::Load(Access { size, base, offset }) => self.load(size, of(base), offset),
            };
        }
        let of = |node: NodeId| ids[usize::from(node)];
        for &(Access { size, base, offset }, value) in program.stores.iter() {
            let (indexed, value) = (self.address(of(base), offset, true), of(value));
            let needs_scratch = |&id: &Id| match self.values[id] {
                Value::InRegister(register) => resources.scratch.contains(&register),
                Value::Constant(it) if id == value => {
                    !(resources.is_immediate)(Use::Store(size), it)
                }
                _ => true,
            };
            let is_address_too = indexed.base == value || indexed.index == Some(value);
            let parts = [Some(indexed.base), indexed.index, Some(value)].into_iter().flatten();
            let fits =
                !is_address_too && parts.filter(needs_scratch).count() <= resources.scratch.len();
            let address = if fits { indexed } else { self.address(of(base), offset, false) };
            self.stores.push((size, address, value));
        }
        let outputs = program.outputs.iter();
        self.outputs.extend(outputs.map(|&(output, it)| (layout.registers.of(output), of(it))));
        self.outputs.sort_by_key(|(register, _)| resources.scratch.contains(register));
        self.target = program.target.map(of);
    }

    fn push(&mut self, value: Value) -> Id {
        self.values.push(value);
        self.values.len() - 1
    }

    /// One value stands for a register, however often it is named.
    fn register(&mut self, number: u8) -> Id {
        let known =
            self.values.iter().position(|it| matches!(*it, Value::InRegister(n) if n == number));
        known.unwrap_or_else(|| self.push(Value::InRegister(number)))
    }

    fn operand(&mut self, operand: Operand, inputs: Inputs, is_folded: bool) -> Id {
        let value = match inputs.operands[operand as usize] {
            Source::Known(value) if is_folded => Value::Constant(value),
            Source::Known(value) => Value::Opaque(value),
            Source::Register(number) => return self.register(number),
            Source::Parked(place) => Value::Parked(place),
            Source::Record(number) => {
                let (base, offset) = (self.register(number), RECORD_OPERANDS[operand as usize]);
                Value::Load(Size::Bits64, Address { base, index: None, offset })
            }
        };
        self.push(value)
    }

    fn field_base(&mut self, layout: &Layout) -> Id {
        let start = self.register(layout.registers.arguments[layout.field_base.argument]);
        layout.field_base.steps.iter().fold(start, |word, &step| match step {
            Step::And(mask) => self.apply(Operator::And, word, mask),
            Step::Add(addend) => self.apply(Operator::Add, word, addend),
            Step::ShiftLeft(bits) => self.apply(Operator::ShiftLeft, word, bits.into()),
            Step::ShiftRight(bits) => self.apply(Operator::ShiftRight, word, bits.into()),
            Step::Load { width, offset } => self.load(width.into(), word, offset),
        })
    }

    fn load(&mut self, size: Size, base: Id, offset: i32) -> Id {
        let id = self.push(Value::Load(size, self.address(base, offset, true)));
        self.loads.push(id);
        id
    }

    /// Of a commutative `operator`.
    fn combine(&mut self, operator: Operator, left: Id, right: Id) -> Id {
        match (self.values[left], self.values[right]) {
            (_, Value::Constant(value)) => self.apply(operator, left, value),
            (Value::Constant(value), _) => self.apply(operator, right, value),
            _ => self.push(Value::Arithmetic(operator, left, right)),
        }
    }

    fn apply(&mut self, operator: Operator, id: Id, constant: u64) -> Id {
        if let Value::Constant(value) = self.values[id] {
            return self.push(Value::Constant(match operator {
                Operator::Add => value.wrapping_add(constant),
                Operator::And => value & constant,
                Operator::ShiftLeft => value << constant,
                Operator::ShiftRight => value >> constant,
            }));
        }
        match (operator, self.addend(id)) {
            _ if constant == if operator == Operator::And { u64::MAX } else { 0 } => id,
            (Operator::Add, Some((rest, addend))) => {
                self.apply(operator, rest, addend.wrapping_add(constant))
            }
            _ => {
                let constant = self.push(Value::Constant(constant));
                self.push(Value::Arithmetic(operator, id, constant))
            }
        }
    }

    /// The value as another plus a constant, if it is one.
    fn addend(&self, id: Id) -> Option<(Id, u64)> {
        let Value::Arithmetic(Operator::Add, left, right) = self.values[id] else { return None };
        if let Value::Constant(addend) = self.values[right] { Some((left, addend)) } else { None }
    }

    fn address(&self, base: Id, mut offset: i32, may_index: bool) -> Address<Id> {
        let mut without_addend = |id| {
            let sum = |(rest, addend): (Id, u64)| {
                Some((rest, small(addend.wrapping_add_signed(offset.into()))?))
            };
            let rest;
            (rest, offset) = self.addend(id).and_then(sum).unwrap_or((id, offset));
            rest
        };
        let base = without_addend(base);
        let (base, index) = match self.values[base] {
            Value::Arithmetic(Operator::Add, left, right) if may_index => {
                (without_addend(left), Some(without_addend(right)))
            }
            _ => (base, None),
        };
        Address { base, index, offset }
    }
}
