//! Encodes the instructions that the [handler compiler](crate::arch::handler) produces.

use super::Emitter;
use crate::arch::chain::as_i32;
use crate::arch::handler::{
    Address, Compiler, ConstantUse, Inputs, Instruction, OperandPlace, Operator, RegOrImm,
    Resources,
};
use crate::arch::x86_64::abi::{handed_over, origin_register, spill_offsets};
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register};
use crate::arch::x86_64::encode::{MachineOperand, Op, Reg};
use crate::stubs::action::Handler;
use crate::stubs::key::Width;
use crate::stubs::plan::{Layout, OperandSource};
use crate::stubs::program::{CheckedProgram, Size};

/// A handler compiler for the family's convention.
pub(super) fn compiler(layout: &Layout) -> Compiler {
    // The compiler prefers `work`, in which keys are computed, to the origin's register.
    let mut scratch = layout.registers.scratch.clone();
    scratch.swap(0, 1);
    let is_immediate = |purpose, value| match purpose {
        ConstantUse::Store(Size::Bits8 | Size::Bits32) => true,
        ConstantUse::Arithmetic(Operator::And) if value <= u32::MAX.into() => true,
        _ => as_i32(value).is_some(),
    };
    let spill_words = spill_offsets(layout.registers.spill_area).len() as u8;
    Compiler::new(Resources { scratch, spill_words, is_immediate })
}

/// Whether the family's convention has room for the values of `program`.
pub fn fits(layout: &Layout, program: &CheckedProgram) -> bool {
    compiler(layout).check(layout, program, handed_over(&layout.registers)).is_ok()
}

impl Emitter<'_> {
    /// Emits a handler's standalone code, which serves any operands.
    pub(super) fn standalone_handler(&mut self, program: &CheckedProgram, source: OperandSource) {
        let registers = &self.layout.registers;
        let inputs = match source {
            OperandSource::InRecord => {
                Inputs::new([OperandPlace::Record(origin_register(registers)); 3])
            }
            OperandSource::ByMiss => handed_over(registers),
        };
        self.asm.landing_pad();
        self.program(program, inputs);
    }

    /// Emits a handler as part of a stub.
    pub(super) fn handler(&mut self, id: Handler, inputs: Inputs) {
        self.program(self.layout.handlers.program(id), inputs);
    }

    fn program(&mut self, program: &CheckedProgram, inputs: Inputs) {
        for instruction in self.compiler.compile(self.layout, program, inputs).to_vec() {
            self.instruction(instruction);
        }
    }

    fn instruction(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Move { to, from: RegOrImm::Immediate(value) } => {
                self.asm.constant(to, value)
            }
            Instruction::Move { to, from } => self.mov(Register(to), operand(from)),
            Instruction::Arithmetic { operator, to, left, right } => {
                self.arithmetic(operator, to, left, right);
            }
            Instruction::Load { size, to, address } => match width(size) {
                Some(width) => self.asm.op(Op::Mov, width, Register(to), memory(address)),
                None => self.asm.load_byte(to, memory(address)),
            },
            Instruction::Store { size, address, value } => match width(size) {
                Some(width) => self.asm.op(Op::Mov, width, memory(address), operand(value)),
                None => self.asm.store_byte(memory(address), operand(value)),
            },
            Instruction::Spill { word, from } => self.mov(self.spill_word(word), Register(from)),
            Instruction::Reload { to, word } => self.mov(Register(to), self.spill_word(word)),
            // The processor keeps stores in order by itself.
            Instruction::OrderStores => {}
            Instruction::Jump(RegOrImm::Register(target)) => self.leave_through(Register(target)),
            Instruction::Jump(RegOrImm::Immediate(target)) => {
                let is_work_taken = self.layout.registers.data == self.work;
                self.leave_for(target, if is_work_taken { self.temp } else { self.work });
            }
            Instruction::Return if self.is_slot_body => {}
            Instruction::Return => self.asm.ret(),
        }
    }

    /// Emits `to = left operator right`, with instructions that overwrite their left operand.
    fn arithmetic(&mut self, operator: Operator, to: Reg, left: Reg, right: RegOrImm) {
        // Moving `left` to `to` must not overwrite `right`. Only commutative operators have a
        // register there, so the two can swap.
        let (left, right) = match right {
            RegOrImm::Register(right) if right == to => (right, RegOrImm::Register(left)),
            _ => (left, right),
        };
        let (op, width) = match (operator, right) {
            (Operator::Add, RegOrImm::Immediate(addend)) if to != left => {
                return self.op(Op::Lea, Register(to), Memory(left, addend as i32));
            }
            (Operator::And, RegOrImm::Immediate(0xffff_ffff)) => {
                return self.asm.op(Op::Mov, Width::Bits32, Register(to), Register(left));
            }
            (Operator::And, RegOrImm::Immediate(..0xffff_ffff)) => (Op::And, Width::Bits32),
            (Operator::And, _) => (Op::And, Width::Bits64),
            (Operator::Add, _) => (Op::Add, Width::Bits64),
            (Operator::ShiftLeft, _) => (Op::Shl, Width::Bits64),
            (Operator::ShiftRight, _) => (Op::Shr, Width::Bits64),
        };
        self.mov(Register(to), Register(left));
        self.asm.op(op, width, Register(to), operand(right));
    }

    /// The operand for the spill word with the index `word`.
    fn spill_word(&self, word: u8) -> MachineOperand {
        self.on_stack(spill_offsets(self.layout.registers.spill_area)[usize::from(word)])
    }
}

fn operand(input: RegOrImm) -> MachineOperand {
    match input {
        RegOrImm::Register(number) => Register(number),
        RegOrImm::Immediate(value) => Immediate(value as i32),
    }
}

fn memory(address: Address<Reg>) -> MachineOperand {
    let Address { base, index, offset } = address;
    match index {
        Some(index) => Indexed { base, index, scale: 1, offset },
        None => Memory(base, offset),
    }
}

/// The width of an ordinary `mov` of this size. A byte needs other instructions.
fn width(size: Size) -> Option<Width> {
    match size {
        Size::Bits8 => None,
        Size::Bits32 => Some(Width::Bits32),
        Size::Bits64 => Some(Width::Bits64),
    }
}
