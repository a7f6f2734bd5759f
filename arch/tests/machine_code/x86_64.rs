//! Calls with every x86-64 register under the test's control.

use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::arch::{asm, is_x86_feature_detected, naked_asm};

use memoffset::offset_of;

use super::machine::Machine;
use crate::arch::host::site::LANDING_PAD;
pub use crate::arch::host::trampoline::variants as trampolines;

/// The protection with which code is mapped.
#[cfg(target_os = "linux")]
pub fn executable() -> i32 {
    libc::PROT_READ | libc::PROT_EXEC
}

/// The size of the home space, which a Windows caller leaves below the stack arguments.
const HOME: u8 = if cfg!(windows) { 32 } else { 0 };

/// The code of a callee that reports `id`: `endbr64; mov qword [rsp + 8 + HOME], id; ret`.
pub fn callee(id: u64) -> Vec<u8> {
    [&LANDING_PAD[..], &[0x48, 0xc7, 0x44, 0x24, 8 + HOME, id as u8, 0, 0, 0, 0xc3]].concat()
}

pub const RETURN: &[u8] = &[0xc3];

/// The code, for the address `at`, that moves the return address to the word at `aside`:
/// `pop [rip + distance]`.
pub fn put_return_address_aside(at: u64, aside: u64) -> Vec<u8> {
    [&[0x8f, 0x05], &(aside.wrapping_sub(at + 6) as u32).to_le_bytes()[..]].concat()
}

/// The code that undoes [`put_return_address_aside`]: `push [rip + distance]`.
pub fn restore_return_address(at: u64, aside: u64) -> Vec<u8> {
    [&[0xff, 0x35], &(aside.wrapping_sub(at + 6) as u32).to_le_bytes()[..]].concat()
}

pub fn first_instruction_len(code: &[u8]) -> usize {
    iced_x86::Decoder::new(64, code, 0).decode().len()
}

/// Calls `entry` with the registers in `machine`, and stores them there afterwards. If
/// `misaligned`, the stack pointer is an odd multiple of 8.
///
/// # Safety
/// `entry` is code that returns or unwinds, given the registers in `machine`.
pub unsafe fn call(machine: &mut Machine, entry: u64, misaligned: bool) {
    let call = if misaligned { call_with_frame::<32> } else { call_with_frame::<24> };
    // SAFETY: passed on to the caller.
    unsafe { call(machine, entry) }
}

/// Moves the vector registers at the machine's width, with each line's `\n` as their number.
macro_rules! vectors {
    ($sse:literal, $avx:literal, $avx512:literal, $mask:literal) => {
        concat!(
            "cmp qword ptr [rdi + {vector_bytes}], 32\n je 3f\n ja 4f\n",
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n",
            $sse,
            "\n.endr\n jmp 5f\n 3:\n",
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n",
            $avx,
            "\n.endr\n jmp 5f\n 4:\n",
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,",
            "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n",
            $avx512,
            "\n.endr\n",
            ".irp n,0,1,2,3,4,5,6,7\n",
            $mask,
            "\n.endr\n 5:\n",
        )
    };
}

/// Moves every integer register but `rsp` and `rdi`, each `\name` with its place at `.Lplace`.
macro_rules! integers {
    ($line:literal) => {
        concat!(
            ".set .Lplace, {registers}\n",
            ".irp name,rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15\n",
            ".if .Lplace != {registers} + 8 * 4 && .Lplace != {registers} + 8 * 7\n",
            $line,
            "\n.endif\n.set .Lplace, .Lplace + 8\n.endr\n",
        )
    };
}

/// The directives for this platform's unwinder.
#[cfg(not(windows))]
macro_rules! unwind {
    (dwarf: $dwarf:literal, windows: $windows:literal) => {
        $dwarf
    };
}
#[cfg(windows)]
macro_rules! unwind {
    (dwarf: $dwarf:literal, windows: $windows:literal) => {
        $windows
    };
}

