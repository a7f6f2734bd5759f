//! The probe of a table whose address and hash are constants.

use super::{Emitter, WORK};
use crate::arch::aarch64::abi::{JUMP, ORIGIN};
use crate::arch::aarch64::encode::instruction;
use crate::arch::aarch64::encode::{Condition, Op, Reg, Target};
use crate::arch::handler::Inputs;
use crate::arch::outcome::Outcome;
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;
use crate::stubs::table::{BUCKET_SECOND, Hash, Payload, Probe, RECORD_ENTRY};

impl Emitter<'_> {
    /// Looks up the key in [`WORK`] in each of `tables`, and then misses.
    pub(super) fn probe_all<'t>(
        &mut self,
        tables: impl Iterator<Item = &'t Probe>,
        counter: Option<Counter>,
    ) {
        self.asm.bind(self.with_key);
        tables.for_each(|table| self.probe(table, counter));
        self.fall_into(Outcome::Miss);
    }

    /// A key at home takes no branch before its action, and an absent one falls through. A value comes
    /// with its key or from an address that depends on it, so no load needs a barrier.
    fn probe(&mut self, table: &Probe, counter: Option<Counter>) {
        let [again, collision, absent] = [(); 3].map(|()| self.asm.label());
        let (slot, word) = (self.temp, self.temp2);
        let second_key = table.pairing.map(|pairing| self.fold(pairing));
        let index = match table.hash {
            Hash::Dense { len } => {
                self.compare(WORK, len.into());
                self.asm.jump_if(Condition::HIGHER_OR_SAME, Target::Label(absent));
                WORK
            }
            Hash::Multiply { multiplier, bits } => {
                self.asm.constant(word, multiplier);
                self.asm.emit(instruction::multiply(word, word, WORK));
                self.asm.emit(instruction::shift_right(word, word, 64 - bits));
                word
            }
        };
        let slot_bytes = 8 * table.slot_words() as u64;
        self.asm.constant(slot, table.slots);
        for shift in (3..5).filter(|shift| slot_bytes >> shift & 1 == 1) {
            self.asm.emit(instruction::registers(Op::Add, slot, slot, index, shift));
        }

        self.asm.bind(again);
        self.load_member(Width::Bits64, word, slot, 0);
        self.asm.emit(match table.is_narrow {
            true => instruction::compare32(word, WORK),
            false => instruction::registers(Op::Subs, instruction::ZERO, word, WORK, 0),
        });
        self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(collision));
        if table.slot_words() > 1 {
            self.asm.emit(instruction::registers(Op::Eor, word, word, WORK, 0));
            self.asm.emit(instruction::registers(Op::Add, slot, slot, word, 0));
        }
        if let Some(second_key) = second_key {
            // No other key folds alike, so this is the only slot that it could be in.
            self.load_member(Width::Bits64, word, slot, BUCKET_SECOND);
            self.asm.emit(instruction::registers(Op::Subs, instruction::ZERO, word, second_key, 0));
            self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(absent));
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

    /// Does what the slot in `second` says. `third` has a narrow slot. A wide one's address
    /// depends on its first word.
    fn carry_out(&mut self, table: &Probe, counter: Option<Counter>) {
        let (slot, word) = (self.temp, self.temp2);
        let value = if table.payload.is_operand_table() { word } else { JUMP };
        match table.payload {
            Payload::Same(action) => return self.fall_into(Outcome::Action(action, counter)),
            _ if table.is_narrow => self.asm.emit(instruction::shift_right_signed(value, word, 32)),
            _ => self.load_member(Width::Bits64, value, slot, 8),
        }
        if table.base != 0 {
            self.asm.op(Op::Add, value, value, table.base, slot);
        }
        self.count(counter);
        match table.payload {
            Payload::Same(_) | Payload::CODE => self.asm.emit(instruction::jump_through(JUMP)),
            Payload::Operand(rest, operand) => {
                let inputs = Inputs::of(rest).with(operand, value);
                self.handler(rest.handler, inputs, self.dependency_through_table(value));
            }
            Payload::Mixed => {
                let in_record = self.asm.label();
                self.asm.jump_if(Condition::Clear(JUMP, 63, false), Target::Label(in_record));
                self.asm.emit(instruction::jump_through(JUMP));
                self.asm.bind(in_record);
                self.asm.emit(instruction::shift_left(ORIGIN, JUMP, 1));
                self.load_member(Width::Bits64, word, ORIGIN, RECORD_ENTRY);
                self.load_member(Width::Bits64, JUMP, word, 0);
                self.asm.emit(instruction::jump_through(JUMP));
            }
        }
    }

    /// Changes only `to`, which is not `base`.
    fn load_member(&mut self, width: Width, to: Reg, base: Reg, offset: i32) {
        self.asm.load(width, to, base, offset.into(), to);
    }
}
