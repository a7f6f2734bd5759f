//! The handler compiler's first pass, which turns a program's nodes into *terms*.
//!
//! It specialises the program for what is known: arithmetic on constants is done at once, the field
//! base is expanded into its steps, and additions move into the addresses of loads and stores.

use super::folded::{
    Baked, Folded, FoldedComparison, FoldedExit, FoldedFinish, FoldedStore, FoldedTerm, TermId,
};
use super::guess::Guesses;
use super::{Address, ConstantUse, Inputs, OperandPlace, Placement, Question, Resources};
use crate::arch::interval::Interval;
use crate::stubs::action::Operand;
use crate::stubs::key::Step;
use crate::stubs::operator::{Operator, Relation};
use crate::stubs::plan::Layout;
use crate::stubs::program::{
    Access, CheckedProgram, Comparison, Extension, Finish, MAX_NODES, Node, NodeId, Size,
};
use crate::stubs::table::RECORD_OPERANDS;

/// The term of each node, indexed by [`NodeId`].
struct TermsOfNodes([TermId; MAX_NODES]);

impl TermsOfNodes {
    fn of(&self, node: NodeId) -> TermId {
        self.0[usize::from(node)]
    }
}

/// The state of the pass, which fills in a [`Folded`].
pub struct Folder<'a> {
    pub layout: &'a Layout,
    pub resources: &'a Resources,
    /// Whether an address may have an index, which saves an addition but holds two terms in place
    /// of their sum.
    pub uses_indexes: bool,
    pub folded: &'a mut Folded,
    pub guesses: &'a mut Guesses,
}

