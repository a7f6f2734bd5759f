//! Data caches for `object[name]` and for operators. An operator's class words go in `eax` and `edx`.

use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use crate::suite::sides::keyed::Branches;
use crate::suite::sides::operator::Operand;
use crate::suite::sides::{Hash, Place};
use crate::suite::vm::world::INT_CLASS_WORD_OFFSET;

/// Reads the named field of an unboxed receiver.
pub fn keyed_load(
    asm: &mut Assembler,
    hash: Hash,
    table: Place,
    branches: Branches,
    miss: DynamicLabel,
) {
    emit!(asm
        ; mov eax, [rdx]; lea ecx, [rax + rsi]; imul ecx, ecx, hash.multiplier as i32
        ; shr ecx, hash.shift() as i8; add ecx, ecx; lea rcx, [r14 + rcx * 8 + table.from_base]
    );
    match branches {
        Branches::One => emit!(asm
            ; mov r8, [rcx]; xor r8, rsi; xor eax, [BYTE rcx + 8]; or rax, r8; jne =>miss
        ),
        Branches::Two => emit!(asm
            ; cmp rsi, [rcx]; jne =>miss; cmp eax, [BYTE rcx + 8]; jne =>miss
        ),
    }
    emit!(asm; mov eax, [BYTE rcx + 12]; mov rax, [rdx + rax]);
}

/// Finds the class word of a number, or goes to `object`.
pub fn class_of_number(asm: &mut Assembler, operand: Operand, object: DynamicLabel) {
    match operand {
        Operand::Left => emit!(asm; cmp rdi, r13; jae =>object; cmp rdi, [r14]; sbb eax, eax),
        Operand::Right => emit!(asm; cmp rsi, r13; jae =>object; cmp rsi, [r14]; sbb edx, edx),
    }
}

/// Follows the branch in [`class_of_number`].
pub fn class_of_object(asm: &mut Assembler, operand: Operand) {
    match operand {
        Operand::Left => emit!(asm; mov rax, rdi; sub rax, r13; mov eax, [rax]),
        Operand::Right => emit!(asm; mov rdx, rsi; sub rdx, r13; mov edx, [rdx]),
    }
}

/// Loads the class word with no branch: from the object, or from the base if it is a number.
pub fn class_of_any(asm: &mut Assembler, operand: Operand) {
    let int = INT_CLASS_WORD_OFFSET as i8;
    match operand {
        Operand::Left => emit!(asm
            ; cmp rdi, [r14]; sbb rax, rax; lea rax, [BYTE r14 + rax * 4 + int]
            ; mov rcx, rdi; sub rcx, r13; cmovae rax, rcx; mov eax, [rax]
        ),
        Operand::Right => emit!(asm
            ; cmp rsi, [r14]; sbb rdx, rdx; lea rdx, [BYTE r14 + rdx * 4 + int]
            ; mov rcx, rsi; sub rcx, r13; cmovae rdx, rcx; mov edx, [rdx]
        ),
    }
}

/// Makes one word of the two class words, as an entry has them.
pub fn join_classes(asm: &mut Assembler) {
    emit!(asm; shl rax, 32; or rax, rdx);
}

/// Follows [`join_classes`].
pub fn call_pair_way(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    emit!(asm; cmp rax, [r14 + way.from_base]; jne =>other; call QWORD [r14 + way.from_base + 8]);
}

pub fn call_pair_bucket(asm: &mut Assembler, hash: Hash, table: Place, miss: DynamicLabel) {
    emit!(asm
        ; lea ecx, [rax + rdx * 2]; imul ecx, ecx, hash.multiplier as i32
        ; shr ecx, hash.shift() as i8; add ecx, ecx
    );
    join_classes(asm);
    emit!(asm
        ; cmp rax, [r14 + rcx * 8 + table.from_base]; jne =>miss
        ; call QWORD [r14 + rcx * 8 + table.from_base + 8]
    );
}
