//! The part of the handler compiler's second pass that emits exits.
//!
//! The path that takes no exit is one straight line, and the finishes of the exits follow it. For
//! `exit_if(a, x).exit_if(b.and(c), y)`:
//!
//! ```text
//!         branch to 0 if a
//!         branch to 1 unless b
//!         branch to 2 if c
//! 1:      the program's own finish
//! 0:      the finish of x
//! 2:      the finish of y
//! ```
//!
//! Paths join at label 1, and each term must be in one place there. So the code for `c` may use
//! only the places that nothing after the exit needs, and what it computes is then forgotten.

use super::allocate::Pass;
use super::folded::{Baked, FoldedComparison, FoldedExit, FoldedTerm, TermId};
use super::places::Location;
use super::{Address, ConstantUse, Destination, Instruction, Question, RegOrImm, RegOrMem, Unfit};
use crate::arch::interval::Interval;
use crate::stubs::program::{Extension, Size};

/// The labels of a handler, and the finishes of its exits, until the main path is complete.
#[derive(Default)]
pub struct ExitCode {
    labels: usize,
    /// The instructions of each finish, after its label.
    finishes: Vec<(usize, Vec<Instruction>)>,
}

impl ExitCode {
    fn new_label(&mut self) -> usize {
        self.labels += 1;
        self.labels - 1
    }

    /// The label of a finish with these instructions. Exits that finish alike share one, unless
    /// the operands are opaque: whether two finishes are alike may depend on their values.
    fn label_of(&mut self, instructions: Vec<Instruction>, baked: Baked) -> usize {
        let alike = self.finishes.iter().find(|(_, known)| *known == instructions);
        if let (Some(&(label, _)), Baked::Folded) = (alike, baked) {
            return label;
        }
        let label = self.new_label();
        self.finishes.push((label, instructions));
        label
    }

    pub fn append_to(self, instructions: &mut Vec<Instruction>) {
        for (label, finish) in self.finishes {
            instructions.push(Instruction::Label(label));
            instructions.extend(finish);
        }
    }
}

/// A comparison whose operands are in place, and which has yet to be branched on.
#[derive(Clone, Copy)]
struct ReadyComparison {
    question: Question,
    left: RegOrMem,
    right: RegOrImm,
}

impl ReadyComparison {
    fn branch_if_it_holds(self, to: Destination) -> Instruction {
        Instruction::Branch { question: self.question, left: self.left, right: self.right, to }
    }

    fn branch_if_it_fails(self, to: Destination) -> Instruction {
        ReadyComparison { question: self.question.inverted(), ..self }.branch_if_it_holds(to)
    }
}

