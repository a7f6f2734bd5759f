//! A small assembler over iced's encoder: labels, short branches and a pool of literals.
//!
//! Instructions are encoded once, as they come. Branches are kept aside until their lengths are
//! known, and [`Assembler::link`] merges the two.
#![forbid(unsafe_code)]

mod instruction;

use iced_x86::{Code, Encoder, IcedError, Instruction, Register};
pub use instruction::{MachineOperand, Op};
use instruction::{low_byte, memory, register, select};

use super::site::TRAP_BYTE;
use crate::stubs::key::Width;

/// The first three bytes of an 8-byte no-op, whose other five may be a call.
pub const SWALLOW_CALL: [u8; 3] = [0x0f, 0x1f, 0x84];

/// A register's hardware number.
pub type Reg = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Label(Label),
    /// Within rel32 range.
    Address(u64),
    /// An index into the pool.
    Literal(usize),
}

/// The low nibble of a `jcc` opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(u8);

impl Condition {
    pub const BELOW: Self = Self(2);
    pub const ABOVE_OR_EQUAL: Self = Self(3);
    pub const EQUAL: Self = Self(4);
    pub const NOT_EQUAL: Self = Self(5);
    pub const BELOW_OR_EQUAL: Self = Self(6);
    pub const ABOVE: Self = Self(7);
    pub const NEGATIVE: Self = Self(8);

    pub fn implies_unequal(self) -> bool {
        [Self::BELOW, Self::NOT_EQUAL, Self::ABOVE].contains(&self)
    }

    pub fn inverted(self) -> Self {
        Self(self.0 ^ 1)
    }
}

#[derive(Clone, Copy)]
enum Encoding {
    Short(Option<Condition>),
    Long(Option<Condition>),
    /// The last four bytes of the instruction before it.
    Displacement,
}

impl Encoding {
    /// The bytes of a branch.
    fn len(self) -> usize {
        match self {
            Encoding::Short(_) => 2,
            Encoding::Long(None) => 5,
            Encoding::Long(Some(_)) => 6,
            Encoding::Displacement => 0,
        }
    }
}

#[derive(Clone, Copy)]
struct Reference {
    /// In the encoder's buffer, which has no branches.
    position: usize,
    encoding: Encoding,
    target: Target,
    /// The bytes of all branches up to and including this one.
    inserted: usize,
}

/// A position in the encoder's buffer, and how many references come before it.
#[derive(Clone, Copy, Default)]
struct Mark {
    position: usize,
    references: usize,
}

/// Bytes that end an instruction, and can be given another value.
#[derive(Clone, Copy)]
pub enum EncodedConstant {
    Immediate {
        value: u64,
        bytes: u8,
    },
    /// A rel32 that leads here.
    Address(u64),
}

pub struct Assembler {
    encoder: Encoder,
    position: usize,
    references: Vec<Reference>,
    labels: Vec<Option<Mark>>,
    literals: Vec<u64>,
    immediates: Vec<(Mark, EncodedConstant)>,
    finished: Vec<u8>,
}

impl Default for Assembler {
    fn default() -> Self {
        Assembler {
            encoder: Encoder::new(64),
            position: 0,
            references: Vec::new(),
            labels: Vec::new(),
            literals: Vec::new(),
            immediates: Vec::new(),
            finished: Vec::new(),
        }
    }
}

impl Assembler {
    pub fn clear(&mut self) {
        let mut buffer = self.encoder.take_buffer();
        buffer.clear();
        self.encoder.set_buffer(buffer);
        self.position = 0;
        self.references.clear();
        self.labels.clear();
        self.literals.clear();
        self.immediates.clear();
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some(self.mark());
    }

    pub fn literal(&mut self, value: u64) -> MachineOperand {
        let index = self.literals.iter().position(|&known| known == value).unwrap_or_else(|| {
            self.literals.push(value);
            self.literals.len() - 1
        });
        MachineOperand::Relative(Target::Literal(index))
    }

    /// An instruction with two operands, at most one of them in memory.
    pub fn op(&mut self, op: Op, width: Width, left: MachineOperand, right: MachineOperand) {
        let code = select(op, left, right)[usize::from(width == Width::Bits64)];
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
        self.displace(left);
        self.displace(right);
    }

