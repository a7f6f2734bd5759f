//! The trampoline: the way from a miss entry into Rust and back, with every register kept.
//!
//! It saves the registers in a [`Frame`](crate::arch::Frame), calls the miss's callback, reloads
//! the registers, and jumps to where the callback says. There is one trampoline for each width of
//! vector register. This file has the macros that move registers, and each ABI's file lays out the
//! frame.

use std::arch::is_x86_feature_detected;

/// Repeats lines of assembly, with `\n` as each of the numbers from 0 to 15.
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

/// Repeats a line of assembly for every integer register but `rsp` and `rbp`, or for those that are
/// listed, with `\name` as the register and `\n` as its number.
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

/// Defines a trampoline for AVX-512, which moves mask registers with the instruction `$move_mask`.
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

/// Defines a trampoline for each width of vector, with the `trampoline!` macro of an ABI. That
/// macro runs `save` and `reload` with `bytes` of room at `rsp`, which it aligns to 64.
macro_rules! trampolines {
    () => {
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
    };
}

#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(windows), path = "system_v.rs")]
mod frame;

/// The trampolines that this CPU can run, widest first. Each is an address, and the number of bytes
/// that it keeps of a vector register.
pub fn variants() -> impl Iterator<Item = (u64, usize)> {
    let all = [
        (is_x86_feature_detected!("avx512bw"), frame::avx512bw as *const (), 64),
        (is_x86_feature_detected!("avx512f"), frame::avx512f as *const (), 64),
        (is_x86_feature_detected!("avx"), frame::avx as *const (), 32),
        (true, frame::sse as *const (), 16),
    ];
    all.into_iter().filter_map(|(runs, code, bytes)| runs.then_some((code as u64, bytes)))
}

/// The address of the trampoline that keeps this CPU's widest vectors.
pub fn address() -> u64 {
    let (widest, _) = variants().next().expect("every x86-64 has SSE");
    widest
}

/// The address of code that only returns, for a miss whose result is already in the frame.
pub fn returner() -> u64 {
    frame::just_return as *const () as u64
}

/// The return address, and the stack pointer after the return, of a call that faulted in a stub.
///
/// # Safety
/// `sp` is the stack pointer of a thread that is stopped in a stub.
pub unsafe fn caller(sp: u64, _link_register: u64) -> (u64, u64) {
    // SAFETY: stubs never move the stack pointer, so it points to the return address.
    (unsafe { (sp as *const u64).read_unaligned() }, sp + 8)
}
