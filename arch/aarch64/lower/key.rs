//! The steps from an argument to its key, and the arithmetic that they are made of.
//!
//! Results go to [`WORK`]. A constant that fits no immediate also overwrites `temp`.

use super::{Emitter, WORK};
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{JumpCondition, Op, Reg};
use crate::stubs::key::{Step, Width};

/// The value `base + offset`, with the addition not yet emitted. A load can often do it for
/// nothing.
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
    /// The call's argument with this index.
    pub(super) fn argument(&self, index: usize) -> Sum {
        Sum::of(self.layout.registers.arguments[index])
    }

    /// Emits the steps to the key of a receiver that is not an immediate.
    pub(super) fn compute_key(&mut self) -> Sum {
        let path = &self.key_layout.path;
        self.follow(self.argument(path.argument), &path.steps)
    }

    /// Puts the key of a receiver that is not an immediate in [`WORK`].
    pub(super) fn load_key(&mut self) {
        let key = self.compute_key();
        let key = self.in_register(key);
        self.asm.mov(WORK, key);
    }

    /// Emits `steps`, from the value `word` on.
    pub(super) fn follow(&mut self, mut word: Sum, steps: &[Step]) -> Sum {
        for &step in steps {
            match step {
                Step::Add(addend) => {
                    word = self.add(word, addend);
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

    /// The sum `word + addend`. Nothing is emitted unless the VM's base register is near the
    /// addend, and so can stand for it.
    fn add(&mut self, word: Sum, addend: u64) -> Sum {
        let Some((base, distance)) = self.layout.registers.near_base(addend) else {
            return word.plus(addend as i64);
        };
        self.asm.emit(instruction::registers(Op::Add, WORK, word.base, base, 0));
        Sum { base: WORK, ..word.plus(distance) }
    }

    /// Loads from `address`, whose base must not be `temp`. Only the load itself writes `to`, so
    /// that may be the base.
    pub(super) fn load(&mut self, width: Width, to: Reg, address: Sum) {
        self.asm.load(width, to, address.base, address.offset, self.temp);
    }

    /// Emits the addition in `word`, if it has one. Returns the register with the result.
    pub(super) fn in_register(&mut self, word: Sum) -> Reg {
        if word.offset == 0 {
            return word.base;
        }
        self.asm.op(Op::Add, WORK, word.base, word.offset as u64, self.temp);
        WORK
    }

    /// Sets the flags as `cmp word, value` does.
    pub(super) fn compare(&mut self, word: Reg, value: u64) {
        self.op_with_tag(Op::Subs, ZERO, word, value);
    }

    /// Emits `to = from op value`. The value need not be built if the VM keeps it in a register.
    pub(super) fn op_with_tag(&mut self, op: Op, to: Reg, from: Reg, value: u64) {
        match self.layout.registers.holding(value) {
            Some(tag) => self.asm.emit(instruction::registers(op, to, from, tag, 0)),
            None => self.asm.op(op, to, from, value, self.temp),
        }
    }

    /// Emits any compare that is needed, and returns the condition under which `word == value`.
    pub(super) fn test_equal(&mut self, word: Reg, value: u64) -> JumpCondition {
        if value == 0 {
            return JumpCondition::Zero(word);
        }
        self.compare(word, value);
        JumpCondition::EQUAL
    }
}
