//! The parts of an inline data cache. Each follows [`load_class_word`], and a way is its offset.

use super::*;
use crate::suite::hash_table::SLOT_CALLEE;
use crate::suite::perfect_table::{PerfectTable, Slots};

pub fn call_way(asm: &mut Assembler, way: u32) {
    emit!(asm; call QWORD [r14 + (way + SLOT_CALLEE) as i32]);
}

pub fn first_way(asm: &mut Assembler, way: u32, others: DynamicLabel) {
    emit!(asm; cmp eax, [r14 + way as i32]; jne =>others);
    call_way(asm, way);
}

pub fn later_way(asm: &mut Assembler, way: u32, done: DynamicLabel) {
    emit!(asm; cmp eax, [r14 + way as i32]; jne BYTE >next);
    call_way(asm, way);
    emit!(asm; jmp =>done; next:);
}

pub fn branch_if_way(asm: &mut Assembler, way: u32, hit: DynamicLabel) {
    emit!(asm; cmp eax, [r14 + way as i32]; je =>hit);
}

pub fn global_call(asm: &mut Assembler, selector_tag: u32, probe: u64) {
    emit!(asm; xor eax, selector_tag as i32);
    asm.call(probe);
}

/// `_tables` is where all start, which is in `r14`.
pub fn table_call(asm: &mut Assembler, _tables: u64, table: PerfectTable, miss: u64) {
    let offset = table.offset as i32;
    home(asm, table.hash);
    if table.slots == Slots::Addresses {
        emit!(asm; add ecx, ecx);
    }
    emit!(asm; cmp eax, [r14 + rcx * 8 + offset]);
    asm.jump_if(Condition::NotEqual, miss);
    match table.slots {
        Slots::Addresses => emit!(asm; call QWORD [r14 + rcx * 8 + offset + 8]),
        Slots::Distances => {
            emit!(asm; movsxd rcx, DWORD [r14 + rcx * 8 + offset + 4]; add rcx, r14; call rcx);
        }
        Slots::Keys | Slots::Offsets => unreachable!("the table has no callees"),
    }
}
