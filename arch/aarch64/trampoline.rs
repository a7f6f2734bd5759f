//! The trampoline: the way from a miss entry into Rust and back, with every register kept.
//!
//! It saves the registers in a [`Frame`], calls the miss's callback, reloads the registers, and
//! jumps to where the callback says.
//!
//! ```text
//! x29 + 16   key and context, pushed on entry
//! x29        the caller's x29 and the return address
//!            q0 to q31
//! sp         the Frame
//! ```
//!
//! SVE registers are kept only in their low 128 bits, and predicates not at all.

use std::arch::naked_asm;

use memoffset::offset_of;

use crate::arch::Frame;

/// The offset from `sp` of the saved vector registers.
const VECTORS: usize = size_of::<Frame>().next_multiple_of(16);
/// The size of the [`Frame`] and the vector registers together.
const BYTES: usize = VECTORS + 32 * 16;

/// Stores or loads registers two at a time, at `$base` plus `$size` times their number.
macro_rules! pairs {
    ($op:literal, $kind:literal, $base:literal, $size:literal, $($low:literal $high:literal),+) => {
        concat!($(
            $op, " ", $kind, $low, ", ", $kind, $high,
            ", [sp, #", $base, " + ", $size, " * ", $low, "]\n",
        )+)
    };
}

/// Stores or loads every register but `x29`, `x30`, and `x18`, which has no partner.
macro_rules! all_registers {
    ($op:literal) => {
        concat!(
            pairs!($op, "x", "{registers}", 8, 0 1, 2 3, 4 5, 6 7, 8 9, 10 11, 12 13, 14 15, 16 17),
            pairs!($op, "x", "{registers}", 8, 19 20, 21 22, 23 24, 25 26, 27 28),
            pairs!($op, "q", "{vectors}", 16, 0 1, 2 3, 4 5, 6 7, 8 9, 10 11, 12 13, 14 15),
            pairs!($op, "q", "{vectors}", 16, 16 17, 18 19, 20 21, 22 23, 24 25, 26 27, 28 29, 30 31),
        )
    };
}

#[unsafe(naked)]
unsafe extern "C-unwind" fn trampoline() {
    naked_asm!(
        ".cfi_startproc",
        // The key is in x17. A convention chooses its scratch registers, so any register may have
        // the context, and there is an entry for each.
        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28",
        ".cfi_def_cfa_offset 0",
        "bti jc",
        r"stp x17, x\n, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        "b 2f",
        ".endr",
        "2:",
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x29, -32",
        ".cfi_offset x30, -24",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "sub sp, sp, #{bytes}",
        all_registers!("stp"),
        // An unwinder gets the frame's copies, which a collector may have updated.
        ".cfi_remember_state",
        ".irp n,19,20,21,22,23,24,25,26,27,28",
        r".cfi_offset x\n, {registers} + 8 * \n - {bytes} - 32",
        ".endr",
        // Fill in the rest of the frame.
        "str x18, [sp, #{registers} + 8 * 18]",
        "ldr x9, [x29]",
        "stp x9, x30, [sp, #{registers} + 8 * 29]",
        "add x9, x29, #32",
        "str x9, [sp, #{registers} + 8 * 31]",
        "str x9, [sp, #{caller_stack}]",
        "str x30, [sp, #{return_address}]",
        "str x16, [sp, #{origin}]",
        "str xzr, [sp, #{resume}]",
        "ldp x9, x10, [x29, #16]",
        "str x9, [sp, #{key}]",
        "str x10, [sp, #{context}]",
        // Call the callback, to which the context points.
        "mov x0, sp",
        "ldr x9, [x10]",
        "blr x9",
        all_registers!("ldp"),
        // On Linux any function may change x18, so a VM that pins it would lose it to the resolver.
        "ldr x18, [sp, #{registers} + 8 * 18]",
        "ldr x17, [sp, #{resume}]",
        ".cfi_restore_state",
        "mov sp, x29",
        "ldp x29, x30, [sp], #32",
        ".cfi_def_cfa sp, 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        // The target may be code that another core has only just written and flushed (rule
        // `barrier-before-pointer`). This also orders its loads (rule `key-before-action`).
        "dsb ishld",
        "isb",
        "br x17",
        ".cfi_endproc",
        bytes = const BYTES,
        vectors = const VECTORS,
        registers = const offset_of!(Frame, registers),
        context = const offset_of!(Frame, context),
        origin = const offset_of!(Frame, origin),
        key = const offset_of!(Frame, key),
        return_address = const offset_of!(Frame, return_address),
        caller_stack = const offset_of!(Frame, caller_stack),
        resume = const offset_of!(Frame, resume),
    )
}

/// The address of the trampoline's first entry.
pub fn address() -> u64 {
    trampoline as *const () as u64
}

/// The address of code that only returns, for a miss whose result is already in the frame.
pub fn returner() -> u64 {
    #[unsafe(naked)]
    extern "C" fn just_return() {
        naked_asm!(".cfi_startproc", "bti c", "ret", ".cfi_endproc")
    }
    just_return as *const () as u64
}

/// The return address, and the stack pointer after the return, of a call that faulted in a stub.
///
/// # Safety
/// `sp` and `link_register` are the stack pointer and x30 of a thread that is stopped in a stub.
pub unsafe fn caller(sp: u64, link_register: u64) -> (u64, u64) {
    (link_register, sp)
}
