//! The checks, reads and writes of `array[index]`.
//!
//! The unboxed array is in `x12`, the unboxed index in `x11`, and the address of the elements in
//! `x14`. No method runs, so `x26` is free for the tag of an int32. A write stores the sum.

use picache::{Convention, Register};
use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use super::page_of;
use crate::suite::sides::Place;
use crate::suite::vm::arrays::{ArrayKind, FIRST_ELEMENT, LENGTH};
use crate::suite::vm::boxes::INT_TAG;

/// Gives `convention` the value to store as a third argument, and the register with the tag.
pub fn for_elements(convention: Convention) -> Convention {
    convention.arguments(&[0, 1, 21].map(Register::new)).tag_in(Register::new(26), INT_TAG)
}

pub fn load_int_tag(asm: &mut Assembler) {
    asm.set_register(26, INT_TAG);
}

/// Makes the value that the next site stores, which is the number of calls so far.
pub fn next_element_value(asm: &mut Assembler) {
    emit!(asm; add x21, x21, 1);
}

/// Subtracts the tag from the index, so that one compare checks both its tag and its bound. Then
/// finds the elements.
pub fn check_index(asm: &mut Assembler, miss: DynamicLabel) {
    emit!(asm
        ; sub x11, x1, x26; ldr x13, [x12, LENGTH]; cmp x11, x13; b.hs =>miss
        ; ldr x14, [x12, FIRST_ELEMENT]
    );
}

pub fn load_kind(asm: &mut Assembler) {
    emit!(asm; ldr w9, [x12]);
}

/// Goes to `other` unless `way` has the class word that [`load_kind`] has loaded.
pub fn check_kind(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    let offset = page_of(asm, way);
    emit!(asm; ldr w13, [x10, offset]; cmp w9, w13; b.ne =>other);
}

/// As [`check_kind`], where `other` is just after the code for this kind.
pub fn check_kind_in_line(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    check_kind(asm, way, other);
}

/// Jumps over the code for the other kinds.
pub fn skip_other_kinds(asm: &mut Assembler, end: DynamicLabel) {
    emit!(asm; b =>end);
}

pub fn get_element(asm: &mut Assembler, kind: ArrayKind, miss: DynamicLabel) {
    match kind {
        ArrayKind::Values => emit!(asm; ldr x2, [x14, x11, lsl 3]; cmp x2, x23; b.eq =>miss),
        ArrayKind::Int32 => emit!(asm; ldr w2, [x14, x11, lsl 2]; orr x2, x2, x26),
        ArrayKind::Uint8 => emit!(asm; ldrb w2, [x14, x11]; orr x2, x2, x26),
    }
}

pub fn set_element(asm: &mut Assembler, kind: ArrayKind, miss: DynamicLabel) {
    match kind {
        ArrayKind::Values => emit!(asm
            ; ldr x13, [x14, x11, lsl 3]; cmp x13, x23; b.eq =>miss; str x21, [x14, x11, lsl 3]
        ),
        ArrayKind::Int32 => emit!(asm; str w21, [x14, x11, lsl 2]),
        ArrayKind::Uint8 => emit!(asm; strb w21, [x14, x11]),
    }
}
