//! The JavaScript-like VM's code. Operands are in `rdi` and `rsi`, and `r13` has the object tag.
//!
//! A peer keeps the object in `rcx`, its shape in `edx` and a cache entry in `rax`. For an operator
//! the classes are in `eax` and `edx`.

use super::*;
use crate::suite::js::operator_peer::{INT_CLASS_AT, Operand};
use crate::suite::js::property::Access;
use crate::suite::js::property_peer::{TABLE_BITS, Way};
use crate::suite::js::values::{OBJECT, Unbox};

pub const TAG_REGISTER: picache::Register = picache::Register::new(13);

pub fn pin_tag(asm: &mut Assembler) {
    emit!(asm; mov r13, QWORD OBJECT as i64);
}

pub fn next_operands(asm: &mut Assembler) {
    emit!(asm; add rbx, 16; mov rdi, [rbx - 16]; mov rsi, [rbx - 8]);
}

/// The value to store differs every time, and is a double as far as its box goes.
pub fn cursor_as_value(asm: &mut Assembler) {
    emit!(asm; mov rsi, rbx);
}

pub fn unbox(asm: &mut Assembler, how: Unbox, slow: DynamicLabel) {
    emit!(asm; mov rcx, rdi);
    match how {
        Unbox::Pinned => emit!(asm; sub rcx, r13; jb =>slow),
        Unbox::Shifted => {
            // The assembler would give `cmp cx, -1` a 16-bit immediate, which stalls Intel's decoders.
            const CMP_CX: [u8; 4] = [0x66, 0x83, 0xf9, (OBJECT >> 48) as u8];
            emit!(asm; rol rcx, 16);
            asm.bytes(&CMP_CX);
            emit!(asm; jne =>slow; shr rcx, 16);
        }
    }
}

/// One load brings both the cached shape and the offset.
pub fn guard_shape(asm: &mut Assembler, access: Access, way: Way, others: DynamicLabel) {
    match access {
        Access::Inherit => emit!(asm; mov eax, [r14 + way.narrow as i32]),
        _ => emit!(asm; mov rax, [r14 + way.wide as i32]),
    }
    emit!(asm; cmp eax, [rcx]; jne =>others);
}

pub fn access(asm: &mut Assembler, access: Access, way: Way) {
    match access {
        Access::Get => emit!(asm; shr rax, 32; mov rax, [rcx + rax]),
        Access::Set => emit!(asm; shr rax, 32; mov [rcx + rax], rsi),
        Access::Add => emit!(asm
            ; shr rax, 32; mov [rcx + rax], rsi
            ; mov eax, [r14 + way.narrow as i32]; mov [rcx], eax
        ),
        Access::Inherit => emit!(asm; mov rax, [r14 + way.wide as i32]; mov rax, [rax]),
    }
}

pub fn load_shape(asm: &mut Assembler) {
    emit!(asm; mov edx, [rcx]);
}

pub fn try_way(asm: &mut Assembler, way: u32, hit: DynamicLabel) {
    emit!(asm; mov rax, [r14 + way as i32]; cmp eax, edx; je =>hit);
}

/// At `table` are the site's multiplier, and the index of its table's first word.
pub fn try_table(asm: &mut Assembler, table: u32, hit: DynamicLabel) {
    emit!(asm
        ; mov eax, [r14 + table as i32]; imul eax, edx; shr eax, (32 - TABLE_BITS) as i8
        ; add eax, [r14 + table as i32 + 4]
        ; mov rax, [r14 + rax * 8]; cmp eax, edx; je =>hit
    );
}

pub fn keyed_get(asm: &mut Assembler, hash: Hash, slow: DynamicLabel) {
    emit!(asm
        ; lea eax, [rdx + rsi]; imul eax, eax, hash.multiplier as i32
        ; shr eax, (32 - hash.bits) as i8; add eax, eax
        ; cmp rsi, [r14 + rax * 8]; jne =>slow
        ; mov rax, [BYTE r14 + rax * 8 + 8]; cmp eax, edx; jne =>slow
        ; shr rax, 32; mov rax, [rcx + rax]
    );
}

pub fn class_of_number(asm: &mut Assembler, operand: Operand, object: DynamicLabel) {
    match operand {
        Operand::Left => emit!(asm; cmp rdi, r13; jae =>object; cmp rdi, [r14]; sbb eax, eax),
        Operand::Right => emit!(asm; cmp rsi, r13; jae =>object; cmp rsi, [r14]; sbb edx, edx),
    }
}

pub fn class_of_object(asm: &mut Assembler, operand: Operand) {
    match operand {
        Operand::Left => emit!(asm; mov rax, rdi; sub rax, r13; mov eax, [rax]),
        Operand::Right => emit!(asm; mov rdx, rsi; sub rdx, r13; mov edx, [rdx]),
    }
}

/// Loads from the object, or from a stand-in for the number.
pub fn class_of_any(asm: &mut Assembler, operand: Operand) {
    match operand {
        Operand::Left => emit!(asm
            ; cmp rdi, [r14]; sbb rax, rax; lea rax, [BYTE r14 + rax * 4 + INT_CLASS_AT as i8]
            ; mov rcx, rdi; sub rcx, r13; cmovae rax, rcx; mov eax, [rax]
        ),
        Operand::Right => emit!(asm
            ; cmp rsi, [r14]; sbb rdx, rdx; lea rdx, [BYTE r14 + rdx * 4 + INT_CLASS_AT as i8]
            ; mov rcx, rsi; sub rcx, r13; cmovae rdx, rcx; mov edx, [rdx]
        ),
    }
}

pub fn join_classes(asm: &mut Assembler) {
    emit!(asm; shl rax, 32; or rax, rdx);
}

/// Follows [`join_classes`].
pub fn pair_call(asm: &mut Assembler, way: u32, others: DynamicLabel) {
    emit!(asm; cmp rax, [r14 + way as i32]; jne =>others; call QWORD [r14 + way as i32 + 8]);
}

pub fn pair_table_call(asm: &mut Assembler, table: u32, hash: Hash, slow: DynamicLabel) {
    emit!(asm
        ; lea ecx, [rax + rdx * 2]; imul ecx, ecx, hash.multiplier as i32
        ; shr ecx, (32 - hash.bits) as i8; add ecx, ecx
    );
    join_classes(asm);
    emit!(asm
        ; cmp rax, [r14 + rcx * 8 + table as i32]; jne =>slow
        ; call QWORD [r14 + rcx * 8 + table as i32 + 8]
    );
}

pub fn operator_body(asm: &mut Assembler, salt: u32) {
    emit!(asm; lea eax, [rdi + rsi]; xor eax, salt as i32; ret);
}

/// The int32 at `offset` from the cursor, XOR `value`.
pub fn combine_operand(asm: &mut Assembler, offset: u32, value: u32) {
    emit!(asm; mov eax, [rbx + offset as i32]; xor eax, value as i32);
}

pub fn advance(asm: &mut Assembler, bytes: u32) {
    emit!(asm; add rbx, bytes as i32);
}
