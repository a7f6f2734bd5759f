//! The trampoline's frame for System V.
//!
//! ```text
//! rbp + 8    return address
//! rbp        the caller's rbp
//! rbp - 24   context, key and origin, where the miss entry left them in the red zone
//!            the Frame
//!            padding to 64 bytes
//! rsp        vector registers, then mask registers
//! ```
//!
//! The caller's stack pointer may be any multiple of 8.

use std::arch::naked_asm;

use memoffset::offset_of;

use crate::arch::Frame;
use crate::arch::x86_64::abi::LINUX;

/// The size of the pushed `rbp`. Adding it turns an offset from the `rsp` on entry into one from
/// `rbp`.
const PUSHED: i32 = 8;
/// The frame's offset from `rbp`.
const FRAME: i32 = LINUX.spill_area.context + PUSHED - size_of::<Frame>() as i32;

/// Defines one trampoline, whose `save` and `reload` move the vector registers.
macro_rules! trampoline {
    ($name:ident, bytes: $bytes:expr, save: $save:expr, reload: $reload:expr $(,)?) => {
        #[unsafe(naked)]
        pub unsafe extern "C-unwind" fn $name() {
            naked_asm!(
                ".cfi_startproc",
                "endbr64",
                "push rbp",
                ".cfi_def_cfa_offset 16",
                ".cfi_offset rbp, -16",
                "mov rbp, rsp",
                ".cfi_def_cfa_register rbp",
                "lea rsp, [rbp + {frame} - {bytes}]",
                "and rsp, -64",
                integers!(r"mov [rbp + {registers} + 8 * \n], \name"),
                "mov rax, [rbp]",
                "mov [rbp + {registers} + 8 * 5], rax",
                // An unwinder gets the frame's copies, which a collector may have updated.
                ".cfi_remember_state",
                integers!(
                    r".cfi_offset \name, {registers} + 8 * \n - 16",
                    rbx 3, rbp 5, r12 12, r13 13, r14 14, r15 15
                ),
                // Fill in the rest of the frame.
                "lea rax, [rbp + 8]",
                "mov [rbp + {registers} + 8 * 4], rax",
                "mov rax, [rbp + 8]",
                "mov [rbp + {return_address}], rax",
                "lea rax, [rbp + 16]",
                "mov [rbp + {caller_stack}], rax",
                "mov rax, [rbp + {spilled_origin}]",
                "mov [rbp + {origin}], rax",
                "mov rax, [rbp + {spilled_key}]",
                "mov [rbp + {key}], rax",
                "mov rax, [rbp + {spilled_context}]",
                "mov [rbp + {context}], rax",
                // The callback gets a reference to the whole frame, so all of it is initialised.
                "xor ecx, ecx",
                "mov [rbp + {resume}], rcx",
                low_vectors!(r"mov [rbp + {registers} + 8 * (16 + \n)], rcx"),
                $save,
                // Call the callback, to which the context in rax points.
                "lea rdi, [rbp + {frame}]",
                "call [rax]",
                $reload,
                // Three words must outlive the frame. The caller's rbp goes where `leave` pops
                // it, and the key and the address to resume at go to the red zone.
                "mov rax, [rbp + {key}]",
                "mov [rbp + {spilled_key}], rax",
                "mov rax, [rbp + {registers} + 8 * 5]",
                "mov [rbp], rax",
                "mov rax, [rbp + {resume}]",
                "mov [rbp - 8], rax",
                integers!(r"mov \name, [rbp + {registers} + 8 * \n]"),
                ".cfi_restore_state",
                "leave",
                ".cfi_def_cfa rsp, 8",
                ".cfi_restore rbp",
                "jmp [rsp - 16]",
                ".cfi_endproc",
                bytes = const $bytes,
                frame = const FRAME,
                registers = const FRAME + offset_of!(Frame, registers) as i32,
                context = const FRAME + offset_of!(Frame, context) as i32,
                origin = const FRAME + offset_of!(Frame, origin) as i32,
                key = const FRAME + offset_of!(Frame, key) as i32,
                return_address = const FRAME + offset_of!(Frame, return_address) as i32,
                caller_stack = const FRAME + offset_of!(Frame, caller_stack) as i32,
                resume = const FRAME + offset_of!(Frame, resume) as i32,
                spilled_origin = const LINUX.spill_area.origin + PUSHED,
                spilled_key = const LINUX.spill_area.key + PUSHED,
                spilled_context = const LINUX.spill_area.context + PUSHED,
            )
        }
    };
}

trampolines!();

/// The code of [`returner`](super::returner).
#[unsafe(naked)]
pub extern "C" fn just_return() {
    naked_asm!(".cfi_startproc", "endbr64", "ret", ".cfi_endproc")
}
