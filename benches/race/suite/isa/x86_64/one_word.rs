//! Guards and data caches that look at the receiver's class word.
//!
//! An unboxed receiver is in `rdx`, and a narrow entry that has been checked is in `rcx`.

use picache_testkit::asm::{Assembler, DynamicLabel, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use crate::suite::isa::Receiver;
use crate::suite::sides::{Hash, Place};
use crate::suite::vm::closures::CODE;
use crate::suite::vm::heap::VTABLE;
use crate::suite::vm::world::Target;

/// As `emit!`, with `object` naming the register that has the receiver's address. The assembler
/// gives a longer encoding to a register that is chosen at run time, which would handicap the peers.
macro_rules! emit_on {
    ($receiver:expr, $asm:ident $($code:tt)*) => {
        match $receiver {
            Receiver::Plain => emit!($asm; .alias object, rdi $($code)*),
            Receiver::Boxed => emit!($asm; .alias object, rdx $($code)*),
        }
    };
}

/// Subtracts the tag from the receiver. A borrow means that it is not an object.
pub fn unbox(asm: &mut Assembler, miss: DynamicLabel) {
    emit!(asm; mov rdx, rdi; sub rdx, r13; jb =>miss);
}

pub fn guard(asm: &mut Assembler, receiver: Receiver, class_word: u32, miss: DynamicLabel) {
    emit_on!(receiver, asm; cmp DWORD [object], class_word as i32; jne =>miss);
}

/// Carries out `target`, whose address or offset is a constant in the code.
pub fn perform(asm: &mut Assembler, receiver: Receiver, target: Target) {
    match target {
        Target::Call(callee) => asm.call(callee),
        Target::Load(offset) => emit_on!(receiver, asm; mov rax, [BYTE object + offset as i8]),
        Target::Store(offset) => emit_on!(receiver, asm; mov [BYTE object + offset as i8], rsi),
    }
}

/// Carries out a target of the same kind as `like`, whose operand is in the checked entry.
pub fn use_entry(asm: &mut Assembler, receiver: Receiver, like: Target) {
    match like {
        Target::Call(_) => emit!(asm; sar rcx, 32; add rcx, r14; call rcx),
        Target::Load(_) => emit_on!(receiver, asm; shr rcx, 32; mov rax, [object + rcx]),
        Target::Store(_) => emit_on!(receiver, asm; shr rcx, 32; mov [object + rcx], rsi),
    }
}

pub fn check_way(asm: &mut Assembler, receiver: Receiver, way: Place, other: DynamicLabel) {
    emit_on!(receiver, asm; mov rcx, [r14 + way.from_base]; cmp ecx, [object]; jne =>other);
}

pub fn check_bucket(
    asm: &mut Assembler,
    receiver: Receiver,
    hash: Hash,
    table: Place,
    miss: DynamicLabel,
) {
    emit_on!(receiver, asm
        ; imul ecx, [object], hash.multiplier as i32; shr ecx, hash.shift() as i8
        ; mov rcx, [r14 + rcx * 8 + table.from_base]; cmp ecx, [object]; jne =>miss
    );
}

pub fn check_bucket_by_header(asm: &mut Assembler, header: Place, miss: DynamicLabel) {
    read_header(asm, header);
    emit!(asm; mov rcx, [rdx + rax * 8]; cmp ecx, [rdi]; jne =>miss);
}

pub fn call_wide_way(asm: &mut Assembler, way: Place, other: DynamicLabel) {
    emit!(asm
        ; mov eax, [rdi]; cmp eax, [r14 + way.from_base]; jne =>other
        ; call QWORD [r14 + way.from_base + 8]
    );
}

pub fn call_wide_bucket(asm: &mut Assembler, hash: Hash, table: Place, miss: DynamicLabel) {
    emit!(asm
        ; mov eax, [rdi]; imul ecx, eax, hash.multiplier as i32
        ; shr ecx, hash.shift() as i8; add ecx, ecx
        ; cmp eax, [r14 + rcx * 8 + table.from_base]; jne =>miss
        ; call QWORD [r14 + rcx * 8 + table.from_base + 8]
    );
}

pub fn call_wide_bucket_by_header(asm: &mut Assembler, header: Place, miss: DynamicLabel) {
    read_header(asm, header);
    emit!(asm
        ; add eax, eax; mov ecx, [rdi]; cmp ecx, [rdx + rax * 8]; jne =>miss
        ; call QWORD [BYTE rdx + rax * 8 + 8]
    );
}

/// Puts the number of the receiver's bucket in `rax`, and the table's address in `rdx`.
fn read_header(asm: &mut Assembler, header: Place) {
    emit!(asm
        ; lea rdx, [r14 + header.from_base]
        ; mov eax, [rdi]; imul eax, [rdx]; mov ecx, [BYTE rdx + 4]; shr eax, cl
        ; add rdx, [BYTE rdx + 8]
    );
}

pub fn vtable_call(asm: &mut Assembler, slot_offset: u32) {
    emit!(asm; mov rax, [BYTE rdi + VTABLE as i8]);
    match i8::try_from(slot_offset) {
        Ok(short) => emit!(asm; call QWORD [BYTE rax + short]),
        Err(_) => emit!(asm; call QWORD [rax + slot_offset as i32]),
    }
}

/// Calls the code of an unboxed closure.
pub fn closure_call(asm: &mut Assembler) {
    emit!(asm; call QWORD [BYTE rdx + CODE as i8]);
}