/// The body of [`call`], with a frame of `BYTES` besides the home space.
#[unsafe(naked)]
unsafe extern "sysv64-unwind" fn call_with_frame<const BYTES: u8>(_: *mut Machine, _entry: u64) {
    naked_asm!(
        unwind!(dwarf: ".cfi_startproc # {this}", windows: ".seh_proc {this}"),
        ".irp name,rbx,rbp,r12,r13,r14,r15",
        r"push \name",
        unwind!(
            dwarf: ".cfi_adjust_cfa_offset 8\n.cfi_rel_offset \\name, 0",
            windows: r".seh_pushreg \name"
        ),
        ".endr",
        "sub rsp, {bytes}",
        unwind!(
            dwarf: ".cfi_adjust_cfa_offset {bytes}",
            windows: ".seh_stackalloc {bytes}\n.seh_endprologue"
        ),
        "mov qword ptr [rsp + {home}], 0",
        "mov [rsp + {home} + 8], rsi",
        "mov [rsp + {home} + 16], rdi",
        "mov [rdi + {stack}], rsp",
        "lea rax, [rip + 2f]",
        "mov [rdi + {return_address}], rax",
        vectors!(
            r"movups xmm\n, [rdi + {vectors} + 64 * \n]",
            r"vmovups ymm\n, [rdi + {vectors} + 64 * \n]",
            r"vmovups zmm\n, [rdi + {vectors} + 64 * \n]",
            r"kmovw k\n, [rdi + {vectors} + 64 * 32 + 8 * \n]"
        ),
        integers!(r"mov \name, [rdi + .Lplace]"),
        "mov rdi, [rdi + {registers} + 8 * 7]",
        "call [rsp + {home} + 8]",
        "2:",
        "xchg rdi, [rsp + {home} + 16]",
        integers!(r"mov [rdi + .Lplace], \name"),
        "mov rax, [rsp + {home} + 16]",
        "mov [rdi + {registers} + 8 * 7], rax",
        "mov rax, [rsp + {home}]",
        "mov [rdi + {callee}], rax",
        vectors!(
            r"movups [rdi + {vectors} + 64 * \n], xmm\n",
            r"vmovups [rdi + {vectors} + 64 * \n], ymm\n",
            r"vmovups [rdi + {vectors} + 64 * \n], zmm\n",
            r"kmovw [rdi + {vectors} + 64 * 32 + 8 * \n], k\n"
        ),
        "add rsp, {bytes}",
        ".irp name,r15,r14,r13,r12,rbp,rbx",
        r"pop \name",
        ".endr",
        "ret",
        unwind!(dwarf: ".cfi_endproc", windows: ".seh_endproc"),
        this = sym call_with_frame::<BYTES>,
        home = const HOME,
        bytes = const HOME + BYTES,
        registers = const offset_of!(Machine, registers),
        vectors = const offset_of!(Machine, vectors),
        vector_bytes = const offset_of!(Machine, vector_bytes),
        callee = const offset_of!(Machine, callee),
        return_address = const offset_of!(Machine, return_address),
        stack = const offset_of!(Machine, stack),
    )
}

pub fn stack_is_aligned() -> bool {
    let stack: u64;
    // SAFETY: it only reads a register, which the compiler keeps aligned as it was on entry.
    unsafe { asm!("mov {}, rsp", out(reg) stack) };
    stack.is_multiple_of(16)
}

/// Changes every register that a function need not keep.
pub fn overwrite_registers() {
    // SAFETY: what changes is declared, by instructions that the CPU has.
    unsafe {
        if is_x86_feature_detected!("avx512f") {
            asm!(
                ".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                r"vpxord zmm\n, zmm\n, zmm\n",
                ".endr",
                ".irp n,0,1,2,3,4,5,6,7",
                r"kxorw k\n, k\n, k\n",
                ".endr",
                clobber_abi("C"),
            );
        }
        if is_x86_feature_detected!("avx") {
            asm!("vzeroall", clobber_abi("C"));
        }
        asm!(
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            r"pcmpeqd xmm\n, xmm\n",
            ".endr",
            ".irp name,rax,rcx,rdx,rsi,rdi,r8,r9,r10,r11",
            r"mov \name, -1",
            ".endr",
            clobber_abi("sysv64"),
        );
    }
}

/// Whether the CPU reports that `run` left the upper halves of the vector registers in use. Not
/// every CPU can tell.
pub fn dirties_upper_halves(run: impl FnOnce()) -> bool {
    const UPPER_HALVES: u64 = 1 << 2 | 1 << 6;
    if !is_x86_feature_detected!("avx") || __cpuid_count(0xd, 1).eax & 1 << 2 == 0 {
        return false;
    }
    // SAFETY: the CPU has AVX, and the form of `xgetbv` that gives the state in use.
    unsafe {
        asm!("vzeroupper", clobber_abi("C"));
        let before = _xgetbv(1);
        run();
        _xgetbv(1) & !before & UPPER_HALVES != 0
    }
}
