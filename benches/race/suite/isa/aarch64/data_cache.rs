//! The parts of an inline data cache. Each follows [`load_class_word`], and a way is its offset.

use super::*;
use crate::suite::hash_table::SLOT_CALLEE;

/// Compares a way's tag with the class word, and leaves the way's page in `x11`.
fn compare_way(asm: &mut Assembler, way: u32) {
    emit!(asm; add x11, x22, way >> 12, lsl 12; ldr w10, [x11, way & 0xfff]; cmp w9, w10);
}

/// Follows the way's compare.
pub fn call_way(asm: &mut Assembler, way: u32) {
    emit!(asm; ldr x11, [x11, (way & 0xfff) + SLOT_CALLEE]; blr x11);
}

pub fn first_way(asm: &mut Assembler, way: u32, others: DynamicLabel) {
    compare_way(asm, way);
    emit!(asm; b.ne =>others);
    call_way(asm, way);
}

pub fn later_way(asm: &mut Assembler, way: u32, done: DynamicLabel) {
    compare_way(asm, way);
    emit!(asm; b.ne >next);
    call_way(asm, way);
    emit!(asm; b =>done; next:);
}

pub fn branch_if_way(asm: &mut Assembler, way: u32, hit: DynamicLabel) {
    compare_way(asm, way);
    emit!(asm; b.eq =>hit);
}

pub fn global_call(asm: &mut Assembler, selector_tag: u32, probe: u64) {
    constant(asm, selector_tag.into());
    emit!(asm; eor w9, w9, w10);
    asm.call(probe);
}

/// `tables` is where all start, which is in `x22`.
pub fn table_call(asm: &mut Assembler, tables: u64, table: PerfectTable, miss: u64) {
    compare_slot(asm, tables, table);
    asm.jump_if(Condition::NotEqual, miss);
    match table.slots {
        Slots::Addresses => emit!(asm; blr x17),
        Slots::Distances => emit!(asm; add x17, x22, x17; blr x17),
        Slots::Keys | Slots::Offsets => unreachable!("the table has no callees"),
    }
}
