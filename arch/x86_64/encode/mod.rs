//! A small assembler over iced's encoder, with labels, short branches and literals.
//!
//! Code is made in three steps:
//!
//! 1. The methods in this file encode each instruction into a buffer, as it comes. A branch is only
//!    noted, because its length depends on how far it goes.
//! 2. [`Assembler::relax`] chooses the length of each branch, and so finds the length of the code.
//! 3. [`Assembler::fix_up`] merges the branches with the other instructions, for a given address.
//!
//! A *literal* is a 64-bit constant that is placed after the code, and loaded from there.
#![forbid(unsafe_code)]

mod branches;
mod instruction;

use branches::{Mark, Reference};
use iced_x86::{Code, Encoder, IcedError, Instruction, Register};
pub use instruction::{MachineOperand, Op};
use instruction::{low_byte, memory, register, select};

use crate::stubs::key::Width;
use crate::stubs::program::{Extension, Size};

/// The first three bytes of an 8-byte no-op. The other five may be anything, so these make a no-op
/// of a call that follows them (rule `slot-bodies`).
pub const SWALLOW_CALL: [u8; 3] = [0x0f, 0x1f, 0x84];

/// A register's hardware number.
pub type Reg = u8;

/// A place in the code. Branches can name it before it is [bound](Assembler::bind).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(usize);

/// What a branch, or an operand that is relative to `rip`, refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JumpTarget {
    Label(Label),
    /// An address outside the code, which must be within 2 GiB of it.
    Address(u64),
    /// The literal with this index.
    Literal(usize),
}

/// What a conditional jump tests, as the low four bits of its opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JumpCondition(u8);

impl JumpCondition {
    pub const BELOW: Self = Self(2);
    pub const ABOVE_OR_EQUAL: Self = Self(3);
    pub const EQUAL: Self = Self(4);
    pub const NOT_EQUAL: Self = Self(5);
    pub const BELOW_OR_EQUAL: Self = Self(6);
    pub const ABOVE: Self = Self(7);
    pub const NEGATIVE: Self = Self(8);

    /// Whether the flags say "not equal" whenever this condition holds after a compare.
    pub fn implies_unequal(self) -> bool {
        [Self::BELOW, Self::NOT_EQUAL, Self::ABOVE].contains(&self)
    }

