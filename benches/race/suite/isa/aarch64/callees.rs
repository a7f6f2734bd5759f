//! The code of methods. `Body::result` says what each computes.

use picache_testkit::asm::{Assembler, DynasmApi, DynasmLabelApi};
use picache_testkit::emit;

use super::constant;
use crate::suite::vm::callees::Body;
use crate::suite::vm::closures::CAPTURED;
use crate::suite::vm::heap::{LAST_RESULT, field_offset};

pub fn body(asm: &mut Assembler, body: Body) {
    match body {
        Body::Getter { field } => emit!(asm; ldr x2, [x0, field_offset(field)]; ret),
        Body::Tiny { salt } => {
            constant(asm, salt);
            emit!(asm; ldr w2, [x0, field_offset(0)]; eor w2, w2, w10; ret);
        }
        Body::Operator { salt } => {
            constant(asm, salt);
            emit!(asm; add w2, w0, w1; eor w2, w2, w10; ret);
        }
        Body::Closure { salt } => {
            constant(asm, salt);
            emit!(asm; sub x9, x0, x23; ldr w2, [x9, CAPTURED]; eor w2, w2, w10; ret);
        }
        Body::Realistic { fields, salt, additions, cold_bytes } => {
            let [first, second, third] = fields.map(field_offset);
            asm.enter();
            constant(asm, salt);
            emit!(asm
                ; mov x29, sp; cmp x29, x26; b.lo >cold
                ; ldr w9, [x0, second]; tbnz w9, 31, >cold
                ; ldr w2, [x0, first]; mul w2, w2, w10; sub w2, w2, w9
                ; add w2, w2, w2, lsr 11; ldr w9, [x0, third]; eor w2, w2, w9
            );
            for _ in 0..additions {
                emit!(asm; add w2, w2, w10);
            }
            emit!(asm; str w2, [x0, LAST_RESULT]);
            asm.leave();
            emit!(asm; cold:);
            for _ in 0..cold_bytes / 4 {
                asm.trap();
            }
        }
    }
}
