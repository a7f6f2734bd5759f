//! Encodes the instructions that the [handler compiler](crate::arch::handler) produces.
//!
//! The compiler never gets [`JUMP`], so that is free for any constant that fits no immediate.

use super::Emitter;
use super::ordering::Dependency;
use crate::arch::aarch64::abi::{JUMP, ORIGIN, for_handlers, handed_over};
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{JumpCondition, JumpTarget, Label, Op, Reg, Transfer};
use crate::arch::handler::{
    Address, Compiler, ConstantUse, Destination, Inputs, Instruction, OperandPlace, Placement,
    Question, RegOrImm, RegOrMem, Resources, Unfit, label_count,
};
use crate::stubs::action::Handler;
use crate::stubs::operator::{Operator, Relation};
use crate::stubs::plan::{Layout, OperandSource};
use crate::stubs::program::{CheckedProgram, Extension, Size};

/// A handler compiler for the family's convention.
pub(super) fn compiler(layout: &Layout) -> Compiler {
    let scratch = for_handlers(&layout.registers).collect();
    // Arithmetic and tests can build their constant in `JUMP`. A store may need that for its
    // address, and so has only the zero register.
    let is_immediate = |purpose, value| !matches!(purpose, ConstantUse::Store(_)) || value == 0;
    Compiler::new(Resources { scratch, spill_words: 0, is_immediate, can_test_memory: false })
}

/// Checks that `program` can be compiled for this placement, with the registers of `layout`.
pub fn check(layout: &Layout, program: &CheckedProgram, placement: Placement) -> Result<(), Unfit> {
    compiler(layout).check(layout, program, handed_over(&layout.registers), placement)
}

