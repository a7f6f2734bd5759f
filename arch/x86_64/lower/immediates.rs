//! The tests that recognise immediates by the receiver's own bits, and the test of an object's
//! kind.
//!
//! A NaN box has a tag in its top 16 bits and a pointer in the rest. If the key's path starts by
//! taking out that pointer, one rotation serves both that and each test of the tag, and nothing
//! needs a 64-bit constant:
//!
//! ```text
//! mov  r10, rdi
//! rol  r10, 16              the tag is in the low 16 bits
//! cmp  r10w, 0xfffb
//! jb   miss
//! shr  r10, 16              the pointer
//! ```

use super::Emitter;
use crate::arch::outcome::Outcome;
use crate::arch::tags;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Register};
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, MachineOperand, Op, Reg};
use crate::stubs::key::{self, KeyLayout, Step, Test, Width};

/// The bits of a NaN box that hold a pointer.
const BOXED: u64 = (1 << 48) - 1;
/// The lowest word with the tag 0xffff.
const HIGHEST_TAG: u64 = !BOXED;

/// How the flags show that the test for an immediate has accepted the receiver.
#[derive(Clone, Copy)]
pub(super) struct Accepted {
    pub condition: JumpCondition,
    /// Whether the flags then also say "not equal".
    pub flags_say_unequal: bool,
}

