//! The hand-emitted stubs.

use super::*;
use crate::suite::hash_table::{HashTable, SLOT_BYTES, SLOT_CALLEE, Slot};
use crate::suite::isa::Exit;

fn compare_class_word(asm: &mut Assembler, class_word: u32) {
    if class_word < 1 << 12 {
        return emit!(asm; cmp w9, class_word);
    }
    constant(asm, class_word.into());
    emit!(asm; cmp w9, w10);
}

pub fn guarded_body(asm: &mut Assembler, class_word: u32, callee: Body) {
    load_class_word(asm);
    compare_class_word(asm, class_word);
    emit!(asm; b.ne >miss);
    body(asm, callee);
    emit!(asm; miss: ; brk 0);
}

pub fn chain(asm: &mut Assembler, cases: &[Slot]) {
    load_class_word(asm);
    for case in cases {
        compare_class_word(asm, case.tag);
        asm.jump_if(Condition::Equal, case.callee);
    }
    emit!(asm; brk 0);
}

/// `slot` is the slot's address in a class whose word is zero.
pub fn vtable_stub(asm: &mut Assembler, slot: u64) {
    load_class_word(asm);
    constant(asm, slot);
    emit!(asm; ldr x17, [x10, x9]; br x17);
}

/// Jumps to the callee for the tag that is where [`load_class_word`] leaves it.
pub fn probe(asm: &mut Assembler, table: &HashTable) {
    const { assert!(SLOT_CALLEE == 8, "one `ldp` reads a slot") };
    constant(asm, table.hash.multiplier.into());
    emit!(asm; mul w11, w9, w10; lsr w11, w11, 32 - table.hash.bits);
    constant(asm, table.slots.as_ptr() as u64);
    emit!(asm
        ; add x11, x10, x11, lsl SLOT_BYTES.ilog2()
        ; again:
        ; ldp x10, x17, [x11], SLOT_BYTES as i32
        ; cmp w9, w10
        ; b.ne >next
        ; br x17
        ; next:
        ; cbnz w10, <again
        ; brk 0
    );
}

/// Falls through if the receiver has this class.
pub fn guard(asm: &mut Assembler, class_word: u32, miss: u64) {
    load_class_word(asm);
    compare_class_word(asm, class_word);
    asm.jump_if(Condition::NotEqual, miss);
}

pub fn one_case(asm: &mut Assembler, class_word: u32, exit: Exit, miss: u64) {
    load_class_word(asm);
    case(asm, class_word, exit);
    asm.jump(miss);
}

/// Falls through unless [`load_class_word`] loaded this one.
pub fn case(asm: &mut Assembler, class_word: u32, exit: Exit) {
    compare_class_word(asm, class_word);
    exit_if_equal(asm, exit);
}

fn exit_if_equal(asm: &mut Assembler, exit: Exit) {
    match exit {
        Exit::Jump(callee) => asm.jump_if(Condition::Equal, callee),
        Exit::Load(offset) => emit!(asm; b.ne >next; ldr w0, [x0, offset]; ret; next:),
    }
}

/// Follows [`load_class_word`]. `tables` is where all start, and a table of keys leads to `exit`.
pub fn table_stub(asm: &mut Assembler, tables: u64, table: PerfectTable, exit: Exit, miss: u64) {
    compare_slot(asm, tables, table);
    match table.slots {
        Slots::Keys => exit_if_equal(asm, exit),
        Slots::Offsets => emit!(asm; b.ne >next; ldr w0, [x0, x17]; ret; next:),
        Slots::Distances => {
            address(asm, tables);
            emit!(asm; b.ne >next; add x17, x10, x17; br x17; next:);
        }
        Slots::Addresses => emit!(asm; b.ne >next; br x17; next:),
    }
    asm.jump(miss);
}