impl Emitter<'_> {
    /// Emits a handler's standalone code, which serves any operands.
    pub(super) fn standalone_handler(&mut self, program: &CheckedProgram, source: OperandSource) {
        self.asm.emit(instruction::LANDING_PAD);
        match source {
            OperandSource::InRecord => {
                let inputs = Inputs::new([OperandPlace::Record(ORIGIN); 3]);
                self.program(program, inputs, self.dependency_through_table(ORIGIN));
            }
            // The trampoline has just made a barrier.
            OperandSource::ByMiss => {
                self.program(program, handed_over(&self.layout.registers), Dependency::NotNeeded);
            }
        }
    }

    /// Emits a handler as part of a stub.
    pub(super) fn handler(&mut self, id: Handler, inputs: Inputs, dependency: Dependency) {
        self.program(self.layout.handlers.program(id), inputs, dependency);
    }

    fn program(&mut self, program: &CheckedProgram, inputs: Inputs, dependency: Dependency) {
        let placement = if self.is_slot_body() { Placement::Slot } else { Placement::Stub };
        let instructions = self.compiler.compile(self.layout, program, inputs, placement).to_vec();
        let labels = Vec::from_iter((0..label_count(&instructions)).map(|_| self.asm.label()));
        self.emit_in_order(&instructions, dependency, &labels);
    }

    /// Emits one instruction. `labels` has the assembler's label for each of the handler's.
    pub(super) fn instruction(&mut self, instruction: Instruction, labels: &[Label]) {
        match instruction {
            Instruction::Move { to, from: RegOrImm::Immediate(value) } => {
                self.asm.constant(to, value)
            }
            Instruction::Move { to, from: RegOrImm::Register(from) } => self.asm.mov(to, from),
            Instruction::Arithmetic { operator, to, left, right } => {
                self.arithmetic(operator, to, left, right);
            }
            Instruction::Load { size, extension, to, address } => {
                let way = match extension {
                    Extension::Zero => Transfer::Load,
                    Extension::Sign => Transfer::LoadSigned,
                };
                self.transfer(way, size, to, address);
            }
            Instruction::Store { size, address, value } => {
                let from = if let RegOrImm::Register(from) = value { from } else { ZERO };
                self.transfer(Transfer::Store, size, from, address);
            }
            Instruction::Spill { .. } | Instruction::Reload { .. } => {
                unreachable!("this backend has no spill words")
            }
            // A store-release would do, but it must be aligned.
            Instruction::OrderStores => self.asm.emit(instruction::ORDER_STORES),
            Instruction::Branch { question, left, right, to } => {
                let RegOrMem::Register(left) = left else {
                    unreachable!("this backend cannot test memory")
                };
                let condition = self.ask(question, left, right);
                let target = match to {
                    Destination::Label(number) => JumpTarget::Label(labels[number]),
                    Destination::Fallback => self.fallback.expect("an inline slot"),
                };
                self.asm.jump_if(condition, target);
            }
            Instruction::Label(number) => self.asm.bind(labels[number]),
            Instruction::Jump(RegOrImm::Immediate(target)) => self.leave_for(target),
            Instruction::Jump(RegOrImm::Register(target)) => {
                self.asm.mov(JUMP, target);
                self.leave_through_jump();
            }
            Instruction::Return if self.is_slot_body() => {}
            Instruction::Return => self.asm.emit(instruction::RET),
        }
    }

    fn arithmetic(&mut self, operator: Operator, to: Reg, left: Reg, right: RegOrImm) {
        let shift = |encode: fn(Reg, Reg, u8) -> u32| match right {
            RegOrImm::Immediate(bits) => encode(to, left, bits as u8),
            RegOrImm::Register(_) => unreachable!("a shift is by an immediate"),
        };
        match operator {
            Operator::Add => self.op(Op::Add, to, left, right),
            Operator::Subtract => self.op(Op::Sub, to, left, right),
            Operator::And => self.op(Op::And, to, left, right),
            Operator::Or => self.op(Op::Orr, to, left, right),
            Operator::Xor => self.op(Op::Eor, to, left, right),
            Operator::ShiftLeft => self.asm.emit(shift(instruction::shift_left)),
            Operator::ShiftRight => self.asm.emit(shift(instruction::shift_right)),
            Operator::ShiftRightSigned => self.asm.emit(shift(instruction::shift_right_signed)),
        }
    }

    /// Emits `to = left op right`.
    fn op(&mut self, op: Op, to: Reg, left: Reg, right: RegOrImm) {
        match right {
            RegOrImm::Immediate(value) => self.asm.op(op, to, left, value, JUMP),
            RegOrImm::Register(right) => {
                self.asm.emit(instruction::registers(op, to, left, right, 0));
            }
        }
    }

    /// Sets the flags, and returns the condition under which the answer to `question` is yes.
    fn ask(&mut self, question: Question, left: Reg, right: RegOrImm) -> JumpCondition {
        let op = if let Question::Compare(_) = question { Op::Subs } else { Op::Ands };
        self.op(op, ZERO, left, right);
        match question {
            Question::Compare(Relation::Equal) | Question::ShareNoBit => JumpCondition::EQUAL,
            Question::Compare(Relation::NotEqual) | Question::ShareABit => JumpCondition::NOT_EQUAL,
            Question::Compare(Relation::Below) => JumpCondition::LOWER,
            Question::Compare(Relation::AtLeast) => JumpCondition::HIGHER_OR_SAME,
            Question::Compare(Relation::Above) => JumpCondition::HIGHER,
            Question::Compare(Relation::AtMost) => JumpCondition::LOWER_OR_SAME,
        }
    }

    /// Emits a load or a store of the register `t`. No address can have both an index and an
    /// offset, so the offset is then added first. So is an index that is shifted, unless it counts
    /// units of `size`.
    fn transfer(&mut self, way: Transfer, size: Size, t: Reg, address: Address<Reg>) {
        let Address { mut base, index, shift, offset } = address;
        let Some(index) = index else {
            return self.asm.transfer(way, size, t, base, offset.into(), JUMP);
        };
        if offset != 0 {
            self.asm.op(Op::Add, JUMP, base, offset as u64, JUMP);
            base = JUMP;
        }
        if shift == 0 {
            self.asm.emit(instruction::transfer_indexed(way, size, t, base, index));
        } else if 1 << shift == size.bytes() {
            self.asm.emit(instruction::transfer_scaled(way, size, t, base, index));
        } else {
            self.asm.emit(instruction::registers(Op::Add, JUMP, base, index, shift));
            self.asm.transfer(way, size, t, JUMP, 0, JUMP);
        }
    }
}
