//! Calls with every aarch64 register under the test's control.

use std::arch::{asm, is_aarch64_feature_detected, naked_asm};

use memoffset::offset_of;

use super::machine::Machine;
use crate::arch::host::site::LANDING_PAD;
use crate::arch::host::trampoline;

/// Each trampoline, and the bytes that it keeps of a vector register.
pub fn trampolines() -> impl Iterator<Item = (u64, usize)> {
    std::iter::once((trampoline::address(), 16))
}

/// The protection with which code is mapped. If the CPU can, it checks for landing pads.
pub fn executable() -> i32 {
    let guarded = if is_aarch64_feature_detected!("bti") { libc::PROT_BTI } else { 0 };
    libc::PROT_READ | libc::PROT_EXEC | guarded
}

/// The code of a callee that reports `id`, in the first stack argument.
pub fn callee(id: u64) -> Vec<u8> {
    let instructions = [
        u32::from_le_bytes(LANDING_PAD),
        0xf81f_0fe0,                    // str x0, [sp, #-16]!
        0xd280_0000 | (id as u32) << 5, // mov x0, #id
        0xf900_0be0,                    // str x0, [sp, #16]
        0xf841_07e0,                    // ldr x0, [sp], #16
        0xd65f_03c0,                    // ret
    ];
    instructions.into_iter().flat_map(u32::to_le_bytes).collect()
}

pub const RETURN: &[u8] = &0xd65f_03c0_u32.to_le_bytes();

/// The code that moves the return address to x18, which has no role in any convention:
/// `mov x18, x30; mov x30, xzr`.
pub fn put_return_address_aside(_at: u64, _aside: u64) -> Vec<u8> {
    [0xaa1e_03f2_u32, 0xaa1f_03fe].into_iter().flat_map(u32::to_le_bytes).collect()
}

/// The code that undoes [`put_return_address_aside`]: `mov x30, x18`.
pub fn restore_return_address(_at: u64, _aside: u64) -> Vec<u8> {
    0xaa12_03fe_u32.to_le_bytes().to_vec()
}

pub fn first_instruction_len(_code: &[u8]) -> usize {
    4
}

/// Calls `entry` with the registers in `machine`, and stores them there afterwards. The stack is
/// always aligned, or the CPU would fault.
///
/// # Safety
/// `entry` is code that returns or unwinds, given the registers in `machine`.
pub unsafe fn call(machine: &mut Machine, entry: u64, _misaligned: bool) {
    // SAFETY: passed on to the caller.
    unsafe { call_with_frame(machine, entry) }
}

/// Moves x0 to x28 and every vector register, for the machine in x30.
macro_rules! all_registers {
    ($op:literal) => {
        concat!(
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,",
            "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n",
            $op,
            " q\\n, [x30, #{vectors} + 64 * \\n]\n.if \\n < 29\n",
            $op,
            " x\\n, [x30, #{registers} + 8 * \\n]\n.endif\n.endr\n",
        )
    };
}

/// The body of [`call`].
#[unsafe(naked)]
unsafe extern "C-unwind" fn call_with_frame(_: *mut Machine, _entry: u64) {
    naked_asm!(
        ".cfi_startproc",
        "sub sp, sp, #256",
        ".cfi_def_cfa_offset 256",
        ".irp n,19,20,21,22,23,24,25,26,27,28,29,30",
        r"str x\n, [sp, #8 * \n]",
        r".cfi_rel_offset x\n, 8 * \n",
        ".endr",
        ".irp n,8,9,10,11,12,13,14,15",
        r"str d\n, [sp, #8 * \n]",
        r".cfi_rel_offset d\n, 8 * \n",
        ".endr",
        "stp xzr, x1, [sp]",
        "str x0, [sp, #16]",
        "mov x30, x0",
        "mov x0, sp",
        "str x0, [x30, #{stack}]",
        "adr x0, 2f",
        "str x0, [x30, #{return_address}]",
        all_registers!("ldr"),
        "ldr x29, [x30, #{registers} + 8 * 29]",
        "ldr x30, [sp, #8]",
        "blr x30",
        "2:",
        "ldr x30, [sp, #16]",
        all_registers!("str"),
        "str x29, [x30, #{registers} + 8 * 29]",
        "ldr x0, [sp]",
        "str x0, [x30, #{callee}]",
        ".irp n,8,9,10,11,12,13,14,15",
        r"ldr d\n, [sp, #8 * \n]",
        ".endr",
        ".irp n,19,20,21,22,23,24,25,26,27,28,29,30",
        r"ldr x\n, [sp, #8 * \n]",
        ".endr",
        "add sp, sp, #256",
        "ret",
        ".cfi_endproc",
        registers = const offset_of!(Machine, registers),
        vectors = const offset_of!(Machine, vectors),
        callee = const offset_of!(Machine, callee),
        return_address = const offset_of!(Machine, return_address),
        stack = const offset_of!(Machine, stack),
    )
}

pub fn stack_is_aligned() -> bool {
    let stack: u64;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, sp", out(reg) stack) };
    stack.is_multiple_of(16)
}

/// Changes every register that a function need not keep.
pub fn overwrite_registers() {
    // SAFETY: every register that changes is declared as clobbered.
    unsafe {
        asm!(
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18",
            r"mov x\n, #-1",
            ".endr",
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            r"movi v\n\().16b, #0xff",
            ".endr",
            clobber_abi("C"),
        );
    }
}
