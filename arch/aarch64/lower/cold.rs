//! The cold stub, which finds a call's case in a [cold table](crate::stubs::cold).
//!
//! ```text
//!          ldr  x10, [x0]             the key
//!          ...                        x9 = the address of the origin's bucket
//!          eor  x17, x10, x10         zero, but only once the key has been loaded
//!          add  x9, x9, x17
//!          ldr  x17, [x9]
//! next:    cbz  x17, miss
//!          mov  x9, x17
//!          ldr  x17, [x9, #8]         the origin, and then the key
//!          cmp  x17, x30
//!          b.ne other
//!          ...                        the calls, and then the value
//! other:   ldr  x17, [x9, #32]
//!          b    next
//! ```
//!
//! Every load has its address from the one before, back to those of the key. So a case is read
//! after the pointer to it, and an action's loads come after the key's (rule `key-before-action`).

use super::{Emitter, WORK};
use crate::arch::aarch64::abi::{JUMP, LINK_REGISTER, ORIGIN};
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{JumpCondition, JumpTarget, Op, Reg, Transfer};
use crate::arch::outcome::Outcome;
use crate::stubs::cold::{
    CASE_CALLS, CASE_KEY, CASE_NEXT, CASE_ORIGIN, CASE_SECOND, CASE_VALUE, COLD_CALLS, ColdProbe,
    ORIGIN_MULTIPLIER,
};
use crate::stubs::key::Width;
use crate::stubs::plan::OriginSource;
use crate::stubs::program::Size;

impl Emitter<'_> {
    /// Emits a whole cold stub.
    pub(super) fn cold_stub(&mut self, table: ColdProbe, source: OriginSource) {
        let origin = if source == OriginSource::Register { ORIGIN } else { LINK_REGISTER };
        let key_words = self.put_keys_aside();

        let case = self.temp;
        self.asm.constant(WORK, u64::from(ORIGIN_MULTIPLIER) << 32);
        self.asm.emit(instruction::multiply(WORK, WORK, origin));
        self.asm.emit(instruction::shift_right(WORK, WORK, 64 - table.bits));
        self.asm.constant(case, table.buckets);
        self.asm.emit(instruction::registers(Op::Add, case, case, WORK, 3));
        for &(word, _) in &key_words {
            self.asm.emit(instruction::registers(Op::Eor, WORK, word, word, 0));
            self.asm.emit(instruction::registers(Op::Add, case, case, WORK, 0));
        }
        self.load_member(Width::Bits64, WORK, case, 0);

        let next = self.asm.label();
        let other = self.asm.label();
        self.asm.bind(next);
        self.branch(JumpCondition::Zero(WORK), Outcome::Miss);
        self.asm.mov(case, WORK);
        for (word, offset) in [(origin, CASE_ORIGIN)].into_iter().chain(key_words) {
            self.load_member(Width::Bits64, WORK, case, offset);
            self.asm.emit(instruction::registers(Op::Subs, ZERO, WORK, word, 0));
            self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(other));
        }
        self.count_cold_call(case);
        self.load_member(Width::Bits64, JUMP, case, CASE_VALUE);
        self.jump_to_callee_or_record();

        self.asm.bind(other);
        self.load_member(Width::Bits64, WORK, case, CASE_NEXT);
        self.asm.jump(JumpTarget::Label(next));
        self.emit_deferred();
    }

    /// Computes the words of the key. Returns the register of each, with its offset in a cold case.
    fn put_keys_aside(&mut self) -> Vec<(Reg, i32)> {
        self.branch_on_immediates(Outcome::Key);
        self.load_key();
        self.asm.bind(self.with_key);
        self.asm.mov(self.temp2, WORK);
        let mut words = vec![(self.temp2, CASE_KEY)];
        if self.layout.second_key.is_some() {
            self.load_second_key();
            self.asm.mov(self.temp3, WORK);
            words.push((self.temp3, CASE_SECOND));
        }
        words
    }

    /// Counts a call of the cold case in that register, or misses if it has served its last.
    fn count_cold_call(&mut self, case: Reg) {
        let spare = self.temp2;
        self.load_member(Width::Bits64, WORK, case, CASE_CALLS);
        self.asm.op(Op::Subs, ZERO, WORK, COLD_CALLS, spare);
        self.branch(JumpCondition::HIGHER_OR_SAME, Outcome::Miss);
        self.asm.op(Op::Add, WORK, WORK, 1, spare);
        self.asm.transfer(Transfer::Store, Size::Bits64, WORK, case, CASE_CALLS.into(), spare);
    }
}
