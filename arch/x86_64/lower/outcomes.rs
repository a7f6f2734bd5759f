//! The ways out of a stub.

use super::Emitter;
use crate::arch::handler::Inputs;
use crate::arch::outcome::Outcome;
use crate::arch::x86_64::encode::MachineOperand::Register;
use crate::arch::x86_64::encode::{Condition, Reg, Target};
use crate::stubs::action::Action;
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// The address of `outcome`, if a branch alone can carry it out.
    pub(super) fn direct_address(&self, outcome: Outcome) -> Option<u64> {
        outcome.address(self.miss).filter(|&address| self.is_near(address))
    }

    pub(super) fn target(&mut self, outcome: Outcome) -> Target {
        match self.direct_address(outcome) {
            Some(address) => Target::Address(address),
            None => Target::Label(self.deferred.label(outcome, || self.asm.label())),
        }
    }

    pub(super) fn branch(&mut self, condition: Condition, outcome: Outcome) {
        let target = self.target(outcome);
        self.asm.jump_if(condition, target);
    }

    /// Emits `outcome` here, where earlier branches to it then land too.
    pub(super) fn fall_into(&mut self, outcome: Outcome) {
        let mut has_field_base = std::mem::take(&mut self.has_field_base);
        if let Some(label) = self.deferred.take(outcome) {
            self.asm.bind(label);
            has_field_base = false;
        }
        match outcome {
            Outcome::Action(action, counter) => {
                self.count(counter, self.work);
                let field_base = (has_field_base && counter.is_none()).then_some(self.work);
                self.handler(action.handler, Inputs { field_base, ..self.inputs(action) });
            }
            Outcome::Second(first) => self.switch_on_second_word(first),
            Outcome::Unguarded => self.unguarded_pair(),
            Outcome::Key(key) => {
                self.asm.constant(self.work, key);
                self.asm.jump(Target::Label(self.with_key));
            }
            Outcome::Miss => self.jump(self.miss, self.work),
        }
    }

    fn inputs(&self, action: Action) -> Inputs {
        self.choices.map_or(Inputs::of(action), |choices| Inputs::up_to(action, choices))
    }

    pub(super) fn emit_deferred(&mut self) {
        while let Some(outcome) = self.deferred.first() {
            self.fall_into(outcome);
        }
    }

    pub(super) fn count(&mut self, counter: Option<Counter>, via: Reg) {
        if let Some(counter) = counter {
            let counter = self.absolute(counter.get(), via);
            self.asm.increment(counter);
        }
    }

    pub(super) fn jump(&mut self, address: u64, via: Reg) {
        if self.is_near(address) {
            self.asm.jump(Target::Address(address));
        } else {
            self.asm.constant(via, address);
            self.asm.jump_through(Register(via));
        }
    }
}
