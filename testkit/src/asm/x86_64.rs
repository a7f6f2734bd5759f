//! The instructions for x86-64, by the System V or the Windows convention.
#![allow(clippy::useless_conversion, reason = "dynasm converts every operand")]

pub use dynasmrt::x64::X64Relocation as Relocation;

use super::{Assembler, Condition, DynamicLabel, DynasmApi, DynasmLabelApi};

/// Appends instructions in dynasm's syntax. `DynasmApi` must be in scope, and `DynasmLabelApi` too
/// for labels.
#[macro_export]
macro_rules! emit {
    ($asm:ident $($code:tt)*) => { $crate::asm::dynasm!($asm.ops; .arch x64 $($code)*) };
}

/// How far a direct branch goes, in bytes.
pub const RANGE: usize = 1 << 31;

pub const NOP: &[u8] = &[0x90];
/// `call .`
pub const CALL: &[u8] = &[0xe8, 0xfb, 0xff, 0xff, 0xff];
/// `jmp .`, with a 32-bit distance
pub const JUMP: &[u8] = &[0xe9, 0xfb, 0xff, 0xff, 0xff];
/// `sub rsp, 40`, which leaves a callee its home space; or `push rbp`
pub const ENTER: &[u8] = if cfg!(windows) { &[0x48, 0x83, 0xec, 40] } else { &[0x55] };
/// `add rsp, 40`, or `pop rbp`
pub const LEAVE: &[u8] = if cfg!(windows) { &[0x48, 0x83, 0xc4, 40] } else { &[0x5d] };
pub const RETURN: &[u8] = &[0xc3];

/// The registers of the first arguments: `rcx`, `rdx` and `r8`, or `rdi`, `rsi` and `rdx`.
pub const ARGUMENTS: [u8; 3] = if cfg!(windows) { [1, 2, 8] } else { [7, 6, 2] };
/// The register of a function's result: `rax`.
pub const RESULT: u8 = 0;
/// The registers that a function may destroy, and that a slot may give any role.
pub const VOLATILE: &[u8] =
    if cfg!(windows) { &[0, 1, 2, 8, 9, 10, 11] } else { &[0, 1, 2, 6, 7, 8, 9, 10, 11] };
/// The registers that every slot must have as scratch.
pub const VENEER_SCRATCH: &[u8] = &[];
/// The fewest scratch registers that a slot can have.
pub const FEWEST_SCRATCH: usize = 2;

impl Assembler {
    pub fn trap(&mut self) {
        emit!(self; int3);
    }

    pub fn call(&mut self, target: u64) {
        self.relative(&CALL[..1], target);
    }

    pub fn jump(&mut self, target: u64) {
        self.relative(&JUMP[..1], target);
    }

    pub fn jump_if(&mut self, condition: Condition, target: u64) {
        let opcode = match condition {
            Condition::Below => 0x82,
            Condition::Equal => 0x84,
            Condition::NotEqual => 0x85,
        };
        self.relative(&[0x0f, opcode], target);
    }

    pub fn call_label(&mut self, target: DynamicLabel) {
        emit!(self; call =>target);
    }

    pub fn jump_to_label(&mut self, target: DynamicLabel) {
        emit!(self; jmp =>target);
    }

    /// Jumps to an address at any distance, through a scratch register.
    pub fn jump_far(&mut self, target: u64) {
        emit!(self; mov r11, QWORD target as i64; jmp r11);
    }

    pub fn set_result(&mut self, value: u32) {
        emit!(self; mov eax, value as i32);
    }

    pub fn set_argument(&mut self, argument: usize, value: u64) {
        emit!(self; mov Rq(ARGUMENTS[argument]), QWORD value as i64);
    }

    pub fn set_register(&mut self, register: u8, value: u64) {
        emit!(self; mov Rq(register), QWORD value as i64);
    }

    pub fn copy_register(&mut self, to: u8, from: u8) {
        emit!(self; mov Rq(to), Rq(from));
    }

    pub fn copy_to_vector(&mut self, vector: u8, register: u8) {
        emit!(self; movq Rx(vector), Rq(register));
    }

    pub fn copy_from_vector(&mut self, register: u8, vector: u8) {
        emit!(self; movq Rq(register), Rx(vector));
    }

    /// Makes the result of the last call the first argument of the next.
    pub fn result_to_argument(&mut self) {
        emit!(self; mov Rq(ARGUMENTS[0]), rax);
    }

    /// Stores an argument, which is a pointer, in the word at `offset` from where it points.
    pub fn mark_through(&mut self, argument: usize, offset: u32) {
        let pointer = ARGUMENTS[argument];
        emit!(self; mov [Rq(pointer) + offset as i32], Rq(pointer));
    }

    /// Emits an instruction that ends with the 32-bit distance from its end to `target`.
    pub fn relative(&mut self, opcode: &[u8], target: u64) {
        self.bytes(opcode);
        let distance = target.wrapping_sub(self.here() + 4) as i64;
        self.ops.push_i32(distance.try_into().expect("a target in range"));
    }
}
