//! The hand-emitted stubs.

use super::*;
use crate::suite::hash_table::{HashTable, SLOT_BYTES, SLOT_CALLEE, Slot};
use crate::suite::isa::Exit;
use crate::suite::perfect_table::{PerfectTable, Slots};

pub fn guarded_body(asm: &mut Assembler, class_word: u32, callee: Body) {
    emit!(asm; cmp DWORD [BYTE rdi + CLASS_WORD as i8], class_word as i32; jne BYTE >miss);
    body(asm, callee);
    emit!(asm; miss: ; ud2);
}

pub fn chain(asm: &mut Assembler, cases: &[Slot]) {
    load_class_word(asm);
    for case in cases {
        emit!(asm; cmp eax, case.tag as i32);
        asm.jump_if(Condition::Equal, case.callee);
    }
    emit!(asm; ud2);
}

/// `slot` is the slot's address in a class whose word is zero.
pub fn vtable_stub(asm: &mut Assembler, slot: u64) {
    load_class_word(asm);
    emit!(asm; mov rcx, QWORD slot as i64; jmp QWORD [rcx + rax]);
}

/// Jumps to the callee for the tag that is where [`load_class_word`] leaves it.
pub fn probe(asm: &mut Assembler, table: &HashTable) {
    emit!(asm
        ; imul ecx, eax, table.hash.multiplier as i32
        ; mov rdx, QWORD table.slots.as_ptr() as i64
        ; shr ecx, (32 - table.hash.bits) as i8
        ; shl ecx, SLOT_BYTES.ilog2() as i8
        ; again:
        ; cmp eax, [rdx + rcx]
        ; jne BYTE >next
        ; jmp QWORD [BYTE rdx + rcx + SLOT_CALLEE as i8]
        ; next:
        ; cmp DWORD [rdx + rcx], 0
        ; lea ecx, [BYTE rcx + SLOT_BYTES as i8]
        ; jne BYTE <again
        ; ud2
    );
}

fn compare_receiver(asm: &mut Assembler, class_word: u32) {
    emit!(asm; cmp DWORD [BYTE rdi + CLASS_WORD as i8], class_word as i32);
}

/// Falls through if the receiver has this class.
pub fn guard(asm: &mut Assembler, class_word: u32, miss: u64) {
    compare_receiver(asm, class_word);
    asm.jump_if(Condition::NotEqual, miss);
}

pub fn one_case(asm: &mut Assembler, class_word: u32, exit: Exit, miss: u64) {
    compare_receiver(asm, class_word);
    exit_if_equal(asm, exit);
    asm.jump(miss);
}

/// Falls through unless [`load_class_word`] loaded this one.
pub fn case(asm: &mut Assembler, class_word: u32, exit: Exit) {
    emit!(asm; cmp eax, class_word as i32);
    exit_if_equal(asm, exit);
}

fn exit_if_equal(asm: &mut Assembler, exit: Exit) {
    match exit {
        Exit::Jump(callee) => asm.jump_if(Condition::Equal, callee),
        Exit::Load(offset) => {
            emit!(asm; jne BYTE >next);
            load_field(asm, offset);
            emit!(asm; ret; next:);
        }
    }
}

/// Follows [`load_class_word`]. `tables` is where all start, and a table of keys leads to `exit`.
pub fn table_stub(asm: &mut Assembler, tables: u64, table: PerfectTable, exit: Exit, miss: u64) {
    const LEA_RDX: &[u8] = &[0x48, 0x8d, 0x15];
    home(asm, table.hash);
    asm.relative(LEA_RDX, tables + u64::from(table.offset));
    match table.slots {
        Slots::Keys => {
            emit!(asm; cmp eax, [rdx + rcx * 4]);
            exit_if_equal(asm, exit);
        }
        Slots::Offsets => emit!(asm
            ; cmp eax, [rdx + rcx * 8]
            ; jne BYTE >next
            ; mov ecx, [BYTE rdx + rcx * 8 + 4]
            ; mov eax, [rdi + rcx]
            ; ret
            ; next:
        ),
        Slots::Distances => emit!(asm
            ; cmp eax, [rdx + rcx * 8]
            ; jne BYTE >next
            ; movsxd rcx, DWORD [BYTE rdx + rcx * 8 + 4]
            ; lea rcx, [rdx + rcx - table.offset as i32]
            ; jmp rcx
            ; next:
        ),
        Slots::Addresses => emit!(asm
            ; add ecx, ecx
            ; cmp eax, [rdx + rcx * 8]
            ; jne BYTE >next
            ; jmp QWORD [BYTE rdx + rcx * 8 + 8]
            ; next:
        ),
    }
    asm.jump(miss);
}
