//! The encodings of single instructions. A function gives `None` if an operand does not fit.
//!
//! Registers have the letters of Arm's manual: `d` is the destination, `n` and `m` are the sources,
//! and `t` is the register that is transferred or tested. The diagrams start with the highest bit.

use super::Reg;
use crate::arch::Branch;
use crate::stubs::program::Size;

/// The number of the zero register, which reads as zero and discards a result.
pub const ZERO: Reg = 31;

pub const RET: u32 = 0xd65f_03c0;
pub const NOP: u32 = 0xd503_201f;
/// `dmb ishst`
pub const ORDER_STORES: u32 = 0xd503_3abf;
/// `dmb ishld`
pub const ORDER_LOADS: u32 = 0xd503_39bf;
/// `bti c`
pub const LANDING_PAD: u32 = 0xd503_245f;
/// `udf #0`
pub const TRAP: u32 = 0;
/// The bits of a `B` or `BL` that are not its distance.
pub const BRANCH_OPCODE: u32 = 0xfc00_0000;

/// What a conditional branch tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JumpCondition {
    /// The flags satisfy this condition code: `b.cond`.
    Flags(u8),
    /// The register is zero: `cbz`.
    Zero(Reg),
    /// The register is not zero: `cbnz`.
    NotZero(Reg),
    /// One bit of the register is clear: `tbz`.
    BitClear { register: Reg, bit: u8 },
    /// One bit of the register is set: `tbnz`.
    BitSet { register: Reg, bit: u8 },
}

impl JumpCondition {
    pub const EQUAL: Self = Self::Flags(0);
    pub const NOT_EQUAL: Self = Self::Flags(1);
    pub const HIGHER_OR_SAME: Self = Self::Flags(2);
    pub const LOWER: Self = Self::Flags(3);
    pub const HIGHER: Self = Self::Flags(8);
    pub const LOWER_OR_SAME: Self = Self::Flags(9);

    pub fn inverted(self) -> Self {
        match self {
            Self::Flags(code) => Self::Flags(code ^ 1),
            Self::Zero(register) => Self::NotZero(register),
            Self::NotZero(register) => Self::Zero(register),
            Self::BitClear { register, bit } => Self::BitSet { register, bit },
            Self::BitSet { register, bit } => Self::BitClear { register, bit },
        }
    }
}

/// An operation on 64 bits, as the opcode bits of its form with a shifted register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Op {
    Add = 0x8b00_0000,
    Sub = 0xcb00_0000,
    Subs = 0xeb00_0000,
    And = 0x8a00_0000,
    Ands = 0xea00_0000,
    Orr = 0xaa00_0000,
    Eor = 0xca00_0000,
}

/// A move of 16 bits into a register, as its opcode bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Move {
    /// `movn` inverts the 16 bits, and sets all the others.
    Inverted = 0x9280_0000,
    /// `movz` clears the other bits.
    Zeroing = 0xd280_0000,
    /// `movk` leaves the other bits as they are.
    Keeping = 0xf280_0000,
}

/// The three register numbers, each where most instructions have it.
fn operands(d: Reg, n: Reg, m: Reg) -> u32 {
    u32::from(m) << 16 | u32::from(n) << 5 | u32::from(d)
}

/// `value / unit` as a two's complement number of `bits` bits, if it is whole and fits.
fn signed(value: i64, unit: i64, bits: u32) -> Option<u32> {
    let units = value / unit;
    let limit = 1 << (bits - 1);
    (value % unit == 0 && (-limit..limit).contains(&units))
        .then_some(units as u32 & ((1 << bits) - 1))
}

/// `b` or `bl`: `| is a call | 00101 | imm26 |`
pub fn branch(branch: Branch, distance: i64) -> Option<u32> {
    Some(u32::from(branch == Branch::Call) << 31 | 0x1400_0000 | signed(distance, 4, 26)?)
}