    /// The shortest move of `value` that leaves the flags alone.
    pub fn constant(&mut self, to: Reg, value: u64) {
        let wide = register(Width::Bits64, to);
        self.encode(match (u32::try_from(value), i32::try_from(value as i64)) {
            (Ok(value), _) => {
                Instruction::with2(Code::Mov_r32_imm32, register(Width::Bits32, to), value)
            }
            (_, Ok(value)) => Instruction::with2(Code::Mov_rm64_imm32, wide, value),
            _ => Instruction::with2(Code::Mov_r64_imm64, wide, value),
        });
    }

    pub fn test_low_byte(&mut self, number: Reg, mask: u8) {
        self.encode(Instruction::with2(Code::Test_rm8_imm8, low_byte(number), u32::from(mask)));
    }

    pub fn compare16(&mut self, number: Reg, value: i16) {
        let code =
            if i8::try_from(value).is_ok() { Code::Cmp_rm16_imm8 } else { Code::Cmp_rm16_imm16 };
        self.encode(Instruction::with2(code, Register::AX + u32::from(number), i32::from(value)));
    }

    pub fn swallow_call(&mut self) {
        self.encode(Instruction::with_declare_byte(&SWALLOW_CALL));
    }

    pub fn multiply32(&mut self, to: Reg, from: Reg, by: i32) {
        let [to, from] = [to, from].map(|number| register(Width::Bits32, number));
        self.encode(Instruction::with3(Code::Imul_r32_rm32_imm32, to, from, by));
    }

    pub fn multiply64(&mut self, to: Reg, from: MachineOperand, by: i32) {
        let (code, to) = (Code::Imul_r64_rm64_imm32, register(Width::Bits64, to));
        self.encode(match from {
            MachineOperand::Register(from) => {
                Instruction::with3(code, to, register(Width::Bits64, from), by)
            }
            _ => Instruction::with3(code, to, memory(from), by),
        });
    }

    pub fn load_byte(&mut self, to: Reg, from: MachineOperand) {
        self.encode(Instruction::with2(
            Code::Movzx_r32_rm8,
            register(Width::Bits32, to),
            memory(from),
        ));
    }

    pub fn store_byte(&mut self, to: MachineOperand, from: MachineOperand) {
        self.encode(match from {
            MachineOperand::Register(from) => {
                Instruction::with2(Code::Mov_rm8_r8, memory(to), low_byte(from))
            }
            MachineOperand::Immediate(value) => {
                Instruction::with2(Code::Mov_rm8_imm8, memory(to), value & 0xff)
            }
            _ => unreachable!("two memory operands"),
        });
    }

    pub fn load_signed32(&mut self, to: Reg, from: MachineOperand) {
        self.encode(Instruction::with2(
            Code::Movsxd_r64_rm32,
            register(Width::Bits64, to),
            memory(from),
        ));
    }

    pub fn increment(&mut self, operand: MachineOperand) {
        self.unary(Code::Inc_rm64, operand);
    }

    pub fn jump_through(&mut self, operand: MachineOperand) {
        self.unary(Code::Jmp_rm64, operand);
    }

    pub fn ret(&mut self) {
        self.encode(Ok(Instruction::with(Code::Retnq)));
    }

    pub fn landing_pad(&mut self) {
        self.encode(Ok(Instruction::with(Code::Endbr64)));
    }

    /// A jump to an address always has a rel32, so that its length does not depend on its place.
    pub fn jump(&mut self, target: Target) {
        self.branch(None, target);
    }

    pub fn jump_if(&mut self, condition: Condition, target: Target) {
        self.branch(Some(condition), target);
    }

    pub fn has_literals(&self) -> bool {
        !self.literals.is_empty()
    }

