//! Branches to an [`Outcome`], and the code of each outcome.

use super::Emitter;
use crate::arch::handler::Inputs;
use crate::arch::outcome::Outcome;
use crate::arch::x86_64::encode::MachineOperand::{Memory, Register};
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, MachineOperand, Op, Reg};
use crate::stubs::action::Action;
use crate::stubs::plan::{Counter, Otherwise, SAMPLE_THRESHOLD};

impl Emitter<'_> {
    /// The address to branch to for `outcome`, if it needs no code of its own and is in reach.
    pub(super) fn direct_address(&self, outcome: Outcome) -> Option<u64> {
        outcome.address(self.miss).filter(|&address| self.is_near(address))
    }

    /// Where to branch for `outcome`. Any code that it needs is deferred until after the main path.
    pub(super) fn target(&mut self, outcome: Outcome) -> JumpTarget {
        match self.direct_address(outcome) {
            Some(address) => JumpTarget::Address(address),
            None => JumpTarget::Label(self.deferred.label(outcome, || self.asm.label())),
        }
    }

    /// Branches to `outcome` if `condition` holds.
    pub(super) fn branch(&mut self, condition: JumpCondition, outcome: Outcome) {
        let target = self.target(outcome);
        self.asm.jump_if(condition, target);
    }

    /// Emits the code of `outcome` here. Earlier branches to the same outcome land here too.
    pub(super) fn fall_into(&mut self, outcome: Outcome) {
        let mut field_base = self.field_base.take();
        if let Some(label) = self.deferred.take(outcome) {
            self.asm.bind(label);
            // Those branches may have something else in that register.
            field_base = None;
        }
        match outcome {
            Outcome::Action(action, counter) => {
                // A megamorphic stub has compared the threshold already. It must not miss here,
                // since its probe may have overwritten the origin.
                let is_bound = matches!(self.plan.otherwise, Otherwise::Action(_));
                if is_bound && counter == self.plan.remainder {
                    self.miss_if_sampling();
                }
                self.count(counter, self.work);
                let field_base = field_base.filter(|_| counter.is_none());
                self.handler(action.handler, Inputs { field_base, ..self.inputs(action) });
            }
            Outcome::Second(first) => self.switch_on_second_word(first),
            Outcome::Unguarded => self.unguarded_pair(),
            Outcome::Key(key) => {
                self.miss_if_sampling();
                self.asm.constant(self.work, key);
                self.asm.jump(JumpTarget::Label(self.with_key));
            }
            Outcome::Miss => self.leave_for(self.miss, self.work),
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

    /// Adds one to `counter`, if there is one. A far counter's address overwrites `via`.
    pub(super) fn count(&mut self, counter: Option<Counter>, via: Reg) {
        if let Some(counter) = counter {
            let counter = self.absolute(counter.get(), via);
            self.asm.increment(counter);
        }
    }

    /// Misses if the plan has a remainder, and that has reached its threshold. Overwrites `work`.
    pub(super) fn miss_if_sampling(&mut self) {
        let Some(remainder) = self.plan.remainder else { return };
        self.is_untagged = false;
        self.spill_origin();
        self.asm.constant(self.work, remainder.get());
        self.mov(Register(self.temp), Memory(self.work, 0));
        self.op(Op::Cmp, Register(self.temp), Memory(self.work, SAMPLE_THRESHOLD));
        self.restore_origin();
        self.branch(JumpCondition::ABOVE_OR_EQUAL, Outcome::Miss);
    }

    /// Ends the routine by going to `address`: a stub jumps there, and an inline slot calls it. A
    /// far address overwrites `via`.
    pub(super) fn leave_for(&mut self, address: u64, via: Reg) {
        if !self.is_near(address) {
            self.asm.constant(via, address);
            self.leave_through(Register(via));
        } else if self.is_slot_body() {
            self.asm.call(address);
        } else {
            self.asm.jump(JumpTarget::Address(address));
        }
    }

    /// As [`leave_for`](Self::leave_for), to the address that `operand` holds.
    pub(super) fn leave_through(&mut self, operand: MachineOperand) {
        if self.is_slot_body() {
            self.asm.call_through(operand);
        } else {
            self.asm.jump_through(operand);
        }
    }
}
