//! Data caches that start empty, and their slow path.
//!
//! The address of the entry that a site has chosen is in `rcx`. An entry has 16 bytes: a class word,
//! and at offset 8 a callee's address or a field's offset.

use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use crate::suite::sides::Hash;

/// Chooses the entry at the address `way`, and goes to `miss` unless it has the receiver's class.
pub fn choose_way(asm: &mut Assembler, way: u64, miss: DynamicLabel) {
    emit!(asm; mov eax, [rdi]; mov rcx, QWORD way as i64; cmp eax, [rcx]; jne =>miss);
}

/// As [`choose_way`], for the receiver's bucket in the table at the address `table`.
pub fn choose_bucket(asm: &mut Assembler, hash: Hash, table: u64, miss: DynamicLabel) {
    emit!(asm
        ; mov eax, [rdi]; imul edx, eax, hash.multiplier as i32
        ; shr edx, hash.shift() as i8; shl edx, 4
        ; mov rcx, QWORD table as i64; add rcx, rdx
        ; cmp eax, [rcx]; jne =>miss
    );
}

pub fn call_chosen_entry(asm: &mut Assembler) {
    emit!(asm; call QWORD [BYTE rcx + 8]);
}

pub fn load_by_chosen_entry(asm: &mut Assembler) {
    emit!(asm; mov rax, [BYTE rcx + 8]; mov rax, [rdi + rax]);
}

/// Has the [`slow_path`] at the address `routine` fill the chosen entry.
pub fn call_slow_path(asm: &mut Assembler, routine: u64, selector: u32) {
    emit!(asm; mov edx, selector as i32; mov r8, QWORD routine as i64; call r8);
}

/// A routine that calls the C function `fill` with `context`, the chosen entry, the selector and
/// the class word. It keeps the registers that are live at a site.
pub fn slow_path(asm: &mut Assembler, fill: u64, context: u64) {
    // An odd number of pushes aligns the stack.
    emit!(asm
        ; push rdi; push rsi; push rcx; push r9; push r10; push r11; push rax
        ; mov rdi, QWORD context as i64; mov rsi, rcx; mov ecx, eax
        ; mov rax, QWORD fill as i64; call rax
        ; pop rax; pop r11; pop r10; pop r9; pop rcx; pop rsi; pop rdi
        ; ret
    );
}