    /// Gives every branch its shortest form, and returns the length of the code and its literals.
    pub fn relax(&mut self) -> usize {
        loop {
            let mut inserted = 0;
            for reference in &mut self.references {
                inserted += reference.encoding.len();
                reference.inserted = inserted;
            }
            let mut settled = true;
            for index in 0..self.references.len() {
                let reference = self.references[index];
                if let Encoding::Short(condition) = reference.encoding
                    && i8::try_from(self.distance(reference, 0)).is_err()
                {
                    self.references[index].encoding = Encoding::Long(condition);
                    settled = false;
                }
            }
            if settled {
                return match (self.position + inserted, self.literals.len()) {
                    (code, 0) => code,
                    (code, literals) => code.next_multiple_of(8) + 8 * literals,
                };
            }
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.finished
    }

    /// Finishes the code for address `at`, once [`Assembler::relax`] has run, and tells whether
    /// every reference reaches.
    #[must_use]
    pub fn fix_up(&mut self, at: u64) -> bool {
        let mut all_reach = true;
        let plain = self.encoder.take_buffer();
        let mut copied = 0;
        self.finished.clear();
        for &reference in &self.references {
            self.finished.extend_from_slice(&plain[copied..reference.position]);
            copied = reference.position;
            let exact = self.distance(reference, at);
            let distance = exact as i32;
            all_reach &= i64::from(distance) == exact;
            match reference.encoding {
                Encoding::Short(condition) => {
                    let opcode = condition.map_or(0xeb, |condition| 0x70 | condition.0);
                    self.finished.extend_from_slice(&[opcode, distance as u8]);
                    continue;
                }
                Encoding::Long(None) => self.finished.push(0xe9),
                Encoding::Long(Some(condition)) => self.finished.extend([0x0f, 0x80 | condition.0]),
                Encoding::Displacement => self.finished.truncate(self.finished.len() - 4),
            }
            self.finished.extend_from_slice(&distance.to_le_bytes());
        }
        self.finished.extend_from_slice(&plain[copied..]);
        self.encoder.set_buffer(plain);
        for literal in &self.literals {
            self.finished.resize(self.finished.len().next_multiple_of(8), TRAP_BYTE);
            self.finished.extend_from_slice(&literal.to_le_bytes());
        }
        all_reach
    }

    /// Each field of the linked code with the offset of its end, unless some words are literals.
    pub fn constants(&self) -> Option<impl Iterator<Item = (usize, EncodedConstant)>> {
        let immediates =
            self.immediates.iter().map(|&(end, constant)| (self.offset(end), constant));
        let addresses = self.references.iter().filter_map(|it| match it.target {
            Target::Address(address) => {
                Some((it.position + it.inserted, EncodedConstant::Address(address)))
            }
            Target::Label(_) | Target::Literal(_) => None,
        });
        self.literals.is_empty().then(|| immediates.chain(addresses))
    }

    fn mark(&self) -> Mark {
        Mark { position: self.position, references: self.references.len() }
    }

    fn offset(&self, mark: Mark) -> usize {
        mark.position + self.references[..mark.references].last().map_or(0, |last| last.inserted)
    }

    fn distance(&self, reference: Reference, at: u64) -> i64 {
        let offset = match reference.target {
            Target::Label(label) => {
                self.offset(self.labels[label.0].expect("a bound label")) as u64
            }
            Target::Address(address) => address.wrapping_sub(at),
            Target::Literal(index) => {
                (self.offset(self.mark()).next_multiple_of(8) + 8 * index) as u64
            }
        };
        offset.wrapping_sub((reference.position + reference.inserted) as u64) as i64
    }

    fn branch(&mut self, condition: Option<Condition>, target: Target) {
        let encoding =
            if matches!(target, Target::Label(_)) { Encoding::Short } else { Encoding::Long };
        self.refer(encoding(condition), target);
    }

    fn displace(&mut self, operand: MachineOperand) {
        if let MachineOperand::Relative(target) = operand {
            self.refer(Encoding::Displacement, target);
        }
    }

    fn refer(&mut self, encoding: Encoding, target: Target) {
        self.references.push(Reference { position: self.position, encoding, target, inserted: 0 });
    }

    fn unary(&mut self, code: Code, operand: MachineOperand) {
        self.encode(match operand {
            MachineOperand::Register(number) => {
                Instruction::with1(code, register(Width::Bits64, number))
            }
            _ => Instruction::with1(code, memory(operand)),
        });
        self.displace(operand);
    }

    fn encode(&mut self, instruction: Result<Instruction, IcedError>) {
        let encoded = instruction.and_then(|it| Ok((self.encoder.encode(&it, 0)?, it)));
        let (length, instruction) = encoded.expect("operands that suit the instruction");
        self.position += length;
        let last = instruction.op_count().saturating_sub(1);
        if let Ok(value) = instruction.try_immediate(last) {
            let bytes = self.encoder.get_constant_offsets().immediate_size() as u8;
            self.immediates.push((self.mark(), EncodedConstant::Immediate { value, bytes }));
        }
    }
}