/// A conditional branch.
///
/// ```text
/// b.cond   | 01010100          | imm19       | 0 | cond |
/// cbz      | 1  011010 | not   | imm19       | Rt       |
/// tbz      | b5 011011 | not   | b40 | imm14 | Rt       |
/// ```
pub fn branch_if(condition: JumpCondition, distance: i64) -> Option<u32> {
    let bit_number = |bit: u8| u32::from(bit >> 5) << 31 | u32::from(bit & 31) << 19;
    let (opcode, distance_bits) = match condition {
        JumpCondition::Flags(code) => (0x5400_0000 | u32::from(code), 19),
        JumpCondition::Zero(t) => (0xb400_0000 | u32::from(t), 19),
        JumpCondition::NotZero(t) => (0xb500_0000 | u32::from(t), 19),
        JumpCondition::BitClear { register: t, bit } => {
            (0x3600_0000 | bit_number(bit) | u32::from(t), 14)
        }
        JumpCondition::BitSet { register: t, bit } => {
            (0x3700_0000 | bit_number(bit) | u32::from(t), 14)
        }
    };
    Some(opcode | signed(distance, 4, distance_bits)? << 5)
}

/// `br`: `| 1101011 0000 11111 000000 | Rn | 00000 |`
pub fn jump_through(n: Reg) -> u32 {
    0xd61f_0000 | operands(0, n, 0)
}

/// `blr`: `| 1101011 0001 11111 000000 | Rn | 00000 |`
pub fn call_through(n: Reg) -> u32 {
    0xd63f_0000 | operands(0, n, 0)
}

/// `adr`: `| 0 | immlo | 10000 | immhi | Rd |`
pub fn address(d: Reg, distance: i64) -> Option<u32> {
    let field = signed(distance, 1, 21)?;
    Some(0x1000_0000 | (field & 3) << 29 | (field >> 2) << 5 | u32::from(d))
}

/// Moves `half` to the 16 bits of `d` that have this `index`: `| 1 | opc | 100101 | hw | imm16 | Rd
/// |`
pub fn move_half(kind: Move, d: Reg, half: u16, index: u8) -> u32 {
    kind as u32 | u32::from(index) << 21 | u32::from(half) << 5 | u32::from(d)
}

/// `d = n op (m << shift)`: `| opcode | 000 | Rm | imm6 | Rn | Rd |`
pub fn registers(op: Op, d: Reg, n: Reg, m: Reg, shift: u8) -> u32 {
    op as u32 | u32::from(shift) << 10 | operands(d, n, m)
}

/// `d = n op value`, if `value` has an encoding for `op`.
pub fn immediate(op: Op, d: Reg, n: Reg, value: u64) -> Option<u32> {
    let encoded = match op {
        Op::Add => arithmetic(0x9100_0000, value)?,
        Op::Sub => arithmetic(0xd100_0000, value)?,
        Op::Subs => arithmetic(0xf100_0000, value)?,
        Op::And => 0x9200_0000 | bitmask(value)?,
        Op::Ands => 0xf200_0000 | bitmask(value)?,
        Op::Orr => 0xb200_0000 | bitmask(value)?,
        Op::Eor => 0xd200_0000 | bitmask(value)?,
    };
    Some(encoded | operands(d, n, 0))
}

/// An addition or a subtraction of `value`: `| 1 | sub | S | 100010 | sh | imm12 | Rn | Rd |`. A
/// negative value flips `sub`, which gives the same result and flags.
fn arithmetic(opcode: u32, value: u64) -> Option<u32> {
    let opcode = opcode ^ u32::from((value as i64) < 0) << 30;
    match (value as i64).unsigned_abs() {
        size @ ..0x1000 => Some(opcode | (size as u32) << 10),
        size if size & !0xff_f000 == 0 => Some(opcode | 1 << 22 | (size as u32 >> 12) << 10),
        _ => None,
    }
}

/// The bits `| N | immr | imms |` of a logical immediate. Such a value repeats an element of 2, 4,
/// 8, 16, 32 or 64 bits, and the element is one run of ones, which may be rotated.
fn bitmask(value: u64) -> Option<u32> {
    if value == 0 || value == u64::MAX {
        return None;
    }
    let size = [2, 4, 8, 16, 32, 64].into_iter().find(|&size| value.rotate_right(size) == value)?;
    let ones = value.count_ones() * size / 64;
    // A run starts at a one that has a zero below it.
    let start = (value & !value.rotate_left(1)).trailing_zeros();
    if value.rotate_right(start).trailing_ones() != ones {
        return None;
    }
    let immr = (size - start) % size;
    // The leading ones of `imms` give the size of the element, and the rest the length of the run.
    let imms = (!(2 * size - 1) & 0x3f) | (ones - 1);
    Some(u32::from(size == 64) << 22 | immr << 16 | imms << 10)
}

