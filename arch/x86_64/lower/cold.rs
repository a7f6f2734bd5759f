//! The cold stub, which finds a call's case in a [cold table](crate::stubs::cold).
//!
//! It may have only two registers, so the words that it compares wait on the stack.
//!
//! ```text
//!          mov  r10, [rdi]
//!          mov  [rsp - 40], r10         the key
//!          ...                          r11 = the origin's bucket, as if it were a case's `next`
//! next:    mov  r11, [r11 + 32]
//!          test r11, r11
//!          je   miss
//!          mov  r10, [rsp]
//!          cmp  r10, [r11 + 8]          the origin, and then the key
//!          jne  next
//!          ...
//!          cmp  qword [r11], 128        the calls
//!          jae  miss
//!          inc  qword [r11]
//!          mov  r11, [r11 + 40]         the value
//! ```

use super::Emitter;
use crate::arch::outcome::Outcome;
use crate::arch::x86_64::abi::{RSP, origin_register};
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register};
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, MachineOperand, Op};
use crate::stubs::cold::{
    CASE_CALLS, CASE_KEY, CASE_NEXT, CASE_ORIGIN, CASE_SECOND, CASE_VALUE, COLD_CALLS, ColdProbe,
    ORIGIN_MULTIPLIER,
};
use crate::stubs::key::Width;
use crate::stubs::plan::OriginSource;

impl Emitter<'_> {
    /// Emits a whole cold stub.
    pub(super) fn cold_stub(&mut self, table: ColdProbe, source: OriginSource) {
        let mut compared = self.put_keys_aside();
        self.spill_origin();
        let origin = match source {
            OriginSource::ReturnAddress => Memory(RSP, 0),
            OriginSource::Register if self.temp_is_taken => self.spilled(|area| area.origin),
            OriginSource::Register => Register(origin_register(&self.layout.registers)),
        };
        compared.insert(0, (origin, CASE_ORIGIN));

        let work = self.work;
        // This register has the origin's hash, then its bucket's address, and then each case's.
        let case = self.temp;
        self.mov(Register(work), origin);
        self.asm.multiply32(case, work, ORIGIN_MULTIPLIER.cast_signed());
        self.asm.op(Op::Shr, Width::Bits32, Register(case), Immediate(32 - i32::from(table.bits)));
        self.asm.constant(work, table.buckets);
        let bucket = Indexed { base: work, index: case, scale: 8, offset: -CASE_NEXT };
        self.op(Op::Lea, Register(case), bucket);

        let next = self.asm.label();
        let absent = self.asm.label();
        self.asm.bind(next);
        self.mov(Register(case), Memory(case, CASE_NEXT));
        self.op(Op::Test, Register(case), Register(case));
        self.asm.jump_if(JumpCondition::EQUAL, JumpTarget::Label(absent));
        for (word, offset) in compared {
            self.mov(Register(work), word);
            self.op(Op::Cmp, Register(work), Memory(case, offset));
            self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(next));
        }
        self.op(Op::Cmp, Memory(case, CASE_CALLS), Immediate(COLD_CALLS as i32));
        self.asm.jump_if(JumpCondition::ABOVE_OR_EQUAL, JumpTarget::Label(absent));
        self.asm.increment(Memory(case, CASE_CALLS));
        self.mov(Register(case), Memory(case, CASE_VALUE));
        self.jump_to_callee_or_record(case);

        self.asm.bind(absent);
        self.restore_origin();
        self.fall_into(Outcome::Miss);
        self.emit_deferred();
    }

    /// Computes the words of the key. Returns where each is, with its offset in a cold case.
    fn put_keys_aside(&mut self) -> Vec<(MachineOperand, i32)> {
        let first = self.spilled(|area| area.temporary);
        let mut words = vec![(first, CASE_KEY)];
        if self.layout.second_key.is_some() {
            self.keep_second_key();
            words.push((self.kept_second_key(), CASE_SECOND));
        }
        self.branch_on_immediates(Outcome::Key);
        self.load_key();
        self.asm.bind(self.with_key);
        self.mov(first, Register(self.work));
        words
    }
}
