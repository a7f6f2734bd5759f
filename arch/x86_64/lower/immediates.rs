//! The tests for immediates.

use super::Emitter;
use crate::arch::tags;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Register};
use crate::arch::x86_64::encode::{Condition, MachineOperand, Op, Reg, Target};
use crate::stubs::key::{self, Step, Test, Width};

/// The bits of a NaN box that hold a pointer.
const BOXED: u64 = (1 << 48) - 1;
/// Only the tag 0xffff is at or above this.
const HIGHEST_TAG: u64 = !BOXED;

impl Emitter<'_> {
    /// Sends each immediate to the `target` of its key's `outcome`, which is also told whether the flags
    /// then say "not equal". Other receivers fall through.
    pub(super) fn test_immediates<O: PartialEq>(
        &mut self,
        tests: &[key::Immediate],
        outcome: impl Fn(u64) -> O,
        target: impl Fn(&mut Self, bool, O) -> Target,
    ) {
        let immediates = tags::fuse(tests, &outcome);
        let is_boxed = self.key_layout.path.steps.first() == Some(&Step::And(BOXED));
        if let [only] = immediates[..]
            && is_boxed
            && tags::ranges(only.test).is_some_and(|it| it == [0..=HIGHEST_TAG - 1])
        {
            let (accepted, target) =
                (self.subtract_highest_tag(), target(self, true, outcome(only.key)));
            self.is_untagged = true;
            return self.asm.jump_if(accepted, target);
        }
        // If the key starts by opening a NaN box, one rotation serves that and each test of the tag,
        // and none needs a 64-bit constant.
        let mut is_rotated = false;
        for immediate in immediates {
            let of_tag = tag_test(immediate.test).filter(|_| is_boxed);
            if of_tag.is_some() && !is_rotated {
                self.mov(Register(self.work), Register(self.receiver()));
                self.op(Op::Rol, Register(self.work), Immediate(16));
            }
            is_rotated = of_tag.is_some();
            let accepted = match (of_tag, immediate.test) {
                (Some((accepted, tag)), _) => {
                    self.asm.compare16(self.work, tag);
                    accepted
                }
                (_, Test::Equal { mask, value }) => self.test_bits(mask, value),
                (_, Test::NotEqual { mask, value }) => self.test_bits(mask, value).inverted(),
                (_, Test::Range { low, high }) => self.test_range(low, high),
            };
            let target = target(self, accepted.implies_unequal(), outcome(immediate.key));
            self.asm.jump_if(accepted, target);
        }
        if is_rotated {
            self.op(Op::Shr, Register(self.work), Immediate(16));
            self.is_untagged = true;
        }
    }

    /// Opens the box, and returns the condition for its having had another tag.
    fn subtract_highest_tag(&mut self) -> Condition {
        let receiver = Register(self.receiver());
        let Some(tag) = self.pinned(HIGHEST_TAG) else {
            self.combine(Op::Add, receiver, HIGHEST_TAG.wrapping_neg());
            return Condition::ABOVE_OR_EQUAL;
        };
        self.mov(Register(self.work), receiver);
        self.op(Op::Sub, Register(self.work), tag);
        Condition::BELOW
    }

    fn pinned(&self, tag: u64) -> Option<MachineOperand> {
        self.layout.registers.holding(tag).map(Register)
    }

    fn compare_tag(&mut self, word: Reg, tag: u64) {
        match self.pinned(tag) {
            Some(tag) => self.op(Op::Cmp, Register(word), tag),
            None => self.compare(Width::Bits64, Register(word), tag),
        }
    }

    /// The condition for `receiver & mask == value`.
    fn test_bits(&mut self, mask: u64, value: u64) -> Condition {
        let receiver = Register(self.receiver());
        if mask == u64::MAX {
            self.compare_tag(self.receiver(), value);
        } else if value == 0 || (value == mask && mask.is_power_of_two()) {
            if let Ok(mask) = u8::try_from(mask) {
                self.asm.test_low_byte(self.receiver(), mask);
            } else {
                let mask =
                    self.pinned(mask).unwrap_or_else(|| self.constant_operand(mask, receiver));
                self.op(Op::Test, receiver, mask);
            }
            return if value == 0 { Condition::EQUAL } else { Condition::NOT_EQUAL };
        } else {
            if let Some(mask) = self.pinned(mask) {
                self.mov(Register(self.work), receiver);
                self.op(Op::And, Register(self.work), mask);
            } else {
                self.mask(receiver, mask);
            }
            self.compare_tag(self.work, value);
        }
        Condition::EQUAL
    }

    fn test_range(&mut self, low: u64, high: u64) -> Condition {
        let receiver = self.receiver();
        if high == u64::MAX {
            self.compare_tag(receiver, low);
            return Condition::ABOVE_OR_EQUAL;
        } else if low == 0 && self.pinned(high + 1).is_some() {
            self.compare_tag(receiver, high + 1);
            return Condition::BELOW;
        }
        let distance = self.add(receiver.into(), low.wrapping_neg());
        let distance = self.in_register(distance);
        self.compare(Width::Bits64, Register(distance), high - low);
        Condition::BELOW_OR_EQUAL
    }
}

/// `test` as one compare of the top 16 bits, if it is one.
fn tag_test(test: Test) -> Option<(Condition, i16)> {
    let bounds: Vec<_> = tags::ranges(test)?.into_iter().map(|it| it.into_inner()).collect();
    let (accepted, tag) = match bounds[..] {
        [(low, high)] if high - low == BOXED => (Condition::EQUAL, low),
        [(0, high)] => (Condition::BELOW, high.checked_add(1)?),
        [(low, u64::MAX)] => (Condition::ABOVE, low.checked_sub(BOXED + 1)?),
        [(0, high), (low, u64::MAX)] if low - high == BOXED + 2 => (Condition::NOT_EQUAL, high + 1),
        _ => return None,
    };
    (tag & BOXED == 0).then_some((accepted, (tag >> 48) as i16))
}
