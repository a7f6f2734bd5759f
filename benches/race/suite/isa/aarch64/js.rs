//! The JavaScript-like VM's code. Operands are in `x0` and `x1`, and `x23` has the object tag.
//!
//! A peer keeps the object in `x12`, its shape in `w9` and a cache entry in `x13`. For an operator
//! the classes are in `w12` and `w13`.

use super::*;
use crate::suite::hash_table::Hash;
use crate::suite::js::operator_peer::{INT_CLASS_AT, Operand};
use crate::suite::js::property::Access;
use crate::suite::js::property_peer::{TABLE_BITS, Way};
use crate::suite::js::values::{INT, OBJECT, Unbox};

/// A register and an offset from it, for a load of `size` bytes at `offset` in the data.
fn reach(asm: &mut Assembler, offset: u32, size: u32) -> (u8, u32) {
    if offset < size << 12 {
        return (22, offset);
    }
    emit!(asm; add x11, x22, offset >> 12, lsl 12);
    (11, offset & 0xfff)
}

fn load64(asm: &mut Assembler, to: u8, offset: u32) {
    let (base, offset) = reach(asm, offset, 8);
    emit!(asm; ldr X(to), [XSP(base), offset]);
}

fn load32(asm: &mut Assembler, to: u8, offset: u32) {
    let (base, offset) = reach(asm, offset, 4);
    emit!(asm; ldr W(to), [XSP(base), offset]);
}

/// Turns the tag in `w11` into the address of its 16-byte slot, in a table at the data's start.
fn slot_address(asm: &mut Assembler, hash: Hash) {
    constant(asm, hash.multiplier.into());
    emit!(asm; mul w11, w11, w10; lsr w11, w11, 32 - hash.bits; add x11, x22, x11, lsl 4);
}

pub const TAG_REGISTER: picache::Register = picache::Register::new(23);

pub fn pin_tag(asm: &mut Assembler) {
    emit!(asm; movz x23, (OBJECT >> 48) as u32, lsl 48);
}

pub fn next_operands(asm: &mut Assembler) {
    emit!(asm; ldp x0, x1, [x19], 16);
}

/// The value to store differs every time, and is a double as far as its box goes.
pub fn cursor_as_value(asm: &mut Assembler) {
    emit!(asm; mov x1, x19);
}

pub fn unbox(asm: &mut Assembler, how: Unbox, slow: DynamicLabel) {
    match how {
        Unbox::Pinned => emit!(asm; subs x12, x0, x23; b.lo =>slow),
        Unbox::Shifted => emit!(asm; mvn x10, x0, asr 48; cbnz x10, =>slow; ubfx x12, x0, 0, 48),
    }
}

/// One load brings both the cached shape and the offset.
pub fn guard_shape(asm: &mut Assembler, access: Access, way: Way, others: DynamicLabel) {
    match access {
        Access::Inherit => load32(asm, 13, way.narrow),
        _ => load64(asm, 13, way.wide),
    }
    emit!(asm; ldr w9, [x12]; cmp w9, w13; b.ne =>others);
}

pub fn access(asm: &mut Assembler, access: Access, way: Way) {
    match access {
        Access::Get => emit!(asm; lsr x13, x13, 32; ldr x0, [x12, x13]),
        Access::Set => emit!(asm; lsr x13, x13, 32; str x1, [x12, x13]),
        Access::Add => {
            load32(asm, 9, way.narrow);
            // Other threads must see the value first, as they do with ours.
            emit!(asm; lsr x13, x13, 32; str x1, [x12, x13]; stlr w9, [x12]);
        }
        Access::Inherit => {
            load64(asm, 13, way.wide);
            emit!(asm; ldr x0, [x13]);
        }
    }
}

pub fn load_shape(asm: &mut Assembler) {
    emit!(asm; ldr w9, [x12]);
}

pub fn try_way(asm: &mut Assembler, way: u32, hit: DynamicLabel) {
    load64(asm, 13, way);
    emit!(asm; cmp w9, w13; b.eq =>hit);
}

