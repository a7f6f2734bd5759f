//! The ways out of a stub.

use super::Emitter;
use super::key::Sum;
use crate::arch::chain::Outcome;
use crate::arch::x86_64::encode::Operand::{Indexed, Register};
use crate::arch::x86_64::encode::{Condition, Op, Operand, Reg, Target};
use crate::stubs::action::Exit;
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// The address of `outcome`, if a branch alone can carry it out.
    pub(super) fn direct(&self, outcome: Outcome) -> Option<u64> {
        outcome.address(self.miss).filter(|&address| self.is_near(address))
    }

    pub(super) fn target(&mut self, outcome: Outcome) -> Target {
        match self.direct(outcome) {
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
        if let Some(label) = self.deferred.take(outcome) {
            self.asm.bind(label);
        }
        match outcome {
            Outcome::Exit(exit, counter) => {
                self.count(counter, self.first);
                self.exit(exit);
            }
            Outcome::Key(key) => {
                self.asm.constant(self.first, key);
                self.asm.jump(Target::Label(self.keyed));
            }
            Outcome::Miss => self.jump(self.miss, self.first),
        }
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

    fn exit(&mut self, exit: Exit) {
        let registers = &self.layout.registers;
        match exit {
            Exit::Call { code } => self.jump(code, self.first),
            Exit::CallWithData { code, data } => {
                self.asm.constant(registers.data, data);
                self.jump(
                    code,
                    if registers.data == self.first { self.second } else { self.first },
                );
            }
            Exit::Constant { value } => {
                self.asm.constant(registers.result, value);
                self.asm.ret();
            }
            Exit::Field { width, offset } => {
                let base = self.field_base();
                let field = self.memory(base, offset.into());
                self.return_field(width, field);
            }
        }
    }

    pub(super) fn return_field_at(&mut self, width: Width, base: Sum, index: Reg) {
        self.return_field(width, Indexed { base: base.base, index, scale: 1, offset: base.offset });
    }

    pub(super) fn return_field(&mut self, width: Width, field: Operand) {
        self.asm.op(Op::Mov, width, Register(self.layout.registers.result), field);
        self.asm.ret();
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
