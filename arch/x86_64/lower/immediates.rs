//! The tests for immediates.

use super::Emitter;
use crate::arch::tags;
use crate::arch::x86_64::encode::Operand::{Immediate, Register};
use crate::arch::x86_64::encode::{Condition, Op, Target};
use crate::stubs::key::{Step, Test, Width};

/// The bits of a NaN box that hold a pointer.
const BOXED: u64 = (1 << 48) - 1;

impl Emitter<'_> {
    /// Sends each immediate to the `target` of its key's `outcome`. Other receivers fall through.
    pub(super) fn immediates<O: PartialEq>(
        &mut self,
        outcome: impl Fn(u64) -> O,
        target: impl Fn(&mut Self, Condition, O) -> Target,
    ) {
        // If the key starts by opening a NaN box, one rotation serves that and each test of the tag,
        // and none needs a 64-bit constant.
        let (is_boxed, mut is_rotated) =
            (self.key.path.steps.first() == Some(&Step::And(BOXED)), false);
        for immediate in tags::fuse(&self.key.immediates, &outcome) {
            let of_tag = tag_test(immediate.test).filter(|_| is_boxed);
            if of_tag.is_some() && !is_rotated {
                self.mov(Register(self.first), Register(self.receiver()));
                self.op(Op::Rol, Register(self.first), Immediate(16));
            }
            is_rotated = of_tag.is_some();
            let accepted = match (of_tag, immediate.test) {
                (Some((accepted, tag)), _) => {
                    self.asm.compare16(self.first, tag);
                    accepted
                }
                (_, Test::Equal { mask, value }) => self.test_bits(mask, value),
                (_, Test::NotEqual { mask, value }) => self.test_bits(mask, value).inverted(),
                (_, Test::Range { low, high }) => self.test_range(low, high),
            };
            let target = target(self, accepted, outcome(immediate.key));
            self.asm.jump_if(accepted, target);
        }
        if is_rotated {
            self.op(Op::Shr, Register(self.first), Immediate(16));
            self.is_untagged = true;
        }
    }

    /// The condition for `receiver & mask == value`.
    fn test_bits(&mut self, mask: u64, value: u64) -> Condition {
        let receiver = Register(self.receiver());
        if mask == u64::MAX {
            self.compare(Width::Bits64, receiver, value);
        } else if value == 0 || (value == mask && mask.is_power_of_two()) {
            if let Ok(mask) = u8::try_from(mask) {
                self.asm.test_low_byte(self.receiver(), mask);
            } else {
                let mask = self.value(mask, receiver);
                self.op(Op::Test, receiver, mask);
            }
            return if value == 0 { Condition::EQUAL } else { Condition::NOT_EQUAL };
        } else {
            self.mask(receiver, mask);
            self.compare(Width::Bits64, Register(self.first), value);
        }
        Condition::EQUAL
    }

    fn test_range(&mut self, low: u64, high: u64) -> Condition {
        let receiver = self.receiver();
        if high == u64::MAX {
            self.compare(Width::Bits64, Register(receiver), low);
            return Condition::ABOVE_OR_EQUAL;
        }
        let distance = self.add(receiver.into(), low.wrapping_neg());
        let distance = self.settle(distance);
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
