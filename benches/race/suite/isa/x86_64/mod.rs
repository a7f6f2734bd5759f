//! In a caller `rbx` is the cursor, `r12` its end, `rbp` the sum, `r14` the data caches and `r13`
//! the inner loop's counter. A site with a direct call takes 16 bytes, and needs no padding.
#![allow(clippy::useless_conversion, reason = "dynasm converts every operand")]

use picache_testkit::asm::{Assembler, Condition, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use crate::suite::callees::Body;
use crate::suite::hash_table::Hash;
use crate::suite::world::{CLASS, CLASS_WORD, field_offset};

mod data_cache;
pub mod js;
mod stubs;

pub use data_cache::*;
pub use stubs::*;

pub fn enter(asm: &mut Assembler) {
    emit!(asm
        ; push rbp; push rbx; push r12; push r13; push r14
        ; mov rbx, rdi; mov r12, rsi; mov r14, rdx
        ; xor ebp, ebp
    );
}

pub fn next_receiver(asm: &mut Assembler) {
    emit!(asm; add rbx, 8; mov rdi, [rbx - 8]);
}

pub fn add_result(asm: &mut Assembler) {
    emit!(asm; add rbp, rax);
}

pub fn set_counter(asm: &mut Assembler, count: u32) {
    emit!(asm; mov r13d, count as i32);
}

pub fn count_down(asm: &mut Assembler, again: u64) {
    emit!(asm; dec r13d);
    asm.jump_if(Condition::NotEqual, again);
}

pub fn repeat_or_leave(asm: &mut Assembler, lap: u64) {
    emit!(asm; cmp rbx, r12);
    asm.jump_if(Condition::Below, lap);
    emit!(asm; mov rax, rbp; pop r14; pop r13; pop r12; pop rbx; pop rbp; ret);
}

/// Leaves the address after the jump in a scratch register, where a miss would find it.
pub fn jump_with_origin(asm: &mut Assembler, target: u64) {
    emit!(asm; lea r11, [>next]);
    asm.jump(target);
    emit!(asm; next:);
}

pub fn vtable_call(asm: &mut Assembler, slot_offset: u32) {
    const { assert!(CLASS == 0) };
    emit!(asm; mov rax, [rdi]);
    match i8::try_from(slot_offset) {
        Ok(short) => emit!(asm; call QWORD [BYTE rax + short]),
        Err(_) => emit!(asm; call QWORD [rax + slot_offset as i32]),
    }
}

fn load_field(asm: &mut Assembler, offset: u32) {
    match i8::try_from(offset) {
        Ok(short) => emit!(asm; mov eax, [BYTE rdi + short]),
        Err(_) => emit!(asm; mov eax, [rdi + offset as i32]),
    }
}

pub fn body(asm: &mut Assembler, Body { field, salt }: Body) {
    load_field(asm, field_offset(field));
    if let Some(salt) = salt {
        emit!(asm; xor eax, salt as i32);
    }
    emit!(asm; ret);
}

pub fn load_class_word(asm: &mut Assembler) {
    emit!(asm; mov eax, [BYTE rdi + CLASS_WORD as i8]);
}

/// Puts the number of the class word's slot in `rcx`.
fn home(asm: &mut Assembler, hash: Hash) {
    emit!(asm; imul ecx, eax, hash.multiplier as i32; shr ecx, (32 - hash.bits) as i8);
}
