//! Encodes the instructions that the [handler compiler](crate::arch::handler) produces.

use super::Emitter;
use crate::arch::chain::as_i32;
use crate::arch::handler::{
    Address, Compiler, ConstantUse, Destination, Inputs, Instruction, OperandPlace, Placement,
    Question, RegOrImm, RegOrMem, Resources, Unfit, label_count,
};
use crate::arch::x86_64::abi::{handed_over, origin_register, spill_offsets};
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register};
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, Label, MachineOperand, Op, Reg};
use crate::stubs::action::Handler;
use crate::stubs::key::Width;
use crate::stubs::operator::{Operator, Relation};
use crate::stubs::plan::{Layout, OperandSource};
use crate::stubs::program::{CheckedProgram, Size};

/// A handler compiler for the family's convention.
pub(super) fn compiler(layout: &Layout) -> Compiler {
    // The compiler prefers `work`, in which keys are computed, to the origin's register.
    let mut scratch = layout.registers.scratch.clone();
    scratch.swap(0, 1);
    let is_immediate = |purpose, value| match purpose {
        ConstantUse::Store(Size::Bits8 | Size::Bits16 | Size::Bits32) => true,
        ConstantUse::Arithmetic(Operator::And) if value <= u32::MAX.into() => true,
        _ => as_i32(value).is_some(),
    };
    let spill_words = spill_offsets(layout.registers.spill_area).len() as u8;
    Compiler::new(Resources { scratch, spill_words, is_immediate, can_test_memory: true })
}

/// Checks that `program` can be compiled for this placement, with the registers of `layout`.
pub fn check(layout: &Layout, program: &CheckedProgram, placement: Placement) -> Result<(), Unfit> {
    compiler(layout).check(layout, program, handed_over(&layout.registers), placement)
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
        let placement = if self.is_slot_body() { Placement::Slot } else { Placement::Stub };
        let instructions = self.compiler.compile(self.layout, program, inputs, placement).to_vec();
        let labels = Vec::from_iter((0..label_count(&instructions)).map(|_| self.asm.label()));
        for instruction in instructions {
            self.instruction(instruction, &labels);
        }
    }

    /// Emits one instruction. `labels` has the assembler's label for each of the handler's.
    fn instruction(&mut self, instruction: Instruction, labels: &[Label]) {
        match instruction {
            Instruction::Move { to, from: RegOrImm::Immediate(value) } => {
                self.asm.constant(to, value)
            }
            Instruction::Move { to, from } => self.mov(Register(to), operand(from)),
            Instruction::Arithmetic { operator, to, left, right } => {
                self.arithmetic(operator, to, left, right);
            }
            Instruction::Load { size, extension, to, address } => {
                self.asm.load(size, extension, to, memory(address));
            }
            Instruction::Store { size, address, value } => {
                self.asm.store(size, memory(address), operand(value));
            }
            Instruction::Spill { word, from } => self.mov(self.spill_word(word), Register(from)),
            Instruction::Reload { to, word } => self.mov(Register(to), self.spill_word(word)),
            // The processor keeps stores in order by itself.
            Instruction::OrderStores => {}
            Instruction::Branch { question, left, right, to } => {
                let condition = self.ask(question, left, right);
                let target = match to {
                    Destination::Label(number) => JumpTarget::Label(labels[number]),
                    Destination::Fallback => self.fallback.expect("an inline slot"),
                };
                self.asm.jump_if(condition, target);
            }
            Instruction::Label(number) => self.asm.bind(labels[number]),
            Instruction::Jump(RegOrImm::Register(target)) => self.leave_through(Register(target)),
            Instruction::Jump(RegOrImm::Immediate(target)) => {
                let is_work_taken = self.layout.registers.data == self.work;
                self.leave_for(target, if is_work_taken { self.temp } else { self.work });
            }
            Instruction::Return if self.is_slot_body() => {}
            Instruction::Return => self.asm.ret(),
        }
    }

    /// Emits `to = left operator right`, with instructions that overwrite their left operand.
    fn arithmetic(&mut self, operator: Operator, to: Reg, left: Reg, right: RegOrImm) {
        // Moving `left` to `to` must not overwrite `right`. No shift has a register there, so the
        // two can swap, but for a subtraction.
        let (left, right) = match right {
            RegOrImm::Register(right) if right == to && operator == Operator::Subtract => {
                self.op(Op::Sub, Register(to), Register(left));
                return self.asm.negate(to);
            }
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
            (Operator::Subtract, _) => (Op::Sub, Width::Bits64),
            (Operator::Or, _) => (Op::Or, Width::Bits64),
            (Operator::Xor, _) => (Op::Xor, Width::Bits64),
            (Operator::ShiftLeft, _) => (Op::Shl, Width::Bits64),
            (Operator::ShiftRight, _) => (Op::Shr, Width::Bits64),
            (Operator::ShiftRightSigned, _) => (Op::Sar, Width::Bits64),
        };
        self.mov(Register(to), Register(left));
        self.asm.op(op, width, Register(to), operand(right));
    }

    /// Sets the flags, and returns the condition under which the answer to `question` is yes.
    fn ask(&mut self, question: Question, left: RegOrMem, right: RegOrImm) -> JumpCondition {
        let op = if let Question::Compare(_) = question { Op::Cmp } else { Op::Test };
        match (left, right) {
            (RegOrMem::Register(left), RegOrImm::Immediate(mask @ ..=0xff)) if op == Op::Test => {
                self.asm.test_low_byte(left, mask as u8);
            }
            (RegOrMem::Register(left), _) => self.op(op, Register(left), operand(right)),
            (RegOrMem::Memory(Size::Bits8, address), RegOrImm::Immediate(value)) => {
                self.asm.op_on_byte(op, memory(address), value as u8);
            }
            (RegOrMem::Memory(size, address), _) => {
                let width = if size == Size::Bits32 { Width::Bits32 } else { Width::Bits64 };
                self.asm.op(op, width, memory(address), operand(right));
            }
        }
        match question {
            Question::Compare(Relation::Equal) | Question::ShareNoBit => JumpCondition::EQUAL,
            Question::Compare(Relation::NotEqual) | Question::ShareABit => JumpCondition::NOT_EQUAL,
            Question::Compare(Relation::Below) => JumpCondition::BELOW,
            Question::Compare(Relation::AtLeast) => JumpCondition::ABOVE_OR_EQUAL,
            Question::Compare(Relation::Above) => JumpCondition::ABOVE,
            Question::Compare(Relation::AtMost) => JumpCondition::BELOW_OR_EQUAL,
        }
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
    let Address { base, index, shift, offset } = address;
    match index {
        Some(index) => Indexed { base, index, scale: 1 << shift, offset },
        None => Memory(base, offset),
    }
}
