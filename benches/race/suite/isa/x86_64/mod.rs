//! The registers that every side has, the driver, and the code that surrounds a site.
//!
//! | registers | use |
//! |---|---|
//! | `rdi`, `rsi` | the operands, which a site leaves as they are |
//! | `rax`, `rcx`, `rdx`, `r8` | scratch, and the result in `rax` |
//! | `r13`, `r14`, `r10` | the tag of an object, the base, and the stack's limit |
//! | `rbx`, `r15`, `ebp`, `r12` | the next operands, the next step, the trips left, and the sum |
//! | `r9`, `r11` | the program's other work |
#![allow(clippy::useless_conversion, reason = "dynasm converts every operand")]

mod callees;
mod elements;
mod empty_caches;
mod one_word;
mod two_words;

pub use callees::*;
pub use elements::*;
pub use empty_caches::*;
pub use one_word::*;
pub use two_words::*;

use picache::{Convention, Register};
use picache_testkit::asm::{Assembler, Condition, DynasmApi};
use picache_testkit::emit;

use crate::suite::vm::boxes::OBJECT_TAG;

pub const TAG_REGISTER: Register = Register::new(13);
pub const BASE_REGISTER: Register = Register::new(14);

/// The operands, the scratch registers and the result, as in the table above.
pub fn convention() -> Convention {
    Convention::c().arguments(&[7, 6].map(Register::new)).scratch(&[0, 1, 2, 8].map(Register::new))
}

/// A C function that takes the first step, the end of the steps, the operands and the base. It calls
/// each step's function, and returns the sum of the sites' results.
pub fn driver(asm: &mut Assembler) {
    emit!(asm
        ; push rbx; push rbp; push r12; push r13; push r14; push r15; push rsi
        ; mov r15, rdi; mov rbx, rdx; mov r14, rcx; mov r13, QWORD OBJECT_TAG as i64
        ; xor r12d, r12d; xor r10d, r10d; xor esi, esi
    );
    let next_step = asm.align(32);
    emit!(asm
        ; movsxd rax, DWORD [r15]; mov ebp, [BYTE r15 + 4]; add r15, 8
        ; add rax, r14; call rax
        ; cmp r15, [rsp]
    );
    asm.jump_if(Condition::Below, next_step);
    emit!(asm; mov rax, r12; pop rsi; pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx; ret);
}

pub fn other_work(asm: &mut Assembler, instructions: usize) {
    for instruction in 0..instructions {
        if instruction.is_multiple_of(2) {
            emit!(asm; sub r9, r11);
        } else {
            emit!(asm; add r11, 3);
        }
    }
}

/// `loaded` is the number of operands that this trip has loaded so far.
pub fn load_receiver(asm: &mut Assembler, loaded: usize) {
    match i8::try_from(8 * loaded) {
        Ok(offset) => emit!(asm; mov rdi, [BYTE rbx + offset]),
        Err(_) => emit!(asm; mov rdi, [rbx + 8 * loaded as i32]),
    }
}

pub fn load_second_operand(asm: &mut Assembler, loaded: usize) {
    emit!(asm; mov rsi, [rbx + 8 * loaded as i32]);
}

/// Makes the value that the next site stores, which is the number of calls so far.
pub fn next_value(asm: &mut Assembler) {
    emit!(asm; inc esi);
}

pub fn add_result(asm: &mut Assembler) {
    emit!(asm; add r12, rax);
}

/// Moves on past the operands that the trip has loaded, and goes to `top` if there is another trip.
pub fn end_trip(asm: &mut Assembler, loaded: usize, top: u64) {
    emit!(asm; add rbx, 8 * loaded as i32; dec ebp);
    asm.jump_if(Condition::NotEqual, top);
}
