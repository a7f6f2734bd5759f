//! Handlers, one instruction at a time.

use super::Emitter;
use crate::arch::chain::small;
use crate::arch::handler::{
    Address, Compiler, Input, Inputs, Instruction, Operator, Resources, Source, Use,
};
use crate::arch::x86_64::abi::{RSP, handed_over, origin_register, parking_places};
use crate::arch::x86_64::encode::Operand::{Immediate, Indexed, Memory, Register};
use crate::arch::x86_64::encode::{Op, Operand, Reg};
use crate::stubs::action::Handler;
use crate::stubs::key::Width;
use crate::stubs::plan::{Layout, OperandSource};
use crate::stubs::program::{CheckedProgram, Size};

pub(super) fn compiler(layout: &Layout) -> Compiler {
    // Keys are computed in the second, so starting there keeps the origin's register for last.
    let mut scratch = layout.registers.scratch.clone();
    scratch.swap(0, 1);
    let is_immediate = |purpose, value| match purpose {
        Use::Store(Size::Bits8 | Size::Bits32) => true,
        Use::Arithmetic(Operator::And) if value <= u32::MAX.into() => true,
        _ => small(value).is_some(),
    };
    let parking = parking_places(layout.registers.parking).len() as u8;
    Compiler::new(Resources { scratch, parking, is_immediate })
}

/// Whether the family's convention has room for the values of `program`.
pub fn fits(layout: &Layout, program: &CheckedProgram) -> bool {
    compiler(layout).check(layout, program, handed_over(&layout.registers)).is_ok()
}

impl Emitter<'_> {
    pub(super) fn handler_alone(&mut self, program: &CheckedProgram, given: OperandSource) {
        let registers = &self.layout.registers;
        self.asm.landing_pad();
        self.program(
            program,
            match given {
                OperandSource::InRecord => {
                    Inputs::new([Source::Record(origin_register(registers)); 3])
                }
                OperandSource::ByMiss => handed_over(registers),
            },
        );
    }

    pub(super) fn handler(&mut self, id: Handler, inputs: Inputs) {
        self.program(self.layout.handlers.get(id).0, inputs);
    }

    fn program(&mut self, program: &CheckedProgram, inputs: Inputs) {
        for instruction in self.compiler.compile(self.layout, program, inputs).to_vec() {
            self.instruction(instruction);
        }
    }

    fn instruction(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Move { to, from: Input::Immediate(value) } => self.asm.constant(to, value),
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
            Instruction::Park { place, from } => self.mov(self.parking(place), Register(from)),
            Instruction::Unpark { to, place } => self.mov(Register(to), self.parking(place)),
            // The processor keeps stores in order by itself.
            Instruction::OrderStores => {}
            Instruction::Jump(Input::Register(target)) => self.asm.jump_through(Register(target)),
            Instruction::Jump(Input::Immediate(target)) => {
                let is_first_taken = self.layout.registers.data == self.first;
                self.jump(target, if is_first_taken { self.second } else { self.first });
            }
            Instruction::Return if self.is_inline => {}
            Instruction::Return => self.asm.ret(),
        }
    }

    fn arithmetic(&mut self, operator: Operator, to: Reg, left: Reg, right: Input) {
        let (left, right) = match right {
            Input::Register(right) if right == to => (right, Input::Register(left)),
            _ => (left, right),
        };
        let (op, width) = match (operator, right) {
            (Operator::Add, Input::Immediate(addend)) if to != left => {
                return self.op(Op::Lea, Register(to), Memory(left, addend as i32));
            }
            (Operator::And, Input::Immediate(0xffff_ffff)) => {
                return self.asm.op(Op::Mov, Width::Bits32, Register(to), Register(left));
            }
            (Operator::And, Input::Immediate(..0xffff_ffff)) => (Op::And, Width::Bits32),
            (Operator::And, _) => (Op::And, Width::Bits64),
            (Operator::Add, _) => (Op::Add, Width::Bits64),
            (Operator::ShiftLeft, _) => (Op::Shl, Width::Bits64),
            (Operator::ShiftRight, _) => (Op::Shr, Width::Bits64),
        };
        self.mov(Register(to), Register(left));
        self.asm.op(op, width, Register(to), operand(right));
    }

    /// A slot uses the same words as the call that it stands for, which would have pushed one.
    fn parking(&self, place: u8) -> Operand {
        let offset = parking_places(self.layout.registers.parking)[usize::from(place)];
        Memory(RSP, if self.is_inline { offset - 8 } else { offset })
    }
}

fn operand(input: Input) -> Operand {
    match input {
        Input::Register(number) => Register(number),
        Input::Immediate(value) => Immediate(value as i32),
    }
}

fn memory(Address { base, index, offset }: Address<Reg>) -> Operand {
    index.map_or(Memory(base, offset), |index| Indexed { base, index, scale: 1, offset })
}

fn width(size: Size) -> Option<Width> {
    match size {
        Size::Bits8 => None,
        Size::Bits32 => Some(Width::Bits32),
        Size::Bits64 => Some(Width::Bits64),
    }
}
