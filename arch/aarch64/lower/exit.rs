//! The ways out of a stub.

use super::{Emitter, FIRST};
use crate::arch::aarch64::abi::JUMP;
use crate::arch::aarch64::encode::{self, Condition, Op, Reg, Target, instruction};
use crate::arch::chain::Outcome;
use crate::stubs::action::Exit;
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// The address of `outcome`, if a conditional branch from here alone can carry it out.
    pub(super) fn direct(&self, condition: Condition, outcome: Outcome) -> Option<u64> {
        outcome.address(self.miss).filter(|&address| self.reaches(Some(condition), address))
    }

    pub(super) fn branch(&mut self, condition: Condition, outcome: Outcome) {
        let target = match self.direct(condition, outcome) {
            Some(address) => Target::Address(address),
            None => Target::Label(self.deferred.label(outcome, || self.asm.label())),
        };
        self.asm.jump_if(condition, target);
    }

    /// Emits `outcome` here, where earlier branches to it then land too.
    pub(super) fn fall_into(&mut self, outcome: Outcome) {
        if let Some(label) = self.deferred.take(outcome) {
            self.asm.bind(label);
        }
        match outcome {
            Outcome::Miss => self.jump(self.miss),
            Outcome::Key(key) => {
                self.asm.constant(FIRST, key);
                self.asm.jump(Target::Label(self.keyed));
            }
            Outcome::Exit(exit, counter) => {
                self.count(counter);
                self.exit(exit);
            }
        }
    }

    pub(super) fn emit_deferred(&mut self) {
        while let Some(outcome) = self.deferred.first() {
            self.fall_into(outcome);
        }
    }

    /// Changes `second` and `fourth`.
    pub(super) fn count(&mut self, counter: Option<Counter>) {
        if let Some(counter) = counter {
            let (address, count) = (self.second, self.fourth);
            self.asm.constant(address, counter.get());
            self.asm.load(Width::Bits64, count, address, 0, count);
            self.asm.op(Op::Add, count, count, 1, address);
            self.asm.emit(instruction::store(count, address));
        }
    }

    fn exit(&mut self, exit: Exit) {
        let registers = &self.layout.registers;
        match exit {
            Exit::Call { code } => return self.jump(code),
            Exit::CallWithData { code, data } => {
                self.asm.constant(registers.data, data);
                return self.jump(code);
            }
            Exit::Constant { value } => self.asm.constant(registers.result, value),
            Exit::Field { width, offset } => {
                let field = self.field_base().plus(offset);
                self.load(width, registers.result, field);
            }
        }
        self.asm.emit(instruction::RET);
    }

    pub(super) fn return_field_at(&mut self, width: Width, base: Reg, index: Reg) {
        self.asm.emit(instruction::load_indexed(width, self.layout.registers.result, base, index));
        self.asm.emit(instruction::RET);
    }

    pub(super) fn jump(&mut self, address: u64) {
        if self.reaches(None, address) {
            self.asm.jump(Target::Address(address));
        } else {
            self.asm.constant(JUMP, address);
            self.asm.emit(instruction::jump_through(JUMP));
        }
    }

    fn reaches(&self, condition: Option<Condition>, address: u64) -> bool {
        encode::branch(condition, self.distance(address)).is_some()
    }
}