impl Folder<'_> {
    /// Replaces the contents of `self.folded` with the specialised `program`.
    pub fn fold(
        &mut self,
        program: &CheckedProgram,
        inputs: Inputs,
        placement: Placement,
        baked: Baked,
    ) {
        self.folded.terms.clear();
        self.folded.loads.clear();
        self.folded.exits.clear();
        self.folded.baked = baked;

        // A slot with registers of its own need not have the arguments that only an exit reads.
        let needed = match placement {
            Placement::Stub => program.all_nodes(),
            Placement::Slot => program.needed_in_slot(),
        };
        let mut terms = TermsOfNodes([0; MAX_NODES]);
        for (index, &node) in program.nodes.iter().enumerate() {
            if needed & 1 << index != 0 {
                terms.0[index] = self.node(node, &terms, inputs);
            }
        }

        for exit in &program.exits {
            let comparisons = exit.comparisons.iter();
            let comparisons = comparisons
                .map(|&comparison| self.comparison(comparison, &program.nodes, &terms))
                .collect();
            let finish = match placement {
                Placement::Stub => Some(self.finish(program.finish_of(exit), &terms)),
                Placement::Slot => None,
            };
            self.folded.exits.push(FoldedExit { comparisons, finish });
        }
        self.folded.finish = self.finish(program.finish(), &terms);
    }

    /// The term for `node`, whose inputs are in `terms` already.
    fn node(&mut self, node: Node, terms: &TermsOfNodes, inputs: Inputs) -> TermId {
        match node {
            Node::Argument(index) => self.register(self.layout.registers.arguments[index]),
            Node::Pinned(number) => self.register(number),
            Node::FieldBase => match inputs.field_base {
                Some(register) => self.register(register),
                None => self.field_base(),
            },
            Node::Operand(operand) => self.operand(operand, inputs),
            Node::Constant(value) => self.constant(value),
            Node::Arithmetic(operator, left, right) => {
                self.combine(operator, terms.of(left), terms.of(right))
            }
            Node::Shift(operator, value, bits) => self.shift(operator, terms.of(value), bits),
            Node::Load(Access { size, base, offset }, extension) => {
                self.load(size, extension, terms.of(base), offset)
            }
        }
    }

    /// The term for a constant of the program. A wide one need not be built, if it is a tag that
    /// the VM keeps in a register.
    fn constant(&mut self, value: u64) -> TermId {
        match self.layout.registers.holding(value) {
            Some(register)
                if self.folded.baked == Baked::Folded && !Interval::SIGNED_32.contains(value) =>
            {
                self.register(register)
            }
            _ => self.push(FoldedTerm::Constant(Interval::of(value))),
        }
    }

    fn comparison(
        &self,
        comparison: Comparison,
        nodes: &[Node],
        terms: &TermsOfNodes,
    ) -> FoldedComparison {
        let Comparison { relation, left, right } = comparison;
        let (question, left, right) =
            as_bit_test(comparison, nodes).unwrap_or((Question::Compare(relation), left, right));
        let folded = FoldedComparison { question, left: terms.of(left), right: terms.of(right) };
        // Only the right term can be an immediate.
        let is_backwards = self.folded.terms[folded.left].constant().is_some();
        if is_backwards { folded.swapped() } else { folded }
    }

    fn finish(&mut self, finish: Finish<'_>, terms: &TermsOfNodes) -> FoldedFinish {
        let mut stores = Vec::new();
        for &(Access { size, base, offset }, value) in finish.stores {
            let address = self.address(terms.of(base), offset);
            let mut store = FoldedStore { size, address, value: terms.of(value) };
            if !self.has_registers_for(store) {
                store.address = self.address_without_index(terms.of(base), offset);
            }
            stores.push(store);
        }
        let mut outputs = Vec::new();
        for &(output, value) in finish.outputs {
            outputs.push((self.layout.registers.of(output), terms.of(value)));
        }
        outputs.sort_by_key(|(register, _)| self.resources.scratch.contains(register));
        FoldedFinish { stores, outputs, target: finish.target.map(|node| terms.of(node)) }
    }

    /// Whether the base, the index and the value of `store` can all be in registers at once. A
    /// store whose value is also a part of its address is taken not to fit.
    fn has_registers_for(&mut self, store: FoldedStore) -> bool {
        let resources = self.resources;
        if store.address.base == store.value || store.address.index == Some(store.value) {
            return false;
        }
        let mut needed = 0;
        for id in store.inputs() {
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
    fn operand(&mut self, operand: Operand, inputs: Inputs) -> TermId {
        let value = match inputs.operands[operand as usize] {
            OperandPlace::Known(value) if self.folded.baked == Baked::Folded => {
                FoldedTerm::Constant(value)
            }
            OperandPlace::Known(value) => FoldedTerm::Opaque(value),
            OperandPlace::Register(number) => return self.register(number),
            OperandPlace::Spilled(word) => FoldedTerm::Spilled(word),
            OperandPlace::Record(number) => {
                let base = self.register(number);
                let offset = RECORD_OPERANDS[operand as usize];
                FoldedTerm::Load(Size::Bits64, Extension::Zero, Address::at(base, offset))
            }
        };
        self.push(value)
    }

    /// The term for the field base, computed step by step from its argument.
    fn field_base(&mut self) -> TermId {
        let layout = self.layout;
        let mut word = self.register(layout.registers.arguments[layout.field_base.argument]);
        for &step in &layout.field_base.steps {
            word = match step {
                Step::And(mask) => self.apply(Operator::And, word, Interval::of(mask)),
                Step::Add(addend) => self.add_address(word, addend),
                Step::ShiftLeft(bits) => self.shift(Operator::ShiftLeft, word, bits),
                Step::ShiftRight(bits) => self.shift(Operator::ShiftRight, word, bits),
                Step::Load { width, offset } => {
                    self.load(width.into(), Extension::Zero, word, offset)
                }
            };
        }
        word
    }

    /// The term for `id + addend`, which uses the VM's base register if that is near the addend.
    fn add_address(&mut self, id: TermId, addend: u64) -> TermId {
        let Some((register, distance)) = self.layout.registers.near_base(addend) else {
            return self.apply(Operator::Add, id, Interval::of(addend));
        };
        let base = self.register(register);
        let sum = self.combine(Operator::Add, id, base);
        self.apply(Operator::Add, sum, Interval::of(i64::from(distance) as u64))
    }

    fn load(&mut self, size: Size, extension: Extension, base: TermId, offset: i32) -> TermId {
        let address = self.address(base, offset);
        let id = self.push(FoldedTerm::Load(size, extension, address));
        self.folded.loads.push(id);
        id
    }

    /// The term for `left operator right`, where the operator is not a shift.
    fn combine(&mut self, operator: Operator, left: TermId, right: TermId) -> TermId {
        match (self.folded.terms[left], self.folded.terms[right]) {
            (_, FoldedTerm::Constant(value)) if operator == Operator::Subtract => {
                self.apply(Operator::Add, left, value.negated())
            }
            (_, FoldedTerm::Constant(value)) => self.apply(operator, left, value),
            (FoldedTerm::Constant(value), _) if operator != Operator::Subtract => {
                self.apply(operator, right, value)
            }
            _ => self.push(FoldedTerm::Arithmetic(operator, left, right)),
        }
    }

    fn shift(&mut self, operator: Operator, id: TermId, bits: u8) -> TermId {
        self.apply(operator, id, Interval::of(bits.into()))
    }

    /// The term for `id operator constant`, with as much of it as possible worked out now.
    fn apply(&mut self, operator: Operator, id: TermId, constant: Interval) -> TermId {
        if let FoldedTerm::Constant(value) = self.folded.terms[id] {
            return self.push(FoldedTerm::Constant(value.apply(operator, constant)));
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
        if !self.uses_indexes {
            return self.address_without_index(base, offset);
        }
        let mut offset = Interval::of(offset as u64);
        let sum = self.without_addend(base, &mut offset);
        let FoldedTerm::Arithmetic(Operator::Add, left, right) = self.folded.terms[sum] else {
            return Address::at(sum, offset.costliest() as i32);
        };
        let left = self.without_addend(left, &mut offset);
        let right = self.without_addend(right, &mut offset);
        let (base, (index, shift)) = match (self.scaled(left), self.scaled(right)) {
            (_, Some(scaled)) => (left, scaled),
            (Some(scaled), None) => (right, scaled),
            (None, None) => (left, (right, 0)),
        };
        Address { base, index: Some(index), shift, offset: offset.costliest() as i32 }
    }

    /// Splits a term into another term and a shift to the left, if an address can do that shift.
    /// That may keep the other term in its register for longer.
    fn scaled(&self, id: TermId) -> Option<(TermId, u8)> {
        let FoldedTerm::Arithmetic(Operator::ShiftLeft, index, bits) = self.folded.terms[id] else {
            return None;
        };
        let bits = self.folded.terms[bits].constant()?;
        (bits <= 3 && self.folded.baked == Baked::Folded).then_some((index, bits as u8))
    }

    /// As [`address`](Self::address), but it needs only one register.
    fn address_without_index(&mut self, base: TermId, offset: i32) -> Address<TermId> {
        let mut offset = Interval::of(offset as u64);
        let base = self.without_addend(base, &mut offset);
        Address::at(base, offset.costliest() as i32)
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

/// The comparison as a question about the bits that two nodes share, if it is `x & y == 0`, or
/// `x & bit == bit`, or the opposite of either. That takes one instruction less.
fn as_bit_test(comparison: Comparison, nodes: &[Node]) -> Option<(Question, NodeId, NodeId)> {
    let Node::Arithmetic(Operator::And, value, mask) = nodes[usize::from(comparison.left)] else {
        return None;
    };
    let if_equal = match nodes[usize::from(comparison.right)] {
        Node::Constant(0) => Question::ShareNoBit,
        Node::Constant(bit) if bit.is_power_of_two() && comparison.right == mask => {
            Question::ShareABit
        }
        _ => return None,
    };
    match comparison.relation {
        Relation::Equal => Some((if_equal, value, mask)),
        Relation::NotEqual => Some((if_equal.inverted(), value, mask)),
        _ => None,
    }
}