/// At `table` are the site's multiplier, and the index of its table's first word.
pub fn try_table(asm: &mut Assembler, table: u32, hit: DynamicLabel) {
    load64(asm, 10, table);
    emit!(asm
        ; mul w11, w9, w10; lsr w11, w11, 32 - TABLE_BITS; add x11, x11, x10, lsr 32
        ; ldr x13, [x22, x11, lsl 3]; cmp w9, w13; b.eq =>hit
    );
}

pub fn keyed_get(asm: &mut Assembler, hash: Hash, slow: DynamicLabel) {
    emit!(asm; add w11, w9, w1);
    slot_address(asm, hash);
    emit!(asm
        ; ldp x10, x13, [x11]; cmp x10, x1; ccmp w9, w13, 0, eq; b.ne =>slow
        ; lsr x13, x13, 32; ldr x0, [x12, x13]
    );
}

/// The operand's register, and its class's.
fn registers(operand: Operand) -> (u8, u8) {
    match operand {
        Operand::Left => (0, 12),
        Operand::Right => (1, 13),
    }
}

/// The left operand comes first, and leaves the tag in `x14` for the right.
fn compare_with_int(asm: &mut Assembler, operand: Operand) {
    if operand == Operand::Left {
        emit!(asm; movz x14, (INT >> 48) as u32, lsl 48);
    }
    emit!(asm; cmp X(registers(operand).0), x14);
}

pub fn class_of_number(asm: &mut Assembler, operand: Operand, object: DynamicLabel) {
    let (value, class) = registers(operand);
    compare_with_int(asm, operand);
    emit!(asm; csetm W(class), lo; subs x10, X(value), x23; b.hs =>object);
}

/// Follows the branch in [`class_of_number`].
pub fn class_of_object(asm: &mut Assembler, operand: Operand) {
    emit!(asm; ldr W(registers(operand).1), [x10]);
}

/// Loads from the object, or from a stand-in for the number.
pub fn class_of_any(asm: &mut Assembler, operand: Operand) {
    let (value, class) = registers(operand);
    if operand == Operand::Left {
        emit!(asm; add x15, x22, INT_CLASS_AT; add x16, x22, INT_CLASS_AT - 4);
    }
    compare_with_int(asm, operand);
    emit!(asm
        ; csel x11, x15, x16, hs; subs x10, X(value), x23; csel x10, x10, x11, hs
        ; ldr W(class), [x10]
    );
}

pub fn join_classes(asm: &mut Assembler) {
    emit!(asm; orr x12, x13, x12, lsl 32);
}

/// Follows [`join_classes`].
pub fn pair_call(asm: &mut Assembler, way: u32, others: DynamicLabel) {
    let (base, way) = reach(asm, way, 8);
    emit!(asm
        ; ldr x10, [XSP(base), way]; cmp x10, x12; b.ne =>others
        ; ldr x17, [XSP(base), way + 8]; blr x17
    );
}

pub fn pair_table_call(asm: &mut Assembler, table: u32, hash: Hash, slow: DynamicLabel) {
    emit!(asm; add w11, w12, w13, lsl 1);
    slot_address(asm, hash);
    join_classes(asm);
    emit!(asm; ldr x10, [x11, table]; cmp x10, x12; b.ne =>slow; ldr x17, [x11, table + 8]; blr x17);
}

pub fn operator_body(asm: &mut Assembler, salt: u32) {
    constant(asm, salt.into());
    emit!(asm; add w0, w0, w1; eor w0, w0, w10; ret);
}

/// The int32 at `offset` from the cursor, XOR `value`.
pub fn combine_operand(asm: &mut Assembler, offset: u32, value: u32) {
    constant(asm, value.into());
    emit!(asm; ldr w0, [x19, offset]; eor w0, w0, w10);
}

pub fn advance(asm: &mut Assembler, bytes: u32) {
    constant(asm, bytes.into());
    emit!(asm; add x19, x19, x10);
}
