//! Paths, and the tests for immediates.

use super::{Emitter, WORK};
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{Condition, Op, Reg};
use crate::arch::tags;
use crate::stubs::key::{Immediate, Step, Test, Width};

/// The value `base + offset`. The addition is put off, since a load can do it for nothing.
#[derive(Clone, Copy)]
pub(super) struct Sum {
    pub base: Reg,
    pub offset: i64,
}

impl Sum {
    pub fn of(base: Reg) -> Sum {
        Sum { base, offset: 0 }
    }

    pub fn plus(self, addend: impl Into<i64>) -> Sum {
        Sum { offset: self.offset.wrapping_add(addend.into()), ..self }
    }
}

impl Emitter<'_> {
    pub(super) fn argument(&self, index: usize) -> Sum {
        Sum::of(self.layout.registers.arguments[index])
    }

    /// The key of a receiver that is not an immediate.
    pub(super) fn compute_key(&mut self) -> Sum {
        let path = &self.key_layout.path;
        self.follow(self.argument(path.argument), &path.steps)
    }

    pub(super) fn load_key(&mut self) {
        let key = self.compute_key();
        let key = self.in_register(key);
        self.asm.mov(WORK, key);
    }

    /// Changes [`WORK`] and `second`.
    pub(super) fn follow(&mut self, mut word: Sum, steps: &[Step]) -> Sum {
        for &step in steps {
            match step {
                Step::Add(addend) => {
                    word = word.plus(addend as i64);
                    continue;
                }
                Step::And(mask) => {
                    let from = self.in_register(word);
                    self.asm.op(Op::And, WORK, from, mask, self.temp);
                }
                Step::ShiftLeft(bits) => {
                    let from = self.in_register(word);
                    self.asm.emit(instruction::shift_left(WORK, from, bits));
                }
                Step::ShiftRight(bits) => {
                    let from = self.in_register(word);
                    self.asm.emit(instruction::shift_right(WORK, from, bits));
                }
                Step::Load { width, offset } => self.load(width, WORK, word.plus(offset)),
            }
            word = Sum::of(WORK);
        }
        word
    }

    /// Changes `to` by the load alone. The address is not in `second`.
    pub(super) fn load(&mut self, width: Width, to: Reg, address: Sum) {
        self.asm.load(width, to, address.base, address.offset, self.temp);
    }

    /// A register that holds `word`.
    pub(super) fn in_register(&mut self, word: Sum) -> Reg {
        if word.offset == 0 {
            return word.base;
        }
        self.asm.op(Op::Add, WORK, word.base, word.offset as u64, self.temp);
        WORK
    }

    pub(super) fn compare(&mut self, word: Reg, value: u64) {
        self.op_with_tag(Op::Subs, ZERO, word, value);
    }

    /// A `value` that a register always holds need not be made.
    fn op_with_tag(&mut self, op: Op, to: Reg, from: Reg, value: u64) {
        match self.layout.registers.holding(value) {
            Some(tag) => self.asm.emit(instruction::registers(op, to, from, tag, 0)),
            None => self.asm.op(op, to, from, value, self.temp),
        }
    }

    /// The condition for `word == value`.
    pub(super) fn test_equal(&mut self, word: Reg, value: u64) -> Condition {
        if value == 0 {
            return Condition::Zero(word, true);
        }
        self.compare(word, value);
        Condition::EQUAL
    }

    /// Has `branch` send each immediate away, given its condition and its key's `outcome`.
    pub(super) fn test_immediates<O: PartialEq>(
        &mut self,
        tests: &[Immediate],
        outcome: impl Fn(u64) -> O,
        branch: impl Fn(&mut Self, Condition, O),
    ) {
        let receiver = self.argument(self.key_layout.path.argument).base;
        for immediate in tags::fuse(tests, &outcome) {
            let accepted = match immediate.test {
                Test::Equal { mask, value } => self.test_bits(receiver, mask, value),
                Test::NotEqual { mask, value } => self.test_bits(receiver, mask, value).inverted(),
                Test::Range { low, high: u64::MAX } => {
                    self.compare(receiver, low);
                    Condition::HIGHER_OR_SAME
                }
                Test::Range { low: 0, high }
                    if self.layout.registers.holding(high + 1).is_some() =>
                {
                    self.compare(receiver, high + 1);
                    Condition::HIGHER_OR_SAME.inverted()
                }
                Test::Range { low, high } => {
                    let distance =
                        self.in_register(Sum::of(receiver).plus(low.wrapping_neg() as i64));
                    self.compare(distance, high - low);
                    Condition::LOWER_OR_SAME
                }
            };
            branch(self, accepted, outcome(immediate.key));
        }
    }

    /// The condition for `receiver & mask == value`.
    fn test_bits(&mut self, receiver: Reg, mask: u64, value: u64) -> Condition {
        if mask == u64::MAX {
            self.test_equal(receiver, value)
        } else if mask.is_power_of_two() && value & !mask == 0 && !self.is_slot_body {
            // This reaches only 32 KiB, which would do for few slots.
            Condition::Clear(receiver, mask.trailing_zeros() as u8, value == 0)
        } else if value == 0 {
            self.op_with_tag(Op::Ands, ZERO, receiver, mask);
            Condition::EQUAL
        } else {
            self.op_with_tag(Op::And, WORK, receiver, mask);
            self.test_equal(WORK, value)
        }
    }
}
