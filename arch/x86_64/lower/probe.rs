//! The probe of a table whose address and hash are constants.

use super::Emitter;
use crate::arch::chain::as_i32;
use crate::arch::handler::Inputs;
use crate::arch::outcome::Outcome;
use crate::arch::x86_64::abi::origin_register;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register, Relative};
use crate::arch::x86_64::encode::{Condition, MachineOperand, Op, Target};
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;
use crate::stubs::table::{BUCKET_SECOND, Hash, Payload, Probe, RECORD_ENTRY};

impl Emitter<'_> {
    /// Looks up the key in `first` in each of `tables`, and then misses.
    pub(super) fn probe_all<'t>(
        &mut self,
        tables: impl Iterator<Item = &'t Probe>,
        counter: Option<Counter>,
    ) {
        self.asm.bind(self.with_key);
        let mut tables = tables.peekable();
        if tables.peek().is_some() {
            self.spill_origin();
            while let Some(table) = tables.next() {
                // With nothing left to do, the last needs no jump of its own to the miss.
                let is_last = tables.peek().is_none() && !self.temp_is_taken;
                if !self.probe(table, counter, is_last) {
                    return;
                }
            }
            self.restore_origin();
        }
        self.fall_into(Outcome::Miss);
    }

    /// A key at home takes no branch before its action. Returns whether an absent key falls through.
    fn probe(&mut self, table: &Probe, counter: Option<Counter>, is_last: bool) -> bool {
        let (key, index) = (Register(self.work), self.temp);
        let width = if table.is_narrow { Width::Bits32 } else { Width::Bits64 };
        let [again, collision, end] = [(); 3].map(|()| self.asm.label());
        let same = match table.payload {
            Payload::Same(action) if table.pairing.is_none() => {
                self.direct_address(Outcome::Action(action, counter))
            }
            _ => None,
        };
        let misses_itself = is_last && !table.may_collide && same.is_none();
        let absent = if misses_itself { self.target(Outcome::Miss) } else { Target::Label(end) };

        table.pairing.into_iter().for_each(|pairing| self.fold(pairing));
        let slot = match table.hash {
            Hash::Dense { len } => {
                self.op(Op::Cmp, key, Immediate(len as i32));
                self.asm.jump_if(Condition::ABOVE_OR_EQUAL, absent);
                self.asm.constant(index, table.slots);
                Indexed { base: index, index: self.work, scale: 8, offset: 0 }
            }
            Hash::Multiply { multiplier, bits } => {
                if table.is_narrow {
                    self.asm.multiply32(index, self.work, (multiplier >> 32) as i32);
                } else {
                    self.asm.constant(index, multiplier);
                    self.op(Op::Imul, Register(index), key);
                }
                let dropped = if table.is_narrow { 32 } else { 64 } - i32::from(bits);
                self.asm.op(Op::Shr, width, Register(index), Immediate(dropped));
                match table.slot_words() {
                    1 => {}
                    2 => self.op(Op::Add, Register(index), Register(index)),
                    _ => self.op(
                        Op::Lea,
                        Register(index),
                        Indexed { base: index, index, scale: 2, offset: 0 },
                    ),
                }
                self.add_table_address(table.slots);
                Memory(index, 0)
            }
        };

        self.asm.bind(again);
        self.asm.op(Op::Cmp, width, key, slot);
        if let Some(callee) = same {
            self.asm.jump_if(Condition::EQUAL, Target::Address(callee));
        } else {
            let other = if table.may_collide { Target::Label(collision) } else { absent };
            self.asm.jump_if(Condition::NOT_EQUAL, other);
            if table.pairing.is_some() {
                // No other key folds alike, so this is the only slot that it could be in.
                let second = match self.kept_second_key() {
                    Register(_) => self.kept_second_key(),
                    parked => {
                        self.mov(key, parked);
                        key
                    }
                };
                self.op(Op::Cmp, second, slot.plus(BUCKET_SECOND));
                self.asm.jump_if(Condition::NOT_EQUAL, absent);
            }
            self.carry_out(table, slot, counter);
        }
        if table.may_collide {
            self.asm.bind(collision);
            self.op(Op::Add, Register(index), Immediate(8 * table.slot_words() as i32));
            self.asm.op(Op::Cmp, width, slot, Immediate(0));
            self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(again));
        }
        self.asm.bind(end);
        !misses_itself
    }

    /// Turns the count of words in `second` into an address, and keeps the key. A literal would do
    /// with no spill, but reading a stub as data costs a cache line and a TLB entry.
    fn add_table_address(&mut self, slots: u64) {
        let (base, temporary) =
            (self.temp2.unwrap_or(self.work), self.spilled(|area| area.temporary));
        if base == self.work {
            self.mov(temporary, Register(base));
        }
        self.asm.constant(base, slots);
        self.op(
            Op::Lea,
            Register(self.temp),
            Indexed { base, index: self.temp, scale: 8, offset: 0 },
        );
        if base == self.work {
            self.mov(Register(base), temporary);
        }
    }

    /// Changes `first`.
    fn add_to_temp(&mut self, addend: u64) {
        let operand = match as_i32(addend) {
            Some(0) => return,
            Some(addend) => Immediate(addend),
            None if self.is_near(addend) => {
                self.op(Op::Lea, Register(self.work), Relative(Target::Address(addend)));
                Register(self.work)
            }
            None => {
                self.asm.constant(self.work, addend);
                Register(self.work)
            }
        };
        self.op(Op::Add, Register(self.temp), operand);
    }

    /// Does what the slot says. Its key has been found.
    fn carry_out(&mut self, table: &Probe, slot: MachineOperand, counter: Option<Counter>) {
        let value = self.temp;
        match table.payload {
            Payload::Same(action) => return self.fall_into(Outcome::Action(action, counter)),
            Payload::CODE if !table.is_narrow && counter.is_none() => {
                return self.asm.jump_through(slot.plus(8));
            }
            _ if table.is_narrow => self.asm.load_signed32(value, slot.plus(4)),
            _ => self.mov(Register(value), slot.plus(8)),
        }
        self.add_to_temp(table.base);
        self.count(counter, self.work);
        if let Payload::Operand(rest, operand) = table.payload {
            return self.handler(rest.handler, Inputs::of(rest).with(operand, value));
        }
        let (in_record, record) = (self.asm.label(), origin_register(&self.layout.registers));
        self.op(Op::Test, Register(value), Register(value));
        self.asm.jump_if(Condition::NEGATIVE, Target::Label(in_record));
        self.asm.jump_through(Register(value));
        self.asm.bind(in_record);
        self.op(
            Op::Lea,
            Register(record),
            Indexed { base: value, index: value, scale: 1, offset: 0 },
        );
        self.mov(Register(self.work), Memory(record, RECORD_ENTRY));
        self.asm.jump_through(Memory(self.work, 0));
    }
}
