//! Specialises a program: constants are folded, and sums become addresses.

use super::guess::Guesses;
use super::{Address, Inputs, OperandPlace, Operator, Purpose, Resources};
use crate::arch::interval::Interval;
use crate::stubs::action::Operand;
use crate::stubs::key::Step;
use crate::stubs::plan::Layout;
use crate::stubs::program::{Access, CheckedProgram, MAX_NODES, Node, NodeId, Size};
use crate::stubs::table::RECORD_OPERANDS;

/// An index into [`Folded::terms`].
pub type TermId = usize;

/// It names only earlier values.
#[derive(Clone, Copy)]
pub enum Term {
    Constant(Interval),
    /// A constant that is treated alike whatever it is: it always takes a register.
    Opaque(Interval),
    InRegister(u8),
    Spilled(u8),
    Arithmetic(Operator, TermId, TermId),
    Load(Size, Address<TermId>),
}

impl Term {
    pub fn inputs(self) -> [Option<TermId>; 2] {
        match self {
            Term::Arithmetic(_, left, right) => [Some(left), Some(right)],
            Term::Load(_, address) => [Some(address.base), address.index],
            _ => [None; 2],
        }
    }

    /// The word that the code has for it, if it is a constant.
    pub fn constant(self) -> Option<u64> {
        match self {
            Term::Constant(values) | Term::Opaque(values) => Some(values.costliest()),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Folded {
    pub terms: Vec<Term>,
    /// Those of the VM's memory, in order.
    pub loads: Vec<TermId>,
    pub stores: Vec<(Size, Address<TermId>, TermId)>,
    /// By register. One that is scratch comes last.
    pub outputs: Vec<(u8, TermId)>,
    pub target: Option<TermId>,
}

/// Fills a [`Folded`] in.
pub struct Folder<'a> {
    pub folded: &'a mut Folded,
    pub guesses: &'a mut Guesses,
}

impl Folder<'_> {
    pub fn fold(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        resources: &Resources,
        inputs: Inputs,
        folds_operands: bool,
    ) {
        self.folded.terms.clear();
        self.folded.loads.clear();
        self.folded.stores.clear();
        self.folded.outputs.clear();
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
                Node::Constant(value) => self.push(Term::Constant(Interval::of(value))),
                Node::Add(left, right) => self.combine(Operator::Add, of(left), of(right)),
                Node::And(left, right) => self.combine(Operator::And, of(left), of(right)),
                Node::ShiftLeft(it, bits) => self.shift(Operator::ShiftLeft, of(it), bits),
                Node::ShiftRight(it, bits) => self.shift(Operator::ShiftRight, of(it), bits),
                Node::Load(Access { size, base, offset }) => self.load(size, of(base), offset),
            };
        }
        let of = |node: NodeId| ids[usize::from(node)];
        for &(Access { size, base, offset }, value) in program.stores.iter() {
            let (indexed, value) = (self.address(of(base), offset, true), of(value));
            let needs_scratch = |&id: &TermId| match self.folded.terms[id] {
                Term::InRegister(register) => resources.scratch.contains(&register),
                Term::Constant(it) if id == value => {
                    self.guesses.immediate(it, Purpose::Store(size), resources).is_none()
                }
                _ => true,
            };
            let is_address_too = indexed.base == value || indexed.index == Some(value);
            let parts = [Some(indexed.base), indexed.index, Some(value)].into_iter().flatten();
            let fits =
                !is_address_too && parts.filter(needs_scratch).count() <= resources.scratch.len();
            let address = if fits { indexed } else { self.address(of(base), offset, false) };
            self.folded.stores.push((size, address, value));
        }
        let outputs = program.outputs.iter();
        self.folded
            .outputs
            .extend(outputs.map(|&(output, it)| (layout.registers.of(output), of(it))));
        self.folded.outputs.sort_by_key(|(register, _)| resources.scratch.contains(register));
        self.folded.target = program.target.map(of);
    }

    fn push(&mut self, value: Term) -> TermId {
        self.folded.terms.push(value);
        self.folded.terms.len() - 1
    }

    /// One value stands for a register, however often it is named.
    fn register(&mut self, number: u8) -> TermId {
        let known = self
            .folded
            .terms
            .iter()
            .position(|it| matches!(*it, Term::InRegister(n) if n == number));
        known.unwrap_or_else(|| self.push(Term::InRegister(number)))
    }

    fn operand(&mut self, operand: Operand, inputs: Inputs, is_folded: bool) -> TermId {
        let value = match inputs.operands[operand as usize] {
            OperandPlace::Known(value) if is_folded => Term::Constant(value),
            OperandPlace::Known(value) => Term::Opaque(value),
            OperandPlace::Register(number) => return self.register(number),
            OperandPlace::Spilled(word) => Term::Spilled(word),
            OperandPlace::Record(number) => {
                let (base, offset) = (self.register(number), RECORD_OPERANDS[operand as usize]);
                Term::Load(Size::Bits64, Address { base, index: None, offset })
            }
        };
        self.push(value)
    }

    fn field_base(&mut self, layout: &Layout) -> TermId {
        let start = self.register(layout.registers.arguments[layout.field_base.argument]);
        layout.field_base.steps.iter().fold(start, |word, &step| match step {
            Step::And(mask) => self.apply(Operator::And, word, Interval::of(mask)),
            Step::Add(addend) => self.apply(Operator::Add, word, Interval::of(addend)),
            Step::ShiftLeft(bits) => self.shift(Operator::ShiftLeft, word, bits),
            Step::ShiftRight(bits) => self.shift(Operator::ShiftRight, word, bits),
            Step::Load { width, offset } => self.load(width.into(), word, offset),
        })
    }

    fn load(&mut self, size: Size, base: TermId, offset: i32) -> TermId {
        let address = self.address(base, offset, true);
        let id = self.push(Term::Load(size, address));
        self.folded.loads.push(id);
        id
    }

    /// Of a commutative `operator`.
    fn combine(&mut self, operator: Operator, left: TermId, right: TermId) -> TermId {
        match (self.folded.terms[left], self.folded.terms[right]) {
            (_, Term::Constant(value)) => self.apply(operator, left, value),
            (Term::Constant(value), _) => self.apply(operator, right, value),
            _ => self.push(Term::Arithmetic(operator, left, right)),
        }
    }

    fn shift(&mut self, operator: Operator, id: TermId, bits: u8) -> TermId {
        self.apply(operator, id, Interval::of(bits.into()))
    }

    fn apply(&mut self, operator: Operator, id: TermId, constant: Interval) -> TermId {
        if let Term::Constant(value) = self.folded.terms[id] {
            let bits = || constant.exact().expect("a shift by a known amount") as u8;
            return self.push(Term::Constant(match operator {
                Operator::Add => value.plus(constant),
                Operator::And => value.and(constant),
                Operator::ShiftLeft => value.shift_left(bits()),
                Operator::ShiftRight => value.shift_right(bits()),
            }));
        }
        let identity = if operator == Operator::And { u64::MAX } else { 0 };
        if self.guesses.within(constant, Interval::of(identity)).is_some() {
            return id;
        }
        match (operator, self.addend(id)) {
            (Operator::Add, Some((rest, addend))) => {
                self.apply(operator, rest, addend.plus(constant))
            }
            _ => {
                let constant = self.push(Term::Constant(constant));
                self.push(Term::Arithmetic(operator, id, constant))
            }
        }
    }

    /// The value as another plus a constant, if it is one.
    fn addend(&self, id: TermId) -> Option<(TermId, Interval)> {
        let Term::Arithmetic(Operator::Add, left, right) = self.folded.terms[id] else {
            return None;
        };
        if let Term::Constant(addend) = self.folded.terms[right] {
            Some((left, addend))
        } else {
            None
        }
    }

    fn address(&mut self, base: TermId, offset: i32, may_index: bool) -> Address<TermId> {
        let mut offset = Interval::of(offset as u64);
        let base = self.without_addend(base, &mut offset);
        let (base, index) = match self.folded.terms[base] {
            Term::Arithmetic(Operator::Add, left, right) if may_index => {
                let left = self.without_addend(left, &mut offset);
                (left, Some(self.without_addend(right, &mut offset)))
            }
            _ => (base, None),
        };
        Address { base, index, offset: offset.costliest() as i32 }
    }

    /// If the value is another plus a constant, and `offset` has room for that, moves the constant
    /// there and returns the other value.
    fn without_addend(&mut self, id: TermId, offset: &mut Interval) -> TermId {
        if let Some((rest, addend)) = self.addend(id)
            && let Some(sum) = self.guesses.within(offset.plus(addend), Interval::SIGNED_32)
        {
            *offset = sum;
            return rest;
        }
        id
    }
}
