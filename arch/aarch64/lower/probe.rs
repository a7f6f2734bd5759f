//! The probe of a table whose address and hash are constants.

use super::key::Sum;
use super::{Emitter, FIRST};
use crate::arch::aarch64::abi::JUMP;
use crate::arch::aarch64::encode::instruction;
use crate::arch::aarch64::encode::{Condition, Op, Reg, Target};
use crate::arch::chain::Outcome;
use crate::stubs::action::ExitKind;
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;
use crate::stubs::table::{Hash, Payload, Probe, RECORD_CODE, RECORD_KIND, RECORD_OPERAND};

impl Emitter<'_> {
    /// Looks up the key in [`FIRST`] in each of `tables`, and then misses.
    pub(super) fn probe_all<'t>(
        &mut self,
        tables: impl Iterator<Item = &'t Probe>,
        counter: Option<Counter>,
    ) {
        self.asm.bind(self.keyed);
        tables.for_each(|table| self.probe(table, counter));
        self.fall_into(Outcome::Miss);
    }

    /// A key at home takes no branch before its exit, and an absent one falls through. A value comes
    /// with its key or from an address that depends on it, so no load needs a barrier.
    fn probe(&mut self, table: &Probe, counter: Option<Counter>) {
        let [again, collision, absent] = [(); 3].map(|()| self.asm.label());
        let (slot, word) = (self.second, self.third);
        let index = match table.hash {
            Hash::Dense { len } => {
                self.compare(FIRST, len.into());
                self.asm.jump_if(Condition::HIGHER_OR_SAME, Target::Label(absent));
                FIRST
            }
            Hash::Multiply { multiplier, bits } => {
                self.asm.constant(word, multiplier);
                self.asm.emit(instruction::multiply(word, word, FIRST));
                self.asm.emit(instruction::shift_right(word, word, 64 - bits));
                word
            }
        };
        let slot_bytes = 8 * table.slot_words() as u64;
        self.asm.constant(slot, table.slots);
        self.asm.emit(instruction::registers(Op::Add, slot, slot, index, slot_bytes.ilog2() as u8));

        self.asm.bind(again);
        self.load_member(Width::Bits64, word, slot, 0);
        if table.is_narrow {
            self.asm.emit(instruction::compare32(word, FIRST));
            self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(collision));
        } else {
            self.asm.emit(instruction::registers(Op::Eor, word, word, FIRST, 0));
            self.asm.jump_if(Condition::Zero(word, false), Target::Label(collision));
        }
        self.carry_out(table, counter);

        self.asm.bind(collision);
        if table.may_collide {
            self.asm.op(Op::Add, slot, slot, slot_bytes, word);
            self.load_member(
                if table.is_narrow { Width::Bits32 } else { Width::Bits64 },
                word,
                slot,
                0,
            );
            self.asm.jump_if(Condition::Zero(word, false), Target::Label(again));
        }
        self.asm.bind(absent);
    }

    /// Does what the slot in `second` says. `third` has a narrow slot, or else zero.
    fn carry_out(&mut self, table: &Probe, counter: Option<Counter>) {
        let (slot, word, registers) = (self.second, self.third, &self.layout.registers);
        let value =
            if matches!(table.payload, Payload::Code | Payload::Mixed) { JUMP } else { word };
        match table.payload {
            Payload::Same(exit) => return self.fall_into(Outcome::Exit(exit, counter)),
            _ if table.is_narrow => self.asm.emit(instruction::shift_right_signed(value, word, 32)),
            _ => {
                self.asm.emit(instruction::registers(Op::Add, slot, slot, word, 0));
                self.load_member(Width::Bits64, value, slot, 8);
            }
        }
        if table.base != 0 {
            self.asm.op(Op::Add, value, value, table.base, slot);
        }
        self.count(counter);
        match table.payload {
            Payload::Same(_) | Payload::Code => self.asm.emit(instruction::jump_through(JUMP)),
            Payload::Data { code } => {
                self.asm.mov(registers.data, value);
                self.jump(code);
            }
            Payload::Constant => {
                self.asm.mov(registers.result, value);
                self.asm.emit(instruction::RET);
            }
            Payload::Field(width) => {
                let base = self.field_base();
                let base = self.settle(base);
                self.return_field_at(width, base, value);
            }
            Payload::Mixed => {
                let (in_record, record, kind) = (self.asm.label(), self.third, self.fourth);
                self.asm.jump_if(Condition::Clear(JUMP, 63, false), Target::Label(in_record));
                self.asm.emit(instruction::jump_through(JUMP));
                self.asm.bind(in_record);
                self.asm.emit(instruction::shift_left(record, JUMP, 1));
                self.load_member(Width::Bits32, kind, record, RECORD_KIND);
                self.load_member(Width::Bits64, JUMP, record, RECORD_CODE);
                self.carry_out_record(record, kind);
            }
        }
    }

    /// Carries out a record that is not a plain call, and whose code is already in [`JUMP`].
    fn carry_out_record(&mut self, record: Reg, kind: Reg) {
        let registers = &self.layout.registers;
        let [field, constant, narrow] = [(); 3].map(|()| self.asm.label());
        let operand = record;
        self.load(Width::Bits64, operand, Sum::of(record).plus(RECORD_OPERAND));

        // The kinds are ordered: calls, then the constant, then fields.
        self.compare(kind, ExitKind::Constant as u64);
        self.asm.jump_if(Condition::HIGHER, Target::Label(field));
        self.asm.jump_if(Condition::EQUAL, Target::Label(constant));
        self.asm.mov(registers.data, operand);
        self.asm.emit(instruction::jump_through(JUMP));

        self.asm.bind(constant);
        self.asm.mov(registers.result, operand);
        self.asm.emit(instruction::RET);

        self.asm.bind(field);
        let base = self.field_base();
        let base = self.settle(base);
        let is_narrow = self.test_equal(kind, ExitKind::Field32 as u64);
        self.asm.jump_if(is_narrow, Target::Label(narrow));
        self.return_field_at(Width::Bits64, base, operand);
        self.asm.bind(narrow);
        self.return_field_at(Width::Bits32, base, operand);
    }

    /// Changes only `to`, which is not `base`.
    fn load_member(&mut self, width: Width, to: Reg, base: Reg, offset: i32) {
        self.asm.load(width, to, base, offset.into(), to);
    }
}