    pub fn inverted(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// A constant in the last bytes of an instruction, which a template can overwrite with another.
#[derive(Clone, Copy)]
pub enum EncodedConstant {
    /// An immediate that is so many `bytes` long.
    Immediate { value: u64, bytes: u8 },
    /// A 32-bit distance that leads to this address.
    Address(u64),
}

/// Assembles one routine at a time, and reuses its buffers for the next.
pub struct Assembler {
    /// Its buffer has every instruction so far, but for the branches.
    encoder: Encoder,
    /// The length of that buffer.
    position: usize,
    /// The length of the first instruction in that buffer.
    first_len: usize,
    /// The branches and the operands that are relative to `rip`, in order.
    references: Vec<Reference>,
    /// Where each label has been bound.
    labels: Vec<Option<Mark>>,
    literals: Vec<u64>,
    /// Each immediate, after the place where it ends.
    immediates: Vec<(Mark, EncodedConstant)>,
    /// The code as the latest [`fix_up`](Self::fix_up) left it.
    finished: Vec<u8>,
}

impl Default for Assembler {
    fn default() -> Self {
        Assembler {
            encoder: Encoder::new(64),
            position: 0,
            first_len: 0,
            references: Vec::new(),
            labels: Vec::new(),
            literals: Vec::new(),
            immediates: Vec::new(),
            finished: Vec::new(),
        }
    }
}

impl Assembler {
    /// Starts a new routine.
    pub fn clear(&mut self) {
        let mut buffer = self.encoder.take_buffer();
        buffer.clear();
        self.encoder.set_buffer(buffer);
        self.position = 0;
        self.first_len = 0;
        self.references.clear();
        self.labels.clear();
        self.literals.clear();
        self.immediates.clear();
    }

    /// Makes a label that is not yet bound.
    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// Puts `label` at the next instruction.
    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some(self.mark());
    }

    /// The operand that reads `value` from a literal.
    pub fn literal(&mut self, value: u64) -> MachineOperand {
        let index = self.literals.iter().position(|&known| known == value).unwrap_or_else(|| {
            self.literals.push(value);
            self.literals.len() - 1
        });
        MachineOperand::Relative(JumpTarget::Literal(index))
    }

    /// Emits an instruction with two operands, of which at most one is in memory.
    pub fn op(&mut self, op: Op, width: Width, left: MachineOperand, right: MachineOperand) {
        let code = select(op, width, left, right);
        let named = |number| register(width, number);
        self.encode(match (left, right) {
            (MachineOperand::Register(left), MachineOperand::Register(right)) => {
                Instruction::with2(code, named(left), named(right))
            }
            (MachineOperand::Register(left), MachineOperand::Immediate(right)) => {
                Instruction::with2(code, named(left), right)
            }
            // `test` has only the form with memory first.
            (MachineOperand::Register(left), _) if op == Op::Test => {
                Instruction::with2(code, memory(right), named(left))
            }
            (MachineOperand::Register(left), _) => {
                Instruction::with2(code, named(left), memory(right))
            }
            (_, MachineOperand::Register(right)) => {
                Instruction::with2(code, memory(left), named(right))
            }
            (_, MachineOperand::Immediate(right)) => Instruction::with2(code, memory(left), right),
            _ => unreachable!("two memory operands"),
        });
        self.note_if_relative(left);
        self.note_if_relative(right);
    }

    /// Emits the shortest move of `value` that leaves the flags alone.
    pub fn constant(&mut self, to: Reg, value: u64) {
        let wide = register(Width::Bits64, to);
        self.encode(if let Ok(unsigned) = u32::try_from(value) {
            Instruction::with2(Code::Mov_r32_imm32, register(Width::Bits32, to), unsigned)
        } else if let Ok(signed) = i32::try_from(value as i64) {
            Instruction::with2(Code::Mov_rm64_imm32, wide, signed)
        } else {
            Instruction::with2(Code::Mov_r64_imm64, wide, value)
        });
    }

    pub fn test_low_byte(&mut self, number: Reg, mask: u8) {
        self.encode(Instruction::with2(Code::Test_rm8_imm8, low_byte(number), u32::from(mask)));
    }

    /// Emits `cmp` or `test` of the byte in `operand`, which is in memory.
    pub fn op_on_byte(&mut self, op: Op, operand: MachineOperand, value: u8) {
        let code = if op == Op::Test { Code::Test_rm8_imm8 } else { Code::Cmp_rm8_imm8 };
        self.encode(Instruction::with2(code, memory(operand), u32::from(value)));
    }

    /// Compares the low 16 bits of a register with `value`.
    pub fn compare16(&mut self, number: Reg, value: i16) {
        let code =
            if i8::try_from(value).is_ok() { Code::Cmp_rm16_imm8 } else { Code::Cmp_rm16_imm16 };
        self.encode(Instruction::with2(code, Register::AX + u32::from(number), i32::from(value)));
    }

    /// Emits [`SWALLOW_CALL`].
    pub fn swallow_call(&mut self) {
        self.encode(Instruction::with_declare_byte(&SWALLOW_CALL));
    }

    /// `to = from * by`, in 32 bits.
    pub fn multiply32(&mut self, to: Reg, from: Reg, by: i32) {
        let [to, from] = [to, from].map(|number| register(Width::Bits32, number));
        self.encode(Instruction::with3(Code::Imul_r32_rm32_imm32, to, from, by));
    }

    /// `to = from * by`, in 64 bits.
    pub fn multiply64(&mut self, to: Reg, from: MachineOperand, by: i32) {
        let code = Code::Imul_r64_rm64_imm32;
        let to = register(Width::Bits64, to);
        self.encode(match from {
            MachineOperand::Register(from) => {
                Instruction::with3(code, to, register(Width::Bits64, from), by)
            }
            _ => Instruction::with3(code, to, memory(from), by),
        });
    }

    /// Loads `size` bits, and extends them to the whole register.
    pub fn load(&mut self, size: Size, extension: Extension, to: Reg, from: MachineOperand) {
        let (code, width) = match (size, extension) {
            (Size::Bits8, Extension::Zero) => (Code::Movzx_r32_rm8, Width::Bits32),
            (Size::Bits8, Extension::Sign) => (Code::Movsx_r64_rm8, Width::Bits64),
            (Size::Bits16, Extension::Zero) => (Code::Movzx_r32_rm16, Width::Bits32),
            (Size::Bits16, Extension::Sign) => (Code::Movsx_r64_rm16, Width::Bits64),
            (Size::Bits32, Extension::Zero) => (Code::Mov_r32_rm32, Width::Bits32),
            (Size::Bits32, Extension::Sign) => (Code::Movsxd_r64_rm32, Width::Bits64),
            (Size::Bits64, _) => (Code::Mov_r64_rm64, Width::Bits64),
        };
        self.encode(Instruction::with2(code, register(width, to), memory(from)));
    }

    /// Stores the low `size` bits of a register or an immediate.
    pub fn store(&mut self, size: Size, to: MachineOperand, from: MachineOperand) {
        self.encode(match (size, from) {
            (Size::Bits32, _) => return self.op(Op::Mov, Width::Bits32, to, from),
            (Size::Bits64, _) => return self.op(Op::Mov, Width::Bits64, to, from),
            (Size::Bits8, MachineOperand::Register(from)) => {
                Instruction::with2(Code::Mov_rm8_r8, memory(to), low_byte(from))
            }
            (Size::Bits8, MachineOperand::Immediate(value)) => {
                Instruction::with2(Code::Mov_rm8_imm8, memory(to), value & 0xff)
            }
            (Size::Bits16, MachineOperand::Register(from)) => {
                Instruction::with2(Code::Mov_rm16_r16, memory(to), Register::AX + u32::from(from))
            }
            (Size::Bits16, MachineOperand::Immediate(value)) => {
                Instruction::with2(Code::Mov_rm16_imm16, memory(to), value & 0xffff)
            }
            _ => unreachable!("two memory operands"),
        });
    }

    pub fn negate(&mut self, number: Reg) {
        self.unary(Code::Neg_rm64, MachineOperand::Register(number));
    }

    pub fn increment(&mut self, operand: MachineOperand) {
        self.unary(Code::Inc_rm64, operand);
    }

    /// Jumps to the address that `operand` holds.
    pub fn jump_through(&mut self, operand: MachineOperand) {
        self.unary(Code::Jmp_rm64, operand);
    }

    /// Calls the address that `operand` holds.
    pub fn call_through(&mut self, operand: MachineOperand) {
        self.unary(Code::Call_rm64, operand);
    }

    pub fn ret(&mut self) {
        self.encode(Ok(Instruction::with(Code::Retnq)));
    }

    pub fn landing_pad(&mut self) {
        self.encode(Ok(Instruction::with(Code::Endbr64)));
    }

    pub fn has_literals(&self) -> bool {
        !self.literals.is_empty()
    }

    /// The finished code, once [`fix_up`](Self::fix_up) has run.
    pub fn bytes(&self) -> &[u8] {
        &self.finished
    }

    /// Emits an instruction with one 64-bit operand.
    fn unary(&mut self, code: Code, operand: MachineOperand) {
        self.encode(match operand {
            MachineOperand::Register(number) => {
                Instruction::with1(code, register(Width::Bits64, number))
            }
            _ => Instruction::with1(code, memory(operand)),
        });
        self.note_if_relative(operand);
    }

    /// Appends an instruction to the buffer, and notes its immediate if it has one.
    fn encode(&mut self, instruction: Result<Instruction, IcedError>) {
        let instruction = instruction.expect("operands that suit the instruction");
        let len = self.encoder.encode(&instruction, 0).expect("an instruction that can be encoded");
        if self.position == 0 {
            self.first_len = len;
        }
        self.position += len;
        let last = instruction.op_count().saturating_sub(1);
        if let Ok(value) = instruction.try_immediate(last) {
            let bytes = self.encoder.get_constant_offsets().immediate_size() as u8;
            self.immediates.push((self.mark(), EncodedConstant::Immediate { value, bytes }));
        }
    }
}
