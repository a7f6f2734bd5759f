//! The handler compiler's first pass, which turns a program's nodes into *terms*.
//!
//! It specialises the program for what is known: arithmetic on constants is done at once, the field
//! base is expanded into its steps, and additions move into the addresses of loads and stores.

use super::guess::Guesses;
use super::{Address, ConstantUse, Inputs, OperandPlace, Operator, Resources};
use crate::arch::interval::Interval;
use crate::stubs::action::Operand;
use crate::stubs::key::Step;
use crate::stubs::plan::Layout;
use crate::stubs::program::{Access, CheckedProgram, MAX_NODES, Node, NodeId, Size};
use crate::stubs::table::RECORD_OPERANDS;

/// An index into [`Folded::terms`].
pub type TermId = usize;

/// One value of the specialised program. It is computed from earlier terms only.
#[derive(Clone, Copy)]
pub enum FoldedTerm {
    /// A constant, which may be folded into others, or become an immediate.
    Constant(Interval),
    /// A constant that always takes a register, so that its value cannot change the shape of the
    /// code.
    Opaque(Interval),
    /// What this register holds as the handler starts.
    InRegister(u8),
    /// What this spill word holds as the handler starts.
    Spilled(u8),
    Arithmetic(Operator, TermId, TermId),
    Load(Size, Address<TermId>),
}

impl FoldedTerm {
    /// The terms that this one is computed from.
    pub fn inputs(self) -> [Option<TermId>; 2] {
        match self {
            FoldedTerm::Arithmetic(_, left, right) => [Some(left), Some(right)],
            FoldedTerm::Load(_, address) => [Some(address.base), address.index],
            _ => [None; 2],
        }
    }

    /// The word to put in the code, if the term is a constant.
    pub fn constant(self) -> Option<u64> {
        match self {
            FoldedTerm::Constant(values) | FoldedTerm::Opaque(values) => Some(values.costliest()),
            _ => None,
        }
    }
}

/// How the operands that are baked into the code are treated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Baked {
    /// As any other constants. This gives the best code.
    Folded,
    /// As [`FoldedTerm::Opaque`]. If a program compiles in this way, it does so for all operands.
    Opaque,
}

/// One store of the specialised program.
#[derive(Clone, Copy)]
pub struct FoldedStore {
    pub size: Size,
    pub address: Address<TermId>,
    pub value: TermId,
}

impl FoldedStore {
    /// The terms that the store reads.
    pub fn inputs(self) -> [Option<TermId>; 3] {
        [Some(self.address.base), self.address.index, Some(self.value)]
    }
}

/// A specialised program. Some of its terms may be unused.
#[derive(Default)]
pub struct Folded {
    pub terms: Vec<FoldedTerm>,
    /// The terms that load from the VM's memory, in order.
    pub loads: Vec<TermId>,
    pub stores: Vec<FoldedStore>,
    /// The registers to set, each with its term. If one is a scratch register, it comes last.
    pub outputs: Vec<(u8, TermId)>,
    /// The address to jump to, or `None` to return.
    pub target: Option<TermId>,
}

/// The state of the pass, which fills in a [`Folded`].
pub struct Folder<'a> {
    pub folded: &'a mut Folded,
    pub guesses: &'a mut Guesses,
}

