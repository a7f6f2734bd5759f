//! In a caller `x19` is the cursor, `x20` its end, `x21` the sum, `x22` the data caches and `x23`
//! the inner loop's counter.
#![allow(clippy::useless_conversion, reason = "dynasm converts every operand")]

use picache_testkit::asm::{Assembler, Condition, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use crate::suite::callees::Body;
use crate::suite::perfect_table::{PerfectTable, Slots};
use crate::suite::world::{CLASS, CLASS_WORD, field_offset};

mod data_cache;
pub mod js;
mod stubs;

pub use data_cache::*;
pub use stubs::*;

/// Sets `x10`, the register for constants.
fn constant(asm: &mut Assembler, value: u64) {
    asm.set_register(10, value);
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
    asm.jump_if(Condition::NotEqual, again);
}

pub fn repeat_or_leave(asm: &mut Assembler, lap: u64) {
    emit!(asm; cmp x19, x20);
    asm.jump_if(Condition::Below, lap);
    emit!(asm
        ; mov x0, x21
        ; ldr x23, [sp, 48]; ldp x21, x22, [sp, 32]; ldp x19, x20, [sp, 16]; ldp x29, x30, [sp], 64
        ; ret
    );
}

/// Leaves the address after the jump in a scratch register, where a miss would find it.
pub fn jump_with_origin(asm: &mut Assembler, target: u64) {
    emit!(asm; adr x16, >next);
    asm.jump(target);
    emit!(asm; next:);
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
