//! Encodes the instructions that the [handler compiler](crate::arch::handler) produces.
//!
//! The compiler never gets [`JUMP`], so that is free for any constant that fits no immediate.

use super::Emitter;
use super::ordering::Dependency;
use crate::arch::aarch64::abi::{JUMP, ORIGIN, handed_over, spare};
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{Op, Reg, Transfer};
use crate::arch::handler::{
    Address, Compiler, ConstantUse, Inputs, Instruction, OperandPlace, Operator, RegOrImm,
    Resources,
};
use crate::stubs::action::Handler;
use crate::stubs::plan::{Layout, OperandSource};
use crate::stubs::program::{CheckedProgram, Size};

/// A handler compiler for the family's convention.
pub(super) fn compiler(layout: &Layout) -> Compiler {
    let scratch = spare(&layout.registers).chain([ORIGIN]).collect();
    // Arithmetic can build its constant in `JUMP`. A store may need that for its address, and so
    // has only the zero register.
    let is_immediate = |purpose, value| matches!(purpose, ConstantUse::Arithmetic(_)) || value == 0;
    Compiler::new(Resources { scratch, spill_words: 0, is_immediate })
}

/// Whether the family's convention has room for the values of `program`.
pub fn fits(layout: &Layout, program: &CheckedProgram) -> bool {
    compiler(layout).check(layout, program, handed_over(&layout.registers)).is_ok()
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
        let instructions = self.compiler.compile(self.layout, program, inputs).to_vec();
        self.emit_in_order(&instructions, dependency);
    }

    pub(super) fn instruction(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Move { to, from: RegOrImm::Immediate(value) } => {
                self.asm.constant(to, value)
            }
            Instruction::Move { to, from: RegOrImm::Register(from) } => self.asm.mov(to, from),
            Instruction::Arithmetic { operator, to, left, right } => {
                self.arithmetic(operator, to, left, right);
            }
            Instruction::Load { size, to, address } => {
                self.transfer(Transfer::Load, size, to, address)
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
            Instruction::Jump(RegOrImm::Immediate(target)) => self.leave_for(target),
            Instruction::Jump(RegOrImm::Register(target)) => {
                self.asm.mov(JUMP, target);
                self.leave_through_jump();
            }
            Instruction::Return if self.is_slot_body => {}
            Instruction::Return => self.asm.emit(instruction::RET),
        }
    }

    fn arithmetic(&mut self, operator: Operator, to: Reg, left: Reg, right: RegOrImm) {
        let op = if operator == Operator::Add { Op::Add } else { Op::And };
        match (operator, right) {
            (Operator::ShiftLeft, RegOrImm::Immediate(bits)) => {
                self.asm.emit(instruction::shift_left(to, left, bits as u8));
            }
            (Operator::ShiftRight, RegOrImm::Immediate(bits)) => {
                self.asm.emit(instruction::shift_right(to, left, bits as u8));
            }
            (_, RegOrImm::Immediate(value)) => self.asm.op(op, to, left, value, JUMP),
            (_, RegOrImm::Register(right)) => {
                self.asm.emit(instruction::registers(op, to, left, right, 0))
            }
        }
    }

    /// Emits a load or a store of the register `t`. No address can have both an index and an
    /// offset, so the offset is then added first.
    fn transfer(&mut self, way: Transfer, size: Size, t: Reg, address: Address<Reg>) {
        let Address { mut base, index, offset } = address;
        let Some(index) = index else {
            return self.asm.transfer(way, size, t, base, offset.into(), JUMP);
        };
        if offset != 0 {
            self.asm.op(Op::Add, JUMP, base, offset as u64, JUMP);
            base = JUMP;
        }
        self.asm.emit(instruction::transfer_indexed(way, size, t, base, index));
    }
}
