//! The way from a miss entry into Rust and back, with every register kept, for System V.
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

use std::arch::{is_x86_feature_detected, naked_asm};

use memoffset::offset_of;

use super::abi::LINUX;
use crate::arch::Frame;

/// Turns an offset from the entry's `rsp` into one from `rbp`.
const PUSHED: i32 = 8;
/// The frame's offset from `rbp`.
const FRAME: i32 = LINUX.parking.context + PUSHED - size_of::<Frame>() as i32;

/// Repeats lines with `\n` as each of the first 16 register numbers.
macro_rules! low_vectors {
    ($($line:literal),+) => {
        concat!(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n", $($line, "\n",)+ ".endr\n")
    };
}

/// Repeats lines for the vector registers and the mask registers that AVX-512 adds.
macro_rules! high_vectors_and_masks {
    ($vector:literal, $($mask:literal),+) => {
        concat!(
            ".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n", $vector, "\n.endr\n",
            ".irp n,0,1,2,3,4,5,6,7\n", $($mask,)+ "\n.endr\n",
        )
    };
}

/// Reloads the first 16 vector registers. If the bits that `$merge_uppers` gathers in `xmm0` are
/// all zero it loads only the low halves, since dirty upper halves slow down an SSE caller.
macro_rules! reload_low_vectors {
    ($narrow:literal, $wide:literal, $($merge_uppers:literal),+) => {
        concat!(
            "vzeroupper\n vpxor xmm0, xmm0, xmm0\n",
            low_vectors!($($merge_uppers),+),
            "vptest xmm0, xmm0\n jnz 2f\n",
            low_vectors!($narrow),
            "jmp 3f\n 2:\n",
            low_vectors!($wide),
            "3:\n",
        )
    };
}

/// Moves every integer register but `rsp` and `rbp`, with `\name` and its number `\n`.
macro_rules! integers {
    ($line:literal) => {
        concat!(
            integers!($line, rax 0, rcx 1, rdx 2, rbx 3, rsi 6, rdi 7),
            integers!($line, r8 8, r9 9, r10 10, r11 11, r12 12, r13 13, r14 14, r15 15),
        )
    };
    ($line:literal, $($name:ident $number:literal),+) => {
        concat!($(
            ".irp name,", stringify!($name), "\n.irp n,", $number, "\n", $line, "\n.endr\n.endr\n",
        )+)
    };
}

macro_rules! trampoline {
    ($name:ident, bytes: $bytes:expr, save: $save:expr, reload: $reload:expr $(,)?) => {
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn $name() {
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
                "lea rax, [rbp + 8]",
                "mov [rbp + {registers} + 8 * 4], rax",
                "mov rax, [rbp + 8]",
                "mov [rbp + {return_address}], rax",
                "lea rax, [rbp + 16]",
                "mov [rbp + {caller_stack}], rax",
                "mov rax, [rbp + {given_origin}]",
                "mov [rbp + {origin}], rax",
                "mov rax, [rbp + {given_key}]",
                "mov [rbp + {key}], rax",
                "mov rax, [rbp + {given_context}]",
                "mov [rbp + {context}], rax",
                // The handler gets a reference to the whole frame, so all of it is initialised.
                "xor ecx, ecx",
                "mov [rbp + {resume}], rcx",
                low_vectors!(r"mov [rbp + {registers} + 8 * (16 + \n)], rcx"),
                $save,
                "lea rdi, [rbp + {frame}]",
                "call [rax]",
                $reload,
                // These words outlive the frame: one is popped, the others are in the red zone.
                "mov rax, [rbp + {key}]",
                "mov [rbp + {given_key}], rax",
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
                given_origin = const LINUX.parking.origin + PUSHED,
                given_key = const LINUX.parking.key + PUSHED,
                given_context = const LINUX.parking.context + PUSHED,
            )
        }
    };
}

macro_rules! avx512_trampoline {
    ($name:ident, $move_mask:literal) => {
        trampoline!(
            $name,
            bytes: 32 * 64 + 8 * 8,
            save: concat!(
                low_vectors!(r"vmovaps [rsp + 64 * \n], zmm\n"),
                high_vectors_and_masks!(
                    r"vmovaps [rsp + 64 * \n], zmm\n",
                    $move_mask, r" [rsp + 32 * 64 + 8 * \n], k\n"
                ),
                "vzeroupper",
            ),
            reload: concat!(
                reload_low_vectors!(
                    r"vmovaps xmm\n, [rsp + 64 * \n]",
                    r"vmovaps zmm\n, [rsp + 64 * \n]",
                    r"vpor xmm0, xmm0, [rsp + 64 * \n + 16]",
                    r"vpor xmm0, xmm0, [rsp + 64 * \n + 32]",
                    r"vpor xmm0, xmm0, [rsp + 64 * \n + 48]"
                ),
                high_vectors_and_masks!(
                    r"vmovaps zmm\n, [rsp + 64 * \n]",
                    $move_mask, r" k\n, [rsp + 32 * 64 + 8 * \n]"
                ),
            ),
        );
    };
}

trampoline!(
    sse,
    bytes: 16 * 16,
    save: low_vectors!(r"movaps [rsp + 16 * \n], xmm\n"),
    reload: low_vectors!(r"movaps xmm\n, [rsp + 16 * \n]"),
);
trampoline!(
    avx,
    bytes: 16 * 32,
    save: concat!(low_vectors!(r"vmovaps [rsp + 32 * \n], ymm\n"), "vzeroupper"),
    reload: reload_low_vectors!(
        r"vmovaps xmm\n, [rsp + 32 * \n]",
        r"vmovaps ymm\n, [rsp + 32 * \n]",
        r"vpor xmm0, xmm0, [rsp + 32 * \n + 16]"
    ),
);
// Masks have 16 bits until AVX-512BW widens them to 64.
avx512_trampoline!(avx512f, "kmovw");
avx512_trampoline!(avx512bw, "kmovq");

/// The trampolines that this CPU can run, widest first, with the bytes each keeps of a vector.
pub fn variants() -> impl Iterator<Item = (u64, usize)> {
    let all = [
        (is_x86_feature_detected!("avx512bw"), avx512bw as *const (), 64),
        (is_x86_feature_detected!("avx512f"), avx512f as *const (), 64),
        (is_x86_feature_detected!("avx"), avx as *const (), 32),
        (true, sse as *const (), 16),
    ];
    all.into_iter().filter_map(|(runs, code, bytes)| runs.then_some((code as u64, bytes)))
}

/// The trampoline that keeps this CPU's widest vectors.
pub fn address() -> u64 {
    variants().next().expect("every x86-64 has SSE").0
}

/// Code that only returns, for a miss whose result is already in the frame.
pub fn returner() -> u64 {
    #[unsafe(naked)]
    extern "C" fn just_return() {
        naked_asm!(".cfi_startproc", "endbr64", "ret", ".cfi_endproc")
    }
    just_return as *const () as u64
}

/// The return address, and the stack pointer after the return, of a call that faulted in a stub.
///
/// # Safety
/// `sp` is the stack pointer of a thread that is stopped in a stub.
pub unsafe fn caller(sp: u64, _link: u64) -> (u64, u64) {
    // SAFETY: stubs never move the stack pointer, so it points to the return address.
    (unsafe { (sp as *const u64).read_unaligned() }, sp + 8)
}
