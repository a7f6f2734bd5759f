//! The registers that every side has, the driver, and the code that surrounds a site.
//!
//! | registers | use |
//! |---|---|
//! | `x0`, `x1` | the operands, which a site leaves as they are |
//! | `x2`, and `x9` to `x17` | the result, and scratch |
//! | `x23`, `x22`, `x26` | the tag of an object, the base, and the stack's limit |
//! | `x19`, `x20`, `x24` | the next operands, the next step, and the end of the steps |
//! | `w25`, `x21` | the trips left, and the sum |
//! | `x3`, `x4` | the program's other work |
#![allow(clippy::useless_conversion, reason = "dynasm converts every operand")]

mod callees;
mod elements;
mod empty_caches;
mod one_word;
mod two_words;

pub use callees::*;
pub use elements::*;
pub use empty_caches::*;
pub use one_word::*;
pub use two_words::*;

use picache::{Convention, Register};
use picache_testkit::asm::{Assembler, Condition, DynasmApi};
use picache_testkit::emit;

use crate::suite::sides::{Hash, Place};
use crate::suite::vm::boxes::OBJECT_TAG;

pub const TAG_REGISTER: Register = Register::new(23);
pub const BASE_REGISTER: Register = Register::new(22);

/// The operands, the scratch registers and the result, as in the table above.
pub fn convention() -> Convention {
    Convention::c().arguments(&[0, 1].map(Register::new)).result_in(Register::new(2))
}

/// A C function that takes the first step, the end of the steps, the operands and the base. It calls
/// each step's function, and returns the sum of the sites' results.
pub fn driver(asm: &mut Assembler) {
    emit!(asm
        ; stp x29, x30, [sp, -80]!; stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]
        ; stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]
        ; mov x20, x0; mov x24, x1; mov x19, x2; mov x22, x3
        ; movz x23, (OBJECT_TAG >> 48) as u32, lsl 48; mov x21, xzr; mov x26, xzr; mov x1, xzr
    );
    let next_step = asm.align(32);
    emit!(asm; ldpsw x9, x25, [x20], 8; add x9, x22, x9; blr x9; cmp x20, x24);
    asm.jump_if(Condition::Below, next_step);
    emit!(asm
        ; mov x0, x21
        ; ldp x25, x26, [sp, 64]; ldp x23, x24, [sp, 48]
        ; ldp x21, x22, [sp, 32]; ldp x19, x20, [sp, 16]; ldp x29, x30, [sp], 80
        ; ret
    );
}

pub fn other_work(asm: &mut Assembler, instructions: usize) {
    for instruction in 0..instructions {
        if instruction.is_multiple_of(2) {
            emit!(asm; sub x3, x3, x4);
        } else {
            emit!(asm; add x4, x4, 3);
        }
    }
}

/// Each load moves on to the next operand, so the number that have been loaded is not needed.
pub fn load_receiver(asm: &mut Assembler, _loaded: usize) {
    emit!(asm; ldr x0, [x19], 8);
}

pub fn load_second_operand(asm: &mut Assembler, _loaded: usize) {
    emit!(asm; ldr x1, [x19], 8);
}

/// Makes the value that the next site stores, which is the number of calls so far.
pub fn next_value(asm: &mut Assembler) {
    emit!(asm; add x1, x1, 1);
}

pub fn add_result(asm: &mut Assembler) {
    emit!(asm; add x21, x21, x2);
}

/// Goes to `top` if there is another trip.
pub fn end_trip(asm: &mut Assembler, _loaded: usize, top: u64) {
    emit!(asm; subs w25, w25, 1);
    asm.jump_if(Condition::NotEqual, top);
}

/// Sets `x10`, the register for constants.
fn constant(asm: &mut Assembler, value: u32) {
    asm.set_register(10, value.into());
}

/// Sets `x10` to the page of `place`, and returns the offset in that page. This takes one
/// instruction, as adding to the base would, and reaches further.
fn page_of(asm: &mut Assembler, place: Place) -> u32 {
    const ADRP_X10: u32 = 0x9000_000a;
    let pages = (place.address >> 12).wrapping_sub(asm.here() >> 12) as u32;
    asm.ops.push_u32(ADRP_X10 | (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5);
    place.address as u32 & 0xfff
}

/// Puts the address of a bucket in `x11`, for the key in the register numbered `key`. A bucket has
/// 2 to the power of `log_bytes` bytes.
fn bucket_address(asm: &mut Assembler, key: u8, hash: Hash, table: Place, log_bytes: u32) {
    constant(asm, hash.multiplier);
    emit!(asm; mul w11, W(key), w10; lsr w11, w11, hash.shift());
    let offset = page_of(asm, table);
    emit!(asm; add x10, x10, offset; add x11, x10, x11, lsl log_bytes);
}
