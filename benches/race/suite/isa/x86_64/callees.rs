//! The code of methods. `Body::result` says what each computes.

use picache_testkit::asm::{Assembler, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use crate::suite::vm::callees::Body;
use crate::suite::vm::closures::CAPTURED;
use crate::suite::vm::heap::{LAST_RESULT, field_offset};

pub fn body(asm: &mut Assembler, body: Body) {
    let offset = |field| field_offset(field) as i8;
    match body {
        Body::Getter { field } => emit!(asm; mov rax, [BYTE rdi + offset(field)]; ret),
        Body::Tiny { salt } => {
            emit!(asm; mov eax, [BYTE rdi + offset(0)]; xor eax, salt as i32; ret)
        }
        Body::Operator { salt } => emit!(asm; lea eax, [rdi + rsi]; xor eax, salt as i32; ret),
        Body::Closure { salt } => emit!(asm
            ; mov rax, rdi; sub rax, r13; mov eax, [BYTE rax + CAPTURED as i8]; xor eax, salt as i32; ret
        ),
        Body::Realistic { fields: [first, second, third], salt, additions, cold_bytes } => {
            emit!(asm
                ; push rbp; mov rbp, rsp; push rbx
                ; cmp rsp, r10; jb BYTE >cold
                ; mov ebx, [BYTE rdi + offset(second)]; test ebx, ebx; js BYTE >cold
                ; imul eax, [BYTE rdi + offset(first)], salt as i32; sub eax, ebx
                ; mov edx, eax; shr edx, 11; add eax, edx; xor eax, [BYTE rdi + offset(third)]
            );
            for _ in 0..additions {
                emit!(asm; add eax, salt as i32);
            }
            emit!(asm; mov [BYTE rdi + LAST_RESULT as i8], eax; pop rbx; pop rbp; ret; cold:);
            for _ in 0..cold_bytes {
                asm.trap();
            }
        }
    }
}