impl Folder<'_> {
    /// Replaces the contents of `self.folded` with the specialised `program`.
    pub fn fold(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        resources: &Resources,
        inputs: Inputs,
        baked: Baked,
    ) {
        self.folded.terms.clear();
        self.folded.loads.clear();
        self.folded.stores.clear();
        self.folded.outputs.clear();
        // The term of each node.
        let mut ids = [0; MAX_NODES];
        for (index, &node) in program.nodes.iter().enumerate() {
            let term_of = |node: NodeId| ids[usize::from(node)];
            ids[index] = match node {
                Node::Argument(index) => self.register(layout.registers.arguments[index]),
                Node::Pinned(number) => self.register(number),
                Node::FieldBase => match inputs.field_base {
                    Some(register) => self.register(register),
                    None => self.field_base(layout),
                },
                Node::Operand(operand) => self.operand(operand, inputs, baked),
                Node::Constant(value) => self.push(FoldedTerm::Constant(Interval::of(value))),
                Node::Add(left, right) => {
                    self.combine(Operator::Add, term_of(left), term_of(right))
                }
                Node::And(left, right) => {
                    self.combine(Operator::And, term_of(left), term_of(right))
                }
                Node::ShiftLeft(value, bits) => {
                    self.shift(Operator::ShiftLeft, term_of(value), bits)
                }
                Node::ShiftRight(value, bits) => {
                    self.shift(Operator::ShiftRight, term_of(value), bits)
                }
                Node::Load(Access { size, base, offset }) => self.load(size, term_of(base), offset),
            };
        }
        let term_of = |node: NodeId| ids[usize::from(node)];
        for &(Access { size, base, offset }, value) in program.stores.iter() {
            let mut store = FoldedStore {
                size,
                address: self.address(term_of(base), offset),
                value: term_of(value),
            };
            if !self.has_registers_for(store, resources) {
                store.address = self.address_without_index(term_of(base), offset);
            }
            self.folded.stores.push(store);
        }
        for &(output, value) in program.outputs.iter() {
            self.folded.outputs.push((layout.registers.of(output), term_of(value)));
        }
        self.folded.outputs.sort_by_key(|(register, _)| resources.scratch.contains(register));
        self.folded.target = program.target.map(term_of);
    }

    /// Whether the base, the index and the value of `store` can all be in registers at once. A
    /// store whose value is also a part of its address is taken not to fit.
    fn has_registers_for(&mut self, store: FoldedStore, resources: &Resources) -> bool {
        if store.address.base == store.value || store.address.index == Some(store.value) {
            return false;
        }
        let mut needed = 0;
        for id in store.inputs().into_iter().flatten() {
            let needs_scratch = match self.folded.terms[id] {
                FoldedTerm::InRegister(register) => resources.scratch.contains(&register),
                FoldedTerm::Constant(constant) if id == store.value => self
                    .guesses
                    .immediate(constant, ConstantUse::Store(store.size), resources)
                    .is_none(),
                _ => true,
            };
            needed += usize::from(needs_scratch);
        }
        needed <= resources.scratch.len()
    }

    fn push(&mut self, term: FoldedTerm) -> TermId {
        self.folded.terms.push(term);
        self.folded.terms.len() - 1
    }

    /// The term for what a register holds at the start. There is only one for each register.
    fn register(&mut self, number: u8) -> TermId {
        let is_this_register =
            |term: &FoldedTerm| matches!(*term, FoldedTerm::InRegister(other) if other == number);
        let known = self.folded.terms.iter().position(is_this_register);
        known.unwrap_or_else(|| self.push(FoldedTerm::InRegister(number)))
    }

    /// The term for an operand, from wherever `inputs` has it.
    fn operand(&mut self, operand: Operand, inputs: Inputs, baked: Baked) -> TermId {
        let value = match inputs.operands[operand as usize] {
            OperandPlace::Known(value) if baked == Baked::Folded => FoldedTerm::Constant(value),
            OperandPlace::Known(value) => FoldedTerm::Opaque(value),
            OperandPlace::Register(number) => return self.register(number),
            OperandPlace::Spilled(word) => FoldedTerm::Spilled(word),
            OperandPlace::Record(number) => {
                let base = self.register(number);
                let offset = RECORD_OPERANDS[operand as usize];
                FoldedTerm::Load(Size::Bits64, Address { base, index: None, offset })
            }
        };
        self.push(value)
    }

    /// The term for the field base, computed step by step from its argument.
    fn field_base(&mut self, layout: &Layout) -> TermId {
        let mut word = self.register(layout.registers.arguments[layout.field_base.argument]);
        for &step in &layout.field_base.steps {
            word = match step {
                Step::And(mask) => self.apply(Operator::And, word, Interval::of(mask)),
                Step::Add(addend) => self.add_address(layout, word, addend),
                Step::ShiftLeft(bits) => self.shift(Operator::ShiftLeft, word, bits),
                Step::ShiftRight(bits) => self.shift(Operator::ShiftRight, word, bits),
                Step::Load { width, offset } => self.load(width.into(), word, offset),
            };
        }
        word
    }

    /// The term for `id + addend`, which uses the VM's base register if that is near the addend.
    fn add_address(&mut self, layout: &Layout, id: TermId, addend: u64) -> TermId {
        let Some((register, distance)) = layout.registers.near_base(addend) else {
            return self.apply(Operator::Add, id, Interval::of(addend));
        };
        let base = self.register(register);
        let sum = self.combine(Operator::Add, id, base);
        self.apply(Operator::Add, sum, Interval::of(i64::from(distance) as u64))
    }

    fn load(&mut self, size: Size, base: TermId, offset: i32) -> TermId {
        let address = self.address(base, offset);
        let id = self.push(FoldedTerm::Load(size, address));
        self.folded.loads.push(id);
        id
    }

    /// The term for `left operator right`, where the operator is commutative.
    fn combine(&mut self, operator: Operator, left: TermId, right: TermId) -> TermId {
        match (self.folded.terms[left], self.folded.terms[right]) {
            (_, FoldedTerm::Constant(value)) => self.apply(operator, left, value),
            (FoldedTerm::Constant(value), _) => self.apply(operator, right, value),
            _ => self.push(FoldedTerm::Arithmetic(operator, left, right)),
        }
    }

    fn shift(&mut self, operator: Operator, id: TermId, bits: u8) -> TermId {
        self.apply(operator, id, Interval::of(bits.into()))
    }

    /// The term for `id operator constant`, with as much of it as possible worked out now.
    fn apply(&mut self, operator: Operator, id: TermId, constant: Interval) -> TermId {
        if let FoldedTerm::Constant(value) = self.folded.terms[id] {
            let bits = || constant.exact().expect("a shift by a known amount") as u8;
            return self.push(FoldedTerm::Constant(match operator {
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
        if operator == Operator::Add
            && let Some((rest, addend)) = self.addend(id)
        {
            return self.apply(operator, rest, addend.plus(constant));
        }
        let constant = self.push(FoldedTerm::Constant(constant));
        self.push(FoldedTerm::Arithmetic(operator, id, constant))
    }

    /// Splits a term into another term and a constant, if it is the sum of those.
    fn addend(&self, id: TermId) -> Option<(TermId, Interval)> {
        let FoldedTerm::Arithmetic(Operator::Add, left, right) = self.folded.terms[id] else {
            return None;
        };
        if let FoldedTerm::Constant(addend) = self.folded.terms[right] {
            Some((left, addend))
        } else {
            None
        }
    }

    /// The address `base + offset`. Constant addends move into the offset, and a sum of two terms
    /// becomes a base and an index.
    fn address(&mut self, base: TermId, offset: i32) -> Address<TermId> {
        let mut offset = Interval::of(offset as u64);
        let mut base = self.without_addend(base, &mut offset);
        let mut index = None;
        if let FoldedTerm::Arithmetic(Operator::Add, left, right) = self.folded.terms[base] {
            base = self.without_addend(left, &mut offset);
            index = Some(self.without_addend(right, &mut offset));
        }
        Address { base, index, offset: offset.costliest() as i32 }
    }

    /// As [`address`](Self::address), but it needs only one register.
    fn address_without_index(&mut self, base: TermId, offset: i32) -> Address<TermId> {
        let mut offset = Interval::of(offset as u64);
        let base = self.without_addend(base, &mut offset);
        Address { base, index: None, offset: offset.costliest() as i32 }
    }

    /// If the term is another term plus a constant, and `offset` has room for the constant, moves
    /// the constant there and returns the other term. Otherwise returns `id`.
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
