//! The tests that recognise immediates by the receiver's own bits, and the test of an object's
//! kind.

use super::key::Sum;
use super::{Emitter, WORK};
use crate::arch::aarch64::encode::instruction::ZERO;
use crate::arch::aarch64::encode::{JumpCondition, JumpTarget, Op, Reg};
use crate::arch::outcome::Outcome;
use crate::arch::tags;
use crate::stubs::key::{Immediate, Test};

impl Emitter<'_> {
    /// Sends each immediate to the outcome that `outcome` gives for its key. An object falls
    /// through.
    pub(super) fn branch_on_immediates(&mut self, outcome: impl Fn(u64) -> Outcome) {
        self.test_immediates(&self.key_layout.immediates, outcome, Self::branch);
    }

    /// Sends every immediate to `elsewhere`. An object falls through.
    pub(super) fn turn_away_immediates(&mut self, elsewhere: JumpTarget) {
        let branch = |emitter: &mut Self, accepted, ()| emitter.asm.jump_if(accepted, elsewhere);
        self.test_immediates(&self.key_layout.immediates, |_| (), branch);
    }

    /// Emits `tests`, and after each calls `branch` to send away the receivers that it has
    /// accepted. `branch` gets the condition for that, and what `outcome` gives for the test's key.
    /// Tests with equal outcomes may be fused.
    pub(super) fn test_immediates<O: PartialEq>(
        &mut self,
        tests: &[Immediate],
        outcome: impl Fn(u64) -> O,
        branch: impl Fn(&mut Self, JumpCondition, O),
    ) {
        let receiver = self.argument(self.key_layout.path.argument).base;
        let (of_bits, of_kind) = tags::split_off_kind(tests);
        for immediate in tags::fuse(of_bits, &outcome).into_iter().chain(of_kind) {
            let accepted = match immediate.test {
                Test::Equal { mask, value } => self.test_bits(receiver, mask, value),
                Test::NotEqual { mask, value } => self.test_bits(receiver, mask, value).inverted(),
                Test::Range { low, high } => self.test_range(receiver, low, high),
                Test::Kind { kind, is_equal: true } => self.test_kind(receiver, kind),
                Test::Kind { kind, is_equal: false } => self.test_kind(receiver, kind).inverted(),
            };
            branch(self, accepted, outcome(immediate.key));
        }
    }

    /// Emits a test, and returns the condition under which the object in `receiver` has `kind`.
    fn test_kind(&mut self, receiver: Reg, kind: u64) -> JumpCondition {
        let word = self.follow(Sum::of(receiver), &self.key_layout.kind_steps);
        let word = self.in_register(word);
        self.test_equal(word, kind)
    }

    /// Emits a test, and returns the condition under which `receiver & mask == value`.
    fn test_bits(&mut self, receiver: Reg, mask: u64, value: u64) -> JumpCondition {
        let is_one_bit = mask.is_power_of_two() && value & !mask == 0;
        if mask == u64::MAX {
            self.test_equal(receiver, value)
        } else if is_one_bit && !self.is_slot_body() {
            // A branch on one bit reaches only 32 KiB, and an inline slot's call may be further.
            let bit = mask.trailing_zeros() as u8;
            let is_clear = JumpCondition::BitClear { register: receiver, bit };
            if value == 0 { is_clear } else { is_clear.inverted() }
        } else if value == 0 {
            self.op_with_tag(Op::Ands, ZERO, receiver, mask);
            JumpCondition::EQUAL
        } else {
            self.op_with_tag(Op::And, WORK, receiver, mask);
            self.test_equal(WORK, value)
        }
    }

    /// Emits a test, and returns the condition under which `low <= receiver <= high`.
    fn test_range(&mut self, receiver: Reg, low: u64, high: u64) -> JumpCondition {
        if high == u64::MAX {
            self.compare(receiver, low);
            JumpCondition::HIGHER_OR_SAME
        } else if low == 0 && self.layout.registers.holding(high + 1).is_some() {
            self.compare(receiver, high + 1);
            JumpCondition::HIGHER_OR_SAME.inverted()
        } else {
            let distance = self.in_register(Sum::of(receiver).plus(low.wrapping_neg() as i64));
            self.compare(distance, high - low);
            JumpCondition::LOWER_OR_SAME
        }
    }
}
