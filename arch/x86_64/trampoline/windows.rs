//! The trampoline's frames for Windows.
//!
//! ```text
//! rsp + BYTES + 8   origin, key and context, where the miss entry left them in the home space
//! rsp + BYTES       return address
//! rsp               the Frame
//!                   a second function's frame: padding to 64 bytes, vector and mask registers,
//!                   and the home space of its call into Rust
//! ```
//!
//! An unwinder must get the `Frame`'s copies of registers, which a collector may have updated.
//! Windows cannot describe such a copy of a frame pointer, so the first function has none and the
//! second aligns the stack. Neither changes the low halves of `xmm6` to `xmm15`, which are
//! callee-saved.
//!
//! The caller's stack pointer may be any multiple of 8.

use std::arch::naked_asm;

use memoffset::offset_of;

use crate::arch::Frame;
use crate::arch::x86_64::abi::WINDOWS;

/// The size of the first function's frame, which keeps an ordinary caller's stack aligned.
const BYTES: i32 = size_of::<Frame>().next_multiple_of(16) as i32 + 8;

/// Defines one trampoline, whose `save` and `reload` move the vector registers.
macro_rules! trampoline {
    ($name:ident, bytes: $bytes:expr, save: $save:expr, reload: $reload:expr $(,)?) => {
        #[unsafe(naked)]
        pub unsafe extern "C-unwind" fn $name() {
            naked_asm!(
                ".seh_proc {this}",
                "endbr64",
                "sub rsp, {bytes}",
                ".seh_stackalloc {bytes}",
                integers!(r"mov [rsp + {registers} + 8 * \n], \name"),
                "mov [rsp + {registers} + 8 * 5], rbp",
                integers!(
                    r".seh_savereg \name, {registers} + 8 * \n",
                    rbx 3, rbp 5, rsi 6, rdi 7, r12 12, r13 13, r14 14, r15 15
                ),
                ".seh_endprologue",
                "lea rax, [rsp + {bytes}]",
                "mov [rsp + {registers} + 8 * 4], rax",
                "add rax, 8",
                "mov [rsp + {caller_stack}], rax",
                "mov rax, [rsp + {bytes}]",
                "mov [rsp + {return_address}], rax",
                "mov rax, [rsp + {bytes} + {spilled_origin}]",
                "mov [rsp + {origin}], rax",
                "mov rax, [rsp + {bytes} + {spilled_key}]",
                "mov [rsp + {key}], rax",
                "mov rax, [rsp + {bytes} + {spilled_context}]",
                "mov [rsp + {context}], rax",
                // The callback gets a reference to the whole frame, so all of it is initialised.
                "xor ecx, ecx",
                "mov [rsp + {resume}], rcx",
                low_vectors!(r"mov [rsp + {registers} + 8 * (16 + \n)], rcx"),
                "mov rcx, rsp",
                "call {keeping_vectors}",
                // The key and the address to resume at must outlive the frame, in the home space.
                "mov rax, [rsp + {key}]",
                "mov [rsp + {bytes} + {spilled_key}], rax",
                "mov rax, [rsp + {resume}]",
                "mov [rsp + {bytes} + {spilled_origin}], rax",
                "mov rbp, [rsp + {registers} + 8 * 5]",
                integers!(r"mov \name, [rsp + {registers} + 8 * \n]"),
                "add rsp, {bytes}",
                // No epilogue may end in this jump, so it is left outside, where it counts as a
                // leaf.
                ".seh_endproc",
                "jmp [rsp + {spilled_origin}]",
                this = sym $name,
                keeping_vectors = sym $name::keeping_vectors,
                bytes = const BYTES,
                registers = const offset_of!(Frame, registers),
                context = const offset_of!(Frame, context),
                origin = const offset_of!(Frame, origin),
                key = const offset_of!(Frame, key),
                return_address = const offset_of!(Frame, return_address),
                caller_stack = const offset_of!(Frame, caller_stack),
                resume = const offset_of!(Frame, resume),
                spilled_origin = const WINDOWS.spill_area.origin,
                spilled_key = const WINDOWS.spill_area.key,
                spilled_context = const WINDOWS.spill_area.context,
            )
        }

        mod $name {
            /// The second function, which saves the vector registers and calls the callback. It
            /// takes the frame in `rcx`, and the context in `rax`.
            #[unsafe(naked)]
            pub unsafe extern "C-unwind" fn keeping_vectors() {
                std::arch::naked_asm!(
                    ".seh_proc {this}",
                    "push rbp",
                    ".seh_pushreg rbp",
                    "mov rbp, rsp",
                    ".seh_setframe rbp, 0",
                    ".seh_endprologue",
                    // The frame is less than a page, so this cannot step over the stack's guard.
                    "sub rsp, {bytes}",
                    "and rsp, -64",
                    $save,
                    "sub rsp, 32",
                    "call [rax]",
                    "add rsp, 32",
                    $reload,
                    "lea rsp, [rbp]",
                    "pop rbp",
                    "ret",
                    ".seh_endproc",
                    this = sym keeping_vectors,
                    bytes = const $bytes,
                )
            }
        }
    };
}

trampolines!();

/// The code of [`returner`](super::returner). It is a leaf, and so needs no unwind table.
#[unsafe(naked)]
pub extern "C" fn just_return() {
    naked_asm!("endbr64", "ret")
}
