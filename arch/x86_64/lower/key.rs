//! The steps from an argument to its key, and the arithmetic that they are made of.
//!
//! Results go to `work`. A constant that fits no immediate may also overwrite `temp`, unless that
//! holds the origin.

use super::Emitter;
use crate::arch::chain::as_i32;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register};
use crate::arch::x86_64::encode::{MachineOperand, Op, Reg};
use crate::stubs::key::{Step, Width};

/// The value `base + offset`, with the addition not yet emitted. A load can often do it for
/// nothing.
#[derive(Clone, Copy)]
pub(super) struct Sum {
    pub base: Reg,
    pub offset: i32,
}

impl From<Reg> for Sum {
    fn from(base: Reg) -> Sum {
        Sum { base, offset: 0 }
    }
}

impl Emitter<'_> {
    /// The register with the argument from which the current word of the key is computed.
    pub(super) fn receiver(&self) -> Reg {
        self.layout.registers.arguments[self.key_layout.path.argument]
    }

    /// Emits the steps to the key of a receiver that is not an immediate.
    pub(super) fn compute_key(&mut self) -> Sum {
        let (receiver, steps) = self.start_key(&self.key_layout.path.steps);
        self.follow(receiver, steps)
    }

    /// The value from which to follow the key's `steps`, and the steps that are left. The tests for
    /// immediates may have taken the first step already.
    pub(super) fn start_key<'s>(&mut self, steps: &'s [Step]) -> (Sum, &'s [Step]) {
        if std::mem::take(&mut self.is_untagged) {
            (self.work.into(), &steps[1..])
        } else {
            (self.receiver().into(), steps)
        }
    }

    /// Puts the key of a receiver that is not an immediate in `work`.
    pub(super) fn load_key(&mut self) {
        let key = self.compute_key();
        self.move_to_work(key);
    }

    /// Emits `steps`, from the value `start` on.
    pub(super) fn follow(&mut self, start: Sum, steps: &[Step]) -> Sum {
        let mut word = start;
        for &step in steps {
            word = self.step(word, step);
        }
        word
    }

    fn step(&mut self, word: Sum, step: Step) -> Sum {
        let work = Register(self.work);
        match step {
            Step::Add(addend) => return self.add(word, addend),
            Step::ShiftLeft(0) | Step::ShiftRight(0) => return word,
            Step::And(mask) => {
                let word = Register(self.in_register(word));
                self.mask(word, mask);
            }
            Step::ShiftLeft(bits) | Step::ShiftRight(bits) => {
                self.move_to_work(word);
                let op = if matches!(step, Step::ShiftLeft(_)) { Op::Shl } else { Op::Shr };
                self.op(op, work, Immediate(bits.into()));
            }
            Step::Load { width, offset } => {
                let source = self.memory(word, offset.into());
                self.asm.op(Op::Mov, width, work, source);
            }
        }
        self.work.into()
    }

    /// The sum `word + addend`. Nothing is emitted while the offset fits in 32 bits.
    pub(super) fn add(&mut self, word: Sum, addend: u64) -> Sum {
        let total = addend.wrapping_add_signed(word.offset.into());
        if let Some(offset) = as_i32(total) {
            return Sum { base: word.base, offset };
        }
        if let Some((base, offset)) = self.layout.registers.near_base(total) {
            let sum = Indexed { base, index: word.base, scale: 1, offset: 0 };
            self.op(Op::Lea, Register(self.work), sum);
            return Sum { base: self.work, offset };
        }
        self.combine(Op::Add, Register(word.base), total);
        self.work.into()
    }

    /// The operand for the memory at `offset` from `address`.
    pub(super) fn memory(&mut self, address: Sum, offset: i64) -> MachineOperand {
        let Sum { base, offset } = self.add(address, offset as u64);
        Memory(base, offset)
    }

    /// Emits the addition in `word`, if it has one. Returns the register with the result.
    pub(super) fn in_register(&mut self, word: Sum) -> Reg {
        if word.offset == 0 {
            return word.base;
        }
        self.op(Op::Lea, Register(self.work), Memory(word.base, word.offset));
        self.work
    }

    pub(super) fn move_to_work(&mut self, word: Sum) {
        let word = self.in_register(word);
        self.mov(Register(self.work), Register(word));
    }

    /// Emits `work = word op value` for a commutative `op`, which sets the flags.
    pub(super) fn combine(&mut self, op: Op, word: MachineOperand, value: u64) {
        let work = Register(self.work);
        if as_i32(value).is_none() && !self.uses_work(word) {
            self.asm.constant(self.work, value);
            self.op(op, work, word);
        } else {
            self.mov(work, word);
            let value = self.constant_operand(value, work);
            self.op(op, work, value);
        }
    }

    /// Emits `work = word & mask`. A 32-bit instruction clears the top half by itself.
    pub(super) fn mask(&mut self, word: MachineOperand, mask: u64) {
        let work = Register(self.work);
        match u32::try_from(mask) {
            Ok(u32::MAX) => self.asm.op(Op::Mov, Width::Bits32, work, word),
            Ok(mask) => {
                self.mov(work, word);
                self.asm.op(Op::And, Width::Bits32, work, Immediate(mask.cast_signed()));
            }
            Err(_) => self.combine(Op::And, word, mask),
        }
    }

    /// Whether `operand` is `work`, or is memory that `work` points to.
    fn uses_work(&self, operand: MachineOperand) -> bool {
        matches!(operand, Register(base) | Memory(base, _) if base == self.work)
    }

    /// The cheapest operand with `value`, for an instruction whose other operand is `beside`. That
    /// is an immediate, or else a free register. It is a literal only if `beside` uses `work` and
    /// `temp` holds the origin.
    pub(super) fn constant_operand(
        &mut self,
        value: u64,
        beside: MachineOperand,
    ) -> MachineOperand {
        let register = match as_i32(value) {
            Some(value) => return Immediate(value),
            None if !self.uses_work(beside) => self.work,
            None if !self.temp_is_taken => self.temp,
            None => return self.asm.literal(value),
        };
        self.asm.constant(register, value);
        Register(register)
    }

    /// Sets the flags as `cmp word, value` does. A `word` in memory may end up in `work`.
    pub(super) fn compare(&mut self, width: Width, mut word: MachineOperand, value: u64) {
        if value == 0 && matches!(word, Register(_)) {
            return self.asm.op(Op::Test, width, word, word);
        }
        let value = match width {
            Width::Bits32 => Immediate(value as i32),
            Width::Bits64 => self.constant_operand(value, word),
        };
        // A literal is in memory, so the other operand cannot be.
        if matches!(value, MachineOperand::Relative(_)) {
            self.mov(Register(self.work), word);
            word = Register(self.work);
        }
        self.asm.op(Op::Cmp, width, word, value);
    }
}
