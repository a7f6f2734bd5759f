//! Guards and data caches that look at the receiver's class word.
//!
//! An unboxed receiver is in `x12`, the class word in `w9`, and a narrow entry that has been checked
//! in `x13`.

use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use super::{bucket_address, constant, page_of};
use crate::suite::isa::Receiver;
use crate::suite::sides::{Hash, Place};
use crate::suite::vm::closures::CODE;
use crate::suite::vm::heap::VTABLE;
use crate::suite::vm::world::Target;

/// The number of the register that has the receiver's address.
fn object(receiver: Receiver) -> u8 {
    match receiver {
        Receiver::Plain => 0,
        Receiver::Boxed => 12,
    }
}

fn load_class_word(asm: &mut Assembler, receiver: Receiver) {
    emit!(asm; ldr w9, [XSP(object(receiver))]);
}

/// Subtracts the tag from the receiver. A borrow means that it is not an object.
pub fn unbox(asm: &mut Assembler, miss: DynamicLabel) {
    emit!(asm; subs x12, x0, x23; b.lo =>miss);
}

pub fn guard(asm: &mut Assembler, receiver: Receiver, class_word: u32, miss: DynamicLabel) {
    load_class_word(asm, receiver);
    constant(asm, class_word);
    emit!(asm; cmp w9, w10; b.ne =>miss);
}

/// Carries out `target`, whose address or offset is a constant in the code.
pub fn perform(asm: &mut Assembler, receiver: Receiver, target: Target) {
    let object = object(receiver);
    match target {
        Target::Call(callee) => asm.call(callee),
        Target::Load(offset) => emit!(asm; ldr x2, [XSP(object), offset]),
        Target::Store(offset) => emit!(asm; str x1, [XSP(object), offset]),
    }
}

/// Carries out a target of the same kind as `like`, whose operand is in the checked entry.
pub fn use_entry(asm: &mut Assembler, receiver: Receiver, like: Target) {
    let object = object(receiver);
    match like {
        Target::Call(_) => emit!(asm; add x17, x22, x13, asr 32; blr x17),
        Target::Load(_) => emit!(asm; lsr x13, x13, 32; ldr x2, [XSP(object), x13]),
        Target::Store(_) => emit!(asm; lsr x13, x13, 32; str x1, [XSP(object), x13]),
    }
}

pub fn check_way(asm: &mut Assembler, receiver: Receiver, way: Place, other: DynamicLabel) {
    load_class_word(asm, receiver);
    let offset = page_of(asm, way);
    emit!(asm; ldr x13, [x10, offset]; cmp w9, w13; b.ne =>other);
}

pub fn check_bucket(
    asm: &mut Assembler,
    receiver: Receiver,
    hash: Hash,
    table: Place,
    miss: DynamicLabel,
) {
    load_class_word(asm, receiver);
    constant(asm, hash.multiplier);
    emit!(asm; mul w11, w9, w10; lsr w11, w11, hash.shift());
    let offset = page_of(asm, table);
    emit!(asm; add x10, x10, offset; ldr x13, [x10, x11, lsl 3]; cmp w9, w13; b.ne =>miss);
}

pub fn check_bucket_by_header(asm: &mut Assembler, header: Place, miss: DynamicLabel) {
    read_header(asm, header);
    emit!(asm; ldr x13, [x10, x11, lsl 3]; cmp w9, w13; b.ne =>miss);
}

pub fn call_wide_way(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    load_class_word(asm, Receiver::Plain);
    let offset = page_of(asm, way);
    emit!(asm; ldr w13, [x10, offset]; cmp w9, w13; b.ne =>other; ldr x17, [x10, offset + 8]; blr x17);
}

pub fn call_wide_bucket(asm: &mut Assembler, hash: Hash, table: Place, miss: DynamicLabel) {
    load_class_word(asm, Receiver::Plain);
    bucket_address(asm, 9, hash, table, 4);
    emit!(asm; ldp x13, x17, [x11]; cmp w9, w13; b.ne =>miss; blr x17);
}

pub fn call_wide_bucket_by_header(asm: &mut Assembler, header: Place, miss: DynamicLabel) {
    read_header(asm, header);
    emit!(asm; add x11, x10, x11, lsl 4; ldp x13, x17, [x11]; cmp w9, w13; b.ne =>miss; blr x17);
}

/// Puts the number of the receiver's bucket in `x11`, and the table's address in `x10`.
fn read_header(asm: &mut Assembler, header: Place) {
    load_class_word(asm, Receiver::Plain);
    let offset = page_of(asm, header);
    emit!(asm
        ; add x10, x10, offset; ldp w11, w13, [x10]; ldr x14, [x10, 8]
        ; mul w11, w9, w11; lsr w11, w11, w13; add x10, x10, x14
    );
}

pub fn vtable_call(asm: &mut Assembler, slot_offset: u32) {
    emit!(asm; ldr x9, [x0, VTABLE]; ldr x9, [x9, slot_offset]; blr x9);
}

/// Calls the code of an unboxed closure.
pub fn closure_call(asm: &mut Assembler) {
    emit!(asm; ldr x17, [x12, CODE]; blr x17);
}