/// `ubfm`: `| 1 10 100110 1 | immr | imms | Rn | Rd |`
fn bitfield(d: Reg, n: Reg, rotation: u8, last: u8) -> u32 {
    0xd340_0000 | u32::from(rotation) << 16 | u32::from(last) << 10 | operands(d, n, 0)
}

pub fn shift_left(d: Reg, n: Reg, bits: u8) -> u32 {
    bitfield(d, n, (64 - bits) % 64, 63 - bits)
}

pub fn shift_right(d: Reg, n: Reg, bits: u8) -> u32 {
    bitfield(d, n, bits, 63)
}

/// `ubfx`: the `bits` of `n` from the bit `shift` up.
pub fn extract_bits(d: Reg, n: Reg, shift: u8, bits: u8) -> u32 {
    bitfield(d, n, shift, shift + bits - 1)
}

/// `madd` with a zero addend: `| 10011011 000 | Rm | 0 | 11111 | Rn | Rd |`
pub fn multiply(d: Reg, n: Reg, m: Reg) -> u32 {
    0x9b00_7c00 | operands(d, n, m)
}

/// `asr`, which is `sbfm`: `ubfm` with bit 30 clear.
pub fn shift_right_signed(d: Reg, n: Reg, bits: u8) -> u32 {
    bitfield(d, n, bits, 63) & !(1 << 30)
}

/// `cmp` of the low halves: `subs` with bit 31 clear.
pub fn compare32(n: Reg, m: Reg) -> u32 {
    registers(Op::Subs, ZERO, n, m, 0) & !(1 << 31)
}

/// `ror`, which is `extr` of one register: `| 1 00 100111 1 0 | Rm | imms | Rn | Rd |`
pub fn rotate_left(d: Reg, n: Reg, bits: u8) -> u32 {
    0x93c0_0000 | u32::from((64 - bits) % 64) << 10 | operands(d, n, n)
}

/// Whether an instruction stores or loads, as its opcode bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Transfer {
    Store = 0,
    /// The load fills the rest of the register with zeros.
    Load = 1 << 22,
    /// The load is of fewer than 64 bits, and extends their sign.
    LoadSigned = 2 << 22,
}

/// The bits of a load or a store that give its size.
fn size_bits(size: Size) -> u32 {
    size.bytes().ilog2() << 30
}

/// A load or a store at `[n + offset]`. The offset is either a count of units of `size`, or else a
/// small signed count of bytes.
///
/// ```text
/// ldr, str     | size | 111 0 01 | way | imm12         | Rn | Rt |
/// ldur, stur   | size | 111 0 00 | way | 0 | imm9 | 00 | Rn | Rt |
/// ```
pub fn transfer(way: Transfer, size: Size, t: Reg, n: Reg, offset: i64) -> Option<u32> {
    let encoded = match signed(offset, size.bytes().into(), 13) {
        Some(units) if offset >= 0 => 0x3900_0000 | units << 10,
        _ => 0x3800_0000 | signed(offset, 1, 9)? << 12,
    };
    Some(size_bits(size) | way as u32 | encoded | operands(t, n, 0))
}

/// A load or a store at `[n + m]`: `| size | 111 0 00 | way | 1 | Rm | 011 | S | 10 | Rn | Rt |`
pub fn transfer_indexed(way: Transfer, size: Size, t: Reg, n: Reg, m: Reg) -> u32 {
    size_bits(size) | way as u32 | 0x3820_6800 | operands(t, n, m)
}

/// As [`transfer_indexed`] with `S` set, so that `m` counts units of `size`.
pub fn transfer_scaled(way: Transfer, size: Size, t: Reg, n: Reg, m: Reg) -> u32 {
    transfer_indexed(way, size, t, n, m) | 1 << 12
}
