//! The checks, reads and writes of `array[index]`.
//!
//! The unboxed array is in `rdx`, the unboxed index in `rcx`, and the address of the elements in
//! `rax`. No method runs, so `r10` is free for the tag of an int32. A write stores the sum.

use picache::{Convention, Register};
use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use crate::suite::sides::Place;
use crate::suite::vm::arrays::{ArrayKind, FIRST_ELEMENT, LENGTH};
use crate::suite::vm::boxes::INT_TAG;

/// Gives `convention` the value to store as a third argument, and the register with the tag.
pub fn for_elements(convention: Convention) -> Convention {
    let convention = convention.arguments(&[7, 6, 12].map(Register::new));
    convention.data_in(Register::new(8)).tag_in(Register::new(10), INT_TAG)
}

pub fn load_int_tag(asm: &mut Assembler) {
    emit!(asm; mov r10, QWORD INT_TAG as i64);
}

/// Makes the value that the next site stores, which is the number of calls so far.
pub fn next_element_value(asm: &mut Assembler) {
    emit!(asm; inc r12);
}

/// Subtracts the tag from the index, so that one compare checks both its tag and its bound. Then
/// finds the elements.
pub fn check_index(asm: &mut Assembler, miss: DynamicLabel) {
    emit!(asm
        ; mov rcx, rsi; sub rcx, r10; cmp rcx, [BYTE rdx + LENGTH as i8]; jae =>miss
        ; mov rax, [BYTE rdx + FIRST_ELEMENT as i8]
    );
}

pub fn load_kind(asm: &mut Assembler) {
    emit!(asm; mov r8d, [rdx]);
}

/// Goes to `other` unless `way` has the class word that [`load_kind`] has loaded.
pub fn check_kind(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    emit!(asm; cmp r8d, [r14 + way.from_base]; jne =>other);
}

/// As [`check_kind`], where `other` is just after the code for this kind.
pub fn check_kind_in_line(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    emit!(asm; cmp r8d, [r14 + way.from_base]; jne BYTE =>other);
}

/// Jumps over the code for the other kinds.
pub fn skip_other_kinds(asm: &mut Assembler, end: DynamicLabel) {
    emit!(asm; jmp BYTE =>end);
}

pub fn get_element(asm: &mut Assembler, kind: ArrayKind, miss: DynamicLabel) {
    match kind {
        ArrayKind::Values => emit!(asm; mov rax, [rax + rcx * 8]; cmp rax, r13; je =>miss),
        ArrayKind::Int32 => emit!(asm; mov eax, [rax + rcx * 4]; or rax, r10),
        ArrayKind::Uint8 => emit!(asm; movzx eax, BYTE [rax + rcx]; or rax, r10),
    }
}

pub fn set_element(asm: &mut Assembler, kind: ArrayKind, miss: DynamicLabel) {
    match kind {
        ArrayKind::Values => {
            emit!(asm; cmp r13, [rax + rcx * 8]; je =>miss; mov [rax + rcx * 8], r12)
        }
        ArrayKind::Int32 => emit!(asm; mov [rax + rcx * 4], r12d),
        ArrayKind::Uint8 => emit!(asm; mov [rax + rcx], r12b),
    }
}
