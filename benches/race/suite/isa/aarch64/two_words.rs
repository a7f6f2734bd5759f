//! Data caches for `object[name]` and for operators. An operator's class words go in `w12` and `w13`.

use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use super::{bucket_address, page_of};
use crate::suite::sides::keyed::Branches;
use crate::suite::sides::operator::Operand;
use crate::suite::sides::{Hash, Place};
use crate::suite::vm::boxes::INT_TAG;
use crate::suite::vm::world::INT_CLASS_WORD_OFFSET;

/// Reads the named field of an unboxed receiver.
pub fn keyed_load(
    asm: &mut Assembler,
    hash: Hash,
    table: Place,
    branches: Branches,
    miss: DynamicLabel,
) {
    emit!(asm; ldr w9, [x12]; add w11, w9, w1);
    bucket_address(asm, 11, hash, table, 4);
    emit!(asm; ldp x10, x13, [x11]; cmp x10, x1);
    match branches {
        Branches::One => emit!(asm; ccmp w9, w13, 0, eq),
        Branches::Two => emit!(asm; b.ne =>miss; cmp w9, w13),
    }
    emit!(asm; b.ne =>miss; lsr x13, x13, 32; ldr x2, [x12, x13]);
}

/// The numbers of the registers with the operand and with its class word.
fn registers(operand: Operand) -> (u8, u8) {
    match operand {
        Operand::Left => (0, 12),
        Operand::Right => (1, 13),
    }
}

/// The left operand comes first, and leaves the tag in `x14` for the right.
fn compare_with_int(asm: &mut Assembler, operand: Operand) {
    if operand == Operand::Left {
        emit!(asm; movz x14, (INT_TAG >> 48) as u32, lsl 48);
    }
    emit!(asm; cmp X(registers(operand).0), x14);
}

/// Finds the class word of a number, or goes to `object`.
pub fn class_of_number(asm: &mut Assembler, operand: Operand, object: DynamicLabel) {
    let (value, class) = registers(operand);
    compare_with_int(asm, operand);
    emit!(asm; csetm W(class), lo; subs x10, X(value), x23; b.hs =>object);
}

/// Follows the branch in [`class_of_number`].
pub fn class_of_object(asm: &mut Assembler, operand: Operand) {
    emit!(asm; ldr W(registers(operand).1), [x10]);
}

/// Loads the class word with no branch: from the object, or from the base if it is a number.
pub fn class_of_any(asm: &mut Assembler, operand: Operand) {
    let (value, class) = registers(operand);
    if operand == Operand::Left {
        emit!(asm; add x15, x22, INT_CLASS_WORD_OFFSET; add x16, x22, INT_CLASS_WORD_OFFSET - 4);
    }
    compare_with_int(asm, operand);
    emit!(asm
        ; csel x11, x15, x16, hs; subs x10, X(value), x23; csel x10, x10, x11, hs
        ; ldr W(class), [x10]
    );
}

/// Makes one word of the two class words, as an entry has them.
pub fn join_classes(asm: &mut Assembler) {
    emit!(asm; orr x12, x13, x12, lsl 32);
}

/// Follows [`join_classes`].
pub fn call_pair_way(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    let offset = page_of(asm, way);
    emit!(asm; ldr x11, [x10, offset]; cmp x11, x12; b.ne =>other; ldr x17, [x10, offset + 8]; blr x17);
}

pub fn call_pair_bucket(asm: &mut Assembler, hash: Hash, table: Place, miss: DynamicLabel) {
    emit!(asm; add w11, w12, w13, lsl 1);
    bucket_address(asm, 11, hash, table, 4);
    join_classes(asm);
    emit!(asm; ldp x10, x17, [x11]; cmp x10, x12; b.ne =>miss; blr x17);
}