impl Emitter<'_> {
    /// Sends each immediate to the outcome that `outcome` gives for its key. An object falls
    /// through.
    pub(super) fn branch_on_immediates(&mut self, outcome: impl Fn(u64) -> Outcome) {
        self.test_immediates(&self.key_layout.immediates, outcome, |emitter, accepted, outcome| {
            emitter.branch(accepted.condition, outcome);
        });
    }

    /// Sends every immediate to the place that `elsewhere` gives for its test. An object falls
    /// through.
    pub(super) fn turn_away_immediates(&mut self, elsewhere: impl Fn(Accepted) -> JumpTarget) {
        let branch = |emitter: &mut Self, accepted: Accepted, ()| {
            emitter.asm.jump_if(accepted.condition, elsewhere(accepted));
        };
        self.test_immediates(&self.key_layout.immediates, |_| (), branch);
    }

    /// Emits `tests`, and after each calls `branch` to send away the receivers that it has
    /// accepted. `branch` gets what `outcome` gives for the test's key. Tests with equal outcomes
    /// may be fused.
    pub(super) fn test_immediates<O: PartialEq>(
        &mut self,
        tests: &[key::Immediate],
        outcome: impl Fn(u64) -> O,
        branch: impl Fn(&mut Self, Accepted, O),
    ) {
        let (of_bits, of_kind) = tags::split_off_kind(tests);
        self.test_tags(of_bits, &outcome, &branch);
        if let Some(key::Immediate { test: Test::Kind { kind, is_equal }, key }) = of_kind {
            self.compare_kind(kind);
            let condition = if is_equal { JumpCondition::EQUAL } else { JumpCondition::NOT_EQUAL };
            branch(self, Accepted { condition, flags_say_unequal: !is_equal }, outcome(key));
        }
    }

    /// Sets the flags as a compare of the object's kind with `kind` does.
    fn compare_kind(&mut self, kind: u64) {
        let KeyLayout { kind_steps, path, .. } = self.key_layout;
        // An open box is of use only if the way to the kind starts by opening it too.
        self.is_untagged &= kind_steps.first() == path.steps.first();
        let was_untagged = self.is_untagged;
        let (start, steps) = self.start_key(kind_steps);
        match *steps {
            [ref to_object @ .., Step::Load { width, offset }] if i32::try_from(kind).is_ok() => {
                let object = self.follow(start, to_object);
                let field = self.memory(object, offset.into());
                self.compare(width, field, kind);
                self.is_untagged = was_untagged && to_object.is_empty();
            }
            _ => {
                let word = self.follow(start, steps);
                let word = Register(self.in_register(word));
                self.compare(Width::Bits64, word, kind);
            }
        }
    }

    /// As [`test_immediates`](Self::test_immediates), for tests of the receiver's own bits.
    fn test_tags<O: PartialEq>(
        &mut self,
        tests: &[key::Immediate],
        outcome: impl Fn(u64) -> O,
        branch: impl Fn(&mut Self, Accepted, O),
    ) {
        let immediates = tags::fuse(tests, &outcome);
        let is_boxed = self.key_layout.path.steps.first() == Some(&Step::And(BOXED));

        // If only objects have the highest tag, one subtraction both tests and opens the box.
        if let [only] = immediates[..]
            && is_boxed
            && tags::ranges(only.test).is_some_and(|ranges| ranges == [0..=HIGHEST_TAG - 1])
        {
            let condition = self.subtract_highest_tag();
            branch(self, Accepted { condition, flags_say_unequal: true }, outcome(only.key));
            self.is_untagged = true;
            return;
        }

        let mut is_rotated = false;
        for immediate in immediates {
            let of_tag = if is_boxed { tag_test(immediate.test) } else { None };
            let condition = if let Some((condition, tag)) = of_tag {
                if !is_rotated {
                    self.mov(Register(self.work), Register(self.receiver()));
                    self.op(Op::Rol, Register(self.work), Immediate(16));
                }
                self.asm.compare16(self.work, tag);
                condition
            } else {
                self.test_receiver(immediate.test)
            };
            // Any other kind of test may overwrite `work`.
            is_rotated = of_tag.is_some();
            let accepted = Accepted { condition, flags_say_unequal: condition.implies_unequal() };
            branch(self, accepted, outcome(immediate.key));
        }
        if is_rotated {
            self.op(Op::Shr, Register(self.work), Immediate(16));
            self.is_untagged = true;
        }
    }

    /// Emits any `test`, and returns the condition under which it has accepted the receiver.
    fn test_receiver(&mut self, test: Test) -> JumpCondition {
        match test {
            Test::Equal { mask, value } => self.test_bits(mask, value),
            Test::NotEqual { mask, value } => self.test_bits(mask, value).inverted(),
            Test::Range { low, high } => self.test_range(low, high),
            Test::Kind { .. } => unreachable!("a test of the receiver's own bits"),
        }
    }

    /// Puts the receiver less the highest tag in `work`, which for an object is its pointer.
    /// Returns the condition under which the receiver has another tag.
    fn subtract_highest_tag(&mut self) -> JumpCondition {
        let receiver = Register(self.receiver());
        let Some(tag) = self.pinned(HIGHEST_TAG) else {
            self.combine(Op::Add, receiver, HIGHEST_TAG.wrapping_neg());
            return JumpCondition::ABOVE_OR_EQUAL;
        };
        self.mov(Register(self.work), receiver);
        self.op(Op::Sub, Register(self.work), tag);
        JumpCondition::BELOW
    }

    /// The register in which the VM always keeps `tag`, if there is one.
    fn pinned(&self, tag: u64) -> Option<MachineOperand> {
        self.layout.registers.holding(tag).map(Register)
    }

    /// Compares a register with `tag`, which need not be built if the VM keeps it in a register.
    fn compare_tag(&mut self, word: Reg, tag: u64) {
        match self.pinned(tag) {
            Some(tag) => self.op(Op::Cmp, Register(word), tag),
            None => self.compare(Width::Bits64, Register(word), tag),
        }
    }

    /// Emits a test, and returns the condition under which `receiver & mask == value`.
    fn test_bits(&mut self, mask: u64, value: u64) -> JumpCondition {
        let receiver = Register(self.receiver());
        if mask == u64::MAX {
            self.compare_tag(self.receiver(), value);
            return JumpCondition::EQUAL;
        }
        // A `test` instruction tells whether all the bits are clear, or whether a single one is
        // set.
        if value == 0 || (value == mask && mask.is_power_of_two()) {
            if let Ok(mask) = u8::try_from(mask) {
                self.asm.test_low_byte(self.receiver(), mask);
            } else {
                let mask =
                    self.pinned(mask).unwrap_or_else(|| self.constant_operand(mask, receiver));
                self.op(Op::Test, receiver, mask);
            }
            return if value == 0 { JumpCondition::EQUAL } else { JumpCondition::NOT_EQUAL };
        }
        if let Some(mask) = self.pinned(mask) {
            self.mov(Register(self.work), receiver);
            self.op(Op::And, Register(self.work), mask);
        } else {
            self.mask(receiver, mask);
        }
        self.compare_tag(self.work, value);
        JumpCondition::EQUAL
    }

    /// Emits a test, and returns the condition under which `low <= receiver <= high`.
    fn test_range(&mut self, low: u64, high: u64) -> JumpCondition {
        let receiver = self.receiver();
        if high == u64::MAX {
            self.compare_tag(receiver, low);
            return JumpCondition::ABOVE_OR_EQUAL;
        } else if low == 0 && self.pinned(high + 1).is_some() {
            self.compare_tag(receiver, high + 1);
            return JumpCondition::BELOW;
        }
        let distance = self.add(receiver.into(), low.wrapping_neg());
        let distance = self.in_register(distance);
        self.compare(Width::Bits64, Register(distance), high - low);
        JumpCondition::BELOW_OR_EQUAL
    }
}

/// The condition and the constant of a compare of the top 16 bits that does `test`, if one can.
fn tag_test(test: Test) -> Option<(JumpCondition, i16)> {
    let bounds: Vec<_> = tags::ranges(test)?.into_iter().map(|range| range.into_inner()).collect();
    let (accepted, tag) = match bounds[..] {
        [(low, high)] if high - low == BOXED => (JumpCondition::EQUAL, low),
        [(0, high)] => (JumpCondition::BELOW, high.checked_add(1)?),
        [(low, u64::MAX)] => (JumpCondition::ABOVE, low.checked_sub(BOXED + 1)?),
        [(0, high), (low, u64::MAX)] if low - high == BOXED + 2 => {
            (JumpCondition::NOT_EQUAL, high + 1)
        }
        _ => return None,
    };
    (tag & BOXED == 0).then_some((accepted, (tag >> 48) as i16))
}
