//! The instructions for aarch64.
#![allow(clippy::useless_conversion, reason = "dynasm converts every operand")]

pub use dynasmrt::aarch64::Aarch64Relocation as Relocation;

use super::{Assembler, Condition, DynamicLabel, DynasmApi, DynasmLabelApi};

/// Appends instructions in dynasm's syntax. `DynasmApi` must be in scope, and `DynasmLabelApi` too
/// for labels.
#[macro_export]
macro_rules! emit {
    ($asm:ident $($code:tt)*) => { $crate::asm::dynasm!($asm.ops; .arch aarch64 $($code)*) };
}

const B: u32 = 0x1400_0000;
const BL: u32 = 0x9400_0000;
const B_IF: u32 = 0x5400_0000;

/// How far a direct branch goes, in bytes.
pub const RANGE: usize = 1 << 27;

pub const NOP: &[u8] = &0xd503_201f_u32.to_le_bytes();
/// `bl .`
pub const CALL: &[u8] = &BL.to_le_bytes();
/// `b .`
pub const JUMP: &[u8] = &B.to_le_bytes();
/// `stp x29, x30, [sp, #-16]!`
pub const ENTER: &[u8] = &0xa9bf_7bfd_u32.to_le_bytes();
/// `ldp x29, x30, [sp], #16`
pub const LEAVE: &[u8] = &0xa8c1_7bfd_u32.to_le_bytes();
pub const RETURN: &[u8] = &0xd65f_03c0_u32.to_le_bytes();

/// The registers of the first arguments.
pub const ARGUMENTS: [u8; 3] = [0, 1, 2];
/// The register of a function's result.
pub const RESULT: u8 = 0;
/// The registers that a function may destroy, and that a slot may give any role.
pub const VOLATILE: &[u8] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
/// The registers that every slot must have as scratch.
pub const VENEER_SCRATCH: &[u8] = &[16, 17];
/// The fewest scratch registers that a slot can have.
pub const FEWEST_SCRATCH: usize = 5;

impl Assembler {
    pub fn trap(&mut self) {
        emit!(self; brk 0);
    }

    pub fn call(&mut self, target: u64) {
        self.branch(BL, target);
    }

    pub fn jump(&mut self, target: u64) {
        self.branch(B, target);
    }

    pub fn jump_if(&mut self, condition: Condition, target: u64) {
        let code = match condition {
            Condition::Equal => 0,
            Condition::NotEqual => 1,
            Condition::Below => 3,
        };
        if let Some(words) = self.distance(target, 19) {
            self.ops.push_u32(B_IF | words << 5 | code);
        } else {
            // The target is too far, so the opposite condition skips a plain jump.
            self.ops.push_u32(B_IF | 2 << 5 | (code ^ 1));
            self.jump(target);
        }
    }

    pub fn call_label(&mut self, target: DynamicLabel) {
        emit!(self; bl =>target);
    }

    pub fn jump_to_label(&mut self, target: DynamicLabel) {
        emit!(self; b =>target);
    }

    /// Jumps to an address at any distance, through a scratch register.
    pub fn jump_far(&mut self, target: u64) {
        self.set_register(16, target);
        emit!(self; br x16);
    }

    /// It takes two instructions whatever the value, so that tests can count on a function's length.
    pub fn set_result(&mut self, value: u32) {
        emit!(self; movz w0, value & 0xffff; movk w0, value >> 16, lsl 16);
    }

    pub fn set_argument(&mut self, argument: usize, value: u64) {
        self.set_register(argument as u8, value);
    }

    /// Makes the result of the last call the first argument of the next. Both are already `x0`.
    pub fn result_to_argument(&mut self) {}

    /// Stores an argument, which is a pointer, in the word at `offset` from where it points.
    pub fn mark_through(&mut self, argument: usize, offset: u32) {
        let pointer = argument as u8;
        emit!(self; str X(pointer), [XSP(pointer), offset]);
    }

    /// Sets a register to a constant. Of the upper three 16-bit parts, it skips those that are zero.
    pub fn set_register(&mut self, register: u8, value: u64) {
        emit!(self; movz X(register), value as u32 & 0xffff);
        for shift in [16, 32, 48] {
            let part = (value >> shift) as u32 & 0xffff;
            if part != 0 {
                emit!(self; movk X(register), part, lsl shift);
            }
        }
    }

    pub fn copy_register(&mut self, to: u8, from: u8) {
        emit!(self; mov X(to), X(from));
    }

    pub fn copy_to_vector(&mut self, vector: u8, register: u8) {
        emit!(self; fmov D(vector), X(register));
    }

    pub fn copy_from_vector(&mut self, register: u8, vector: u8) {
        emit!(self; fmov X(register), D(vector));
    }

    fn branch(&mut self, opcode: u32, target: u64) {
        let words = self.distance(target, 26).expect("a target in range");
        self.ops.push_u32(opcode | words);
    }

    /// The distance to `target` in instructions, as a field of `bits` bits, if it fits.
    fn distance(&self, target: u64, bits: u32) -> Option<u32> {
        let words = target.wrapping_sub(self.here()) as i64 / 4;
        let fits = matches!(words >> (bits - 1), -1 | 0);
        fits.then_some(words as u32 & ((1 << bits) - 1))
    }
}
