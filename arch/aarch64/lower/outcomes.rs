//! Branches to an [`Outcome`], and the code of each outcome.

use super::{Emitter, WORK};
use crate::arch::aarch64::abi::JUMP;
use crate::arch::aarch64::encode::{
    self, JumpCondition, JumpTarget, Op, Reg, Transfer, instruction,
};
use crate::arch::aarch64::site::{REACH, is_aligned};
use crate::arch::handler::Inputs;
use crate::arch::outcome::Outcome;
use crate::stubs::action::Action;
use crate::stubs::key::Width;
use crate::stubs::plan::{Counter, Otherwise, SAMPLE_THRESHOLD};
use crate::stubs::program::Size;

impl Emitter<'_> {
    /// The address to branch to for `outcome`, if it needs no code of its own, and a branch on
    /// `condition` reaches it from here.
    pub(super) fn direct_address(&self, condition: JumpCondition, outcome: Outcome) -> Option<u64> {
        outcome.address(self.miss).filter(|&address| self.reaches(Some(condition), address))
    }

    /// Branches to `outcome` if `condition` holds. Any code that the outcome needs is deferred
    /// until after the main path.
    pub(super) fn branch(&mut self, condition: JumpCondition, outcome: Outcome) {
        let target = match self.direct_address(condition, outcome) {
            Some(address) => JumpTarget::Address(address),
            None => JumpTarget::Label(self.deferred.label(outcome, || self.asm.label())),
        };
        self.asm.jump_if(condition, target);
    }

    /// Emits the code of `outcome` here. Earlier branches to the same outcome land here too.
    pub(super) fn fall_into(&mut self, outcome: Outcome) {
        if let Some(label) = self.deferred.take(outcome) {
            self.asm.bind(label);
        }
        match outcome {
            Outcome::Miss => self.leave_for(self.miss),
            Outcome::Key(key) => {
                self.miss_if_sampling();
                self.asm.constant(WORK, key);
                self.asm.jump(JumpTarget::Label(self.with_key));
            }
            Outcome::Action(action, counter) => {
                // A megamorphic stub has compared the threshold already, before its probes.
                let is_bound = matches!(self.plan.otherwise, Otherwise::Action(_));
                if is_bound && counter == self.plan.remainder {
                    self.miss_if_sampling();
                }
                self.count(counter);
                self.handler(action.handler, self.inputs(action), self.dependency_after_guard());
            }
            Outcome::Second(first) => self.switch_on_second_word(first),
            Outcome::Unguarded => self.unguarded_pair(),
        }
    }

    /// The inputs of a handler that has the operands of `action` baked in, or is being measured.
    fn inputs(&self, action: Action) -> Inputs {
        match self.choices {
            None => Inputs::of(action),
            Some(choices) => Inputs::up_to(action, choices),
        }
    }

    /// Emits each outcome that has been branched to and has no code yet.
    pub(super) fn emit_deferred(&mut self) {
        while let Some(outcome) = self.deferred.first() {
            self.fall_into(outcome);
        }
    }

    /// Adds one to `counter`, if there is one. Overwrites `temp` and `temp3`.
    pub(super) fn count(&mut self, counter: Option<Counter>) {
        if let Some(counter) = counter {
            let address = self.temp;
            let count = self.temp3;
            self.asm.constant(address, counter.get());
            self.asm.load(Width::Bits64, count, address, 0, count);
            self.asm.op(Op::Add, count, count, 1, address);
            self.asm.transfer(Transfer::Store, Size::Bits64, count, address, 0, count);
        }
    }

    /// Misses if the plan has a remainder, and that has reached its threshold. Overwrites `temp`
    /// and `temp3`.
    pub(super) fn miss_if_sampling(&mut self) {
        let Some(remainder) = self.plan.remainder else { return };
        let threshold = self.temp;
        let count = self.temp3;
        self.asm.constant(threshold, remainder.get());
        self.asm.load(Width::Bits64, count, threshold, 0, count);
        self.asm.load(Width::Bits64, threshold, threshold, SAMPLE_THRESHOLD.into(), threshold);
        self.asm.emit(instruction::registers(Op::Subs, instruction::ZERO, count, threshold, 0));
        self.branch(JumpCondition::HIGHER_OR_SAME, Outcome::Miss);
    }

    /// Ends the routine by going to `address`: a stub jumps there, and an inline slot calls it. An
    /// address that is out of reach is first built in [`JUMP`].
    pub(super) fn leave_for(&mut self, address: u64) {
        if !self.is_slot_body() {
            self.jump_by(JUMP, address);
        } else if self.distance(address).unsigned_abs() <= REACH && is_aligned(address) {
            self.asm.call(address);
        } else {
            self.asm.constant(JUMP, address);
            self.leave_through_jump();
        }
    }

    /// As [`leave_for`](Self::leave_for), to the address in [`JUMP`].
    pub(super) fn leave_through_jump(&mut self) {
        if self.is_slot_body() {
            self.asm.emit(instruction::call_through(JUMP));
        } else {
            self.asm.emit(instruction::jump_through(JUMP));
        }
    }

    /// Jumps to `address`. One that is out of reach is first built in `via`.
    pub(super) fn jump_by(&mut self, via: Reg, address: u64) {
        if self.reaches(None, address) {
            self.asm.jump(JumpTarget::Address(address));
        } else {
            self.asm.constant(via, address);
            self.asm.emit(instruction::jump_through(via));
        }
    }

    /// Whether a branch from here, with or without a condition, reaches `address`.
    fn reaches(&self, condition: Option<JumpCondition>, address: u64) -> bool {
        encode::branch(condition, self.distance(address)).is_some()
    }
}
