//! In a caller `x19` is the cursor, `x20` its end, `x21` the sum, `x22` the data caches and `x23`
//! the inner loop's counter.
#![allow(clippy::useless_conversion, reason = "dynasm converts every operand")]

pub use dynasmrt::aarch64::Aarch64Relocation as Relocation;
use dynasmrt::{DynamicLabel, DynasmApi, DynasmLabelApi, dynasm};

use super::Assembler;
use crate::suite::callees::Body;
use crate::suite::perfect_table::{PerfectTable, Slots};
use crate::suite::world::{CLASS, CLASS_WORD, field_offset};

macro_rules! emit {
    ($asm:ident $($code:tt)*) => { dynasm!($asm.ops; .arch aarch64 $($code)*) };
}

mod data_cache;
pub mod js;
mod stubs;

pub use data_cache::*;
pub use stubs::*;

const B: u32 = 0x1400_0000;
const BL: u32 = 0x9400_0000;
const B_IF: u32 = 0x5400_0000;
const EQUAL: u32 = 0;
const NOT_EQUAL: u32 = 1;
const LOWER: u32 = 3;

/// The distance to `target` as a field of `bits` bits, if it fits.
fn distance(asm: &Assembler, target: u64, bits: u32) -> Option<u32> {
    let words = target.wrapping_sub(asm.here()) as i64 / 4;
    matches!(words >> (bits - 1), -1 | 0).then_some(words as u32 & ((1 << bits) - 1))
}

fn branch(asm: &mut Assembler, opcode: u32, target: u64) {
    asm.ops.push_u32(opcode | distance(asm, target, 26).expect("a target in range"));
}

fn branch_if(asm: &mut Assembler, condition: u32, target: u64) {
    if let Some(words) = distance(asm, target, 19) {
        return asm.ops.push_u32(B_IF | words << 5 | condition);
    }
    asm.ops.push_u32(B_IF | 2 << 5 | (condition ^ 1));
    branch(asm, B, target);
}

/// Sets `x10`, in as few instructions as moves allow.
fn constant(asm: &mut Assembler, value: u64) {
    emit!(asm; movz x10, value as u32 & 0xffff);
    for shift in [16, 32, 48] {
        let part = (value >> shift) as u32 & 0xffff;
        if part != 0 {
            emit!(asm; movk x10, part, lsl shift);
        }
    }
}

pub fn nop(asm: &mut Assembler) {
    emit!(asm; nop);
}

pub fn enter(asm: &mut Assembler) {
    emit!(asm
        ; stp x29, x30, [sp, -64]!; stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; str x23, [sp, 48]
        ; mov x19, x0; mov x20, x1; mov x22, x2
        ; mov x21, xzr
    );
}

pub fn next_receiver(asm: &mut Assembler) {
    emit!(asm; ldr x0, [x19], 8);
}

pub fn add_result(asm: &mut Assembler) {
    emit!(asm; add x21, x21, x0);
}

pub fn set_counter(asm: &mut Assembler, count: u32) {
    emit!(asm; movz w23, count);
}

pub fn count_down(asm: &mut Assembler, again: u64) {
    emit!(asm; subs w23, w23, 1);
    branch_if(asm, NOT_EQUAL, again);
}

pub fn repeat_or_leave(asm: &mut Assembler, lap: u64) {
    emit!(asm; cmp x19, x20);
    branch_if(asm, LOWER, lap);
    emit!(asm
        ; mov x0, x21
        ; ldr x23, [sp, 48]; ldp x21, x22, [sp, 32]; ldp x19, x20, [sp, 16]; ldp x29, x30, [sp], 64
        ; ret
    );
}

pub fn call(asm: &mut Assembler, target: u64) {
    branch(asm, BL, target);
}

pub fn call_label(asm: &mut Assembler, target: DynamicLabel) {
    emit!(asm; bl =>target);
}

pub fn jump(asm: &mut Assembler, target: u64) {
    branch(asm, B, target);
}

pub fn jump_to_label(asm: &mut Assembler, target: DynamicLabel) {
    emit!(asm; b =>target);
}

/// Leaves the address after the jump in a scratch register, where a miss would find it.
pub fn jump_with_origin(asm: &mut Assembler, target: u64) {
    emit!(asm; adr x16, >next);
    jump(asm, target);
    emit!(asm; next:);
}

pub fn trap(asm: &mut Assembler) {
    emit!(asm; brk 0);
}

pub fn vtable_call(asm: &mut Assembler, slot_offset: u32) {
    emit!(asm; ldr x9, [x0, CLASS]; ldr x9, [x9, slot_offset]; blr x9);
}

pub fn body(asm: &mut Assembler, Body { field, salt }: Body) {
    emit!(asm; ldr w0, [x0, field_offset(field)]);
    if let Some(salt) = salt {
        constant(asm, salt.into());
        emit!(asm; eor w0, w0, w10);
    }
    emit!(asm; ret);
}

pub fn load_class_word(asm: &mut Assembler) {
    emit!(asm; ldr w9, [x0, CLASS_WORD]);
}

/// Sets `x10` to an address within 4 GiB.
fn address(asm: &mut Assembler, target: u64) {
    const ADRP_X10: u32 = 0x9000_000a;
    let pages = (target >> 12).wrapping_sub(asm.here() >> 12) as i64;
    assert!(matches!(pages >> 20, -1 | 0), "a target out of range");
    asm.ops.push_u32(ADRP_X10 | (pages as u32 & 3) << 29 | (pages as u32 >> 2 & 0x7_ffff) << 5);
    emit!(asm; add x10, x10, target as u32 & 0xfff);
}

/// Compares the class word with its slot's, and loads the rest of the slot into `x17`.
fn compare_slot(asm: &mut Assembler, tables: u64, table: PerfectTable) {
    constant(asm, table.hash.multiplier.into());
    emit!(asm; mul w11, w9, w10; lsr w11, w11, 32 - table.hash.bits);
    address(asm, tables + u64::from(table.offset));
    match table.slots {
        Slots::Keys => emit!(asm; ldr w11, [x10, x11, lsl 2]),
        Slots::Offsets | Slots::Distances => {
            emit!(asm; add x11, x10, x11, lsl 3; ldpsw x11, x17, [x11])
        }
        Slots::Addresses => emit!(asm; add x11, x10, x11, lsl 4; ldp x11, x17, [x11]),
    }
    emit!(asm; cmp w9, w11);
}