impl Pass<'_> {
    /// Emits the tests of `exit`, and sets its finish aside.
    pub fn exit(&mut self, exit: &FoldedExit) -> Result<(), Unfit> {
        let first = self.prepare(exit.comparisons[0])?;
        if exit.comparisons.len() > 1 {
            return self.exit_with_later_comparisons(exit, first);
        }
        let to = self.destination_of(exit)?;
        self.instructions.push(first.branch_if_it_holds(to));
        self.places.cross_off(exit.inputs_after(1));
        Ok(())
    }

    /// Emits the rest of an exit that has comparisons after the `first`. Those cannot spill a term
    /// that is needed after the exit. So if they lack a register, one is spilled before the first
    /// branch, and they are tried again.
    fn exit_with_later_comparisons(
        &mut self,
        exit: &FoldedExit,
        first: ReadyComparison,
    ) -> Result<(), Unfit> {
        let not_taken = self.exit_code.new_label();
        loop {
            let start = self.instructions.len();
            let before = self.places.clone();
            let mut after = before.clone();
            after.cross_off(exit.inputs_after(1));

            self.places = before.branch(exit.inputs_after(1), Some(&after));
            if self.later_comparisons(exit, first, Destination::Label(not_taken)).is_ok() {
                self.instructions.push(Instruction::Label(not_taken));
                self.places = after;
                return Ok(());
            }

            self.instructions.truncate(start);
            self.places = before;
            self.held = 0;
            let mut scratch = self.resources.scratch.iter().copied();
            let kept = scratch.find(|&register| !after.is_free(Location::Register(register)));
            self.spill(kept.ok_or(Unfit::NoRoom)?)?;
        }
    }

    fn later_comparisons(
        &mut self,
        exit: &FoldedExit,
        first: ReadyComparison,
        not_taken: Destination,
    ) -> Result<(), Unfit> {
        let mut latest = first;
        for &comparison in &exit.comparisons[1..] {
            self.instructions.push(latest.branch_if_it_fails(not_taken));
            latest = self.prepare(comparison)?;
        }
        let to = self.destination_of(exit)?;
        self.instructions.push(latest.branch_if_it_holds(to));
        Ok(())
    }

    /// Where to branch from here to take `exit`. Its finish starts with the terms where they are
    /// now.
    fn destination_of(&mut self, exit: &FoldedExit) -> Result<Destination, Unfit> {
        let Some(finish) = &exit.finish else { return Ok(Destination::Fallback) };
        let mut instructions = Vec::new();
        let mut branch = Pass {
            folded: self.folded,
            resources: self.resources,
            guesses: self.guesses,
            instructions: &mut instructions,
            places: self.places.branch(finish.inputs(), None),
            held: 0,
            exit_code: ExitCode::default(),
        };
        branch.finish(finish)?;
        Ok(Destination::Label(self.exit_code.label_of(instructions, self.folded.baked)))
    }

    /// Puts the operands of `comparison` in place.
    fn prepare(&mut self, comparison: FoldedComparison) -> Result<ReadyComparison, Unfit> {
        for way_round in [comparison, comparison.swapped()] {
            if let Some(ready) = self.prepare_in_memory(way_round)? {
                return Ok(ready);
            }
        }
        let FoldedComparison { question, left, right } = comparison;
        self.compute(left)?;
        self.compute(right)?;
        let left = RegOrMem::Register(self.fetch(left)?);
        let right = self.register_or_immediate(right, ConstantUse::Test)?;
        self.release(comparison.inputs());
        Ok(ReadyComparison { question, left, right })
    }

    /// As [`prepare`](Self::prepare), if the left term is a load that the branch can make itself.
    fn prepare_in_memory(
        &mut self,
        comparison: FoldedComparison,
    ) -> Result<Option<ReadyComparison>, Unfit> {
        let FoldedComparison { question, left, right } = comparison;
        let Some((size, address)) = self.testable_load(left) else { return Ok(None) };
        let narrow_right = match (size, self.folded.terms[right]) {
            (Size::Bits64, _) => None,
            (Size::Bits8 | Size::Bits32, FoldedTerm::Constant(constant)) => {
                let narrow = self.guesses.within(constant, Interval::up_to(size.largest()));
                let Some(narrow) = narrow else { return Ok(None) };
                Some(RegOrImm::Immediate(narrow.costliest()))
            }
            _ => return Ok(None),
        };

        for id in self.folded.terms[left].inputs().chain([right]) {
            self.compute(id)?;
        }
        let left = RegOrMem::Memory(size, self.fetch_address(address)?);
        let right = match narrow_right {
            Some(immediate) => immediate,
            None => self.register_or_immediate(right, ConstantUse::Test)?,
        };
        self.release(comparison.inputs());
        Ok(Some(ReadyComparison { question, left, right }))
    }

    /// The size and the address of a term, if it is a load that only this comparison needs, and
    /// there are registers enough for its address and for the other operand.
    fn testable_load(&self, id: TermId) -> Option<(Size, Address<TermId>)> {
        let FoldedTerm::Load(size, Extension::Zero, address) = self.folded.terms[id] else {
            return None;
        };
        let has_registers = address.index.is_none() || self.resources.scratch.len() > 2;
        let is_testable = self.resources.can_test_memory && has_registers;
        (is_testable && self.places.is_wanted_once(id)).then_some((size, address))
    }
}
