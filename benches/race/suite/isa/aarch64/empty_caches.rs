//! Data caches that start empty, and their slow path.
//!
//! The address of the entry that a site has chosen is in `x11`. An entry has 16 bytes: a class word,
//! and at offset 8 a callee's address or a field's offset.

use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use super::constant;
use crate::suite::sides::Hash;

/// Chooses the entry at the address `way`, and goes to `miss` unless it has the receiver's class.
pub fn choose_way(asm: &mut Assembler, way: u64, miss: DynamicLabel) {
    asm.set_register(11, way);
    emit!(asm; ldr w9, [x0]; ldr w13, [x11]; cmp w9, w13; b.ne =>miss);
}

/// As [`choose_way`], for the receiver's bucket in the table at the address `table`.
pub fn choose_bucket(asm: &mut Assembler, hash: Hash, table: u64, miss: DynamicLabel) {
    constant(asm, hash.multiplier);
    asm.set_register(11, table);
    emit!(asm
        ; ldr w9, [x0]; mul w10, w9, w10; lsr w10, w10, hash.shift(); add x11, x11, x10, lsl 4
        ; ldr w13, [x11]; cmp w9, w13; b.ne =>miss
    );
}

pub fn call_chosen_entry(asm: &mut Assembler) {
    emit!(asm; ldr x17, [x11, 8]; blr x17);
}

pub fn load_by_chosen_entry(asm: &mut Assembler) {
    emit!(asm; ldr x13, [x11, 8]; ldr x2, [x0, x13]);
}

/// Has the [`slow_path`] at the address `routine` fill the chosen entry.
pub fn call_slow_path(asm: &mut Assembler, routine: u64, selector: u32) {
    constant(asm, selector);
    asm.set_register(17, routine);
    emit!(asm; blr x17);
}

/// A routine that calls the C function `fill` with `context`, the chosen entry, the selector and
/// the class word. It keeps the registers that are live at a site.
pub fn slow_path(asm: &mut Assembler, fill: u64, context: u64) {
    emit!(asm; stp x11, x30, [sp, -48]!; stp x0, x1, [sp, 16]; stp x3, x4, [sp, 32]);
    asm.set_register(0, context);
    asm.set_register(17, fill);
    emit!(asm
        ; mov x1, x11; mov w2, w10; mov w3, w9; blr x17
        ; ldp x3, x4, [sp, 32]; ldp x0, x1, [sp, 16]; ldp x11, x30, [sp], 48
        ; ret
    );
}
