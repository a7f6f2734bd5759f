//! The probe of a hashed table, whose address and hash are constants in the stub.
//!
//! This is the probe of a table of callees with wide buckets. The key is in `work`, which is `r10`:
//!
//! ```text
//!             imul r11d, r10d, multiplier
//!             shr  r11d, 28             the home
//!             ...                       r11 = the address of that bucket
//! again:      cmp  r10, [r11]
//!             jne  collision
//!             jmp  [r11 + 8]
//! collision:  add  r11, 16
//!             cmp  qword [r11], 0
//!             jne  again
//! ```

use super::Emitter;
use super::fall_through::Failure;
use crate::arch::chain::as_i32;
use crate::arch::handler::{Inputs, OperandPlace};
use crate::arch::outcome::Outcome;
use crate::arch::x86_64::abi::origin_register;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register, Relative};
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, MachineOperand, Op, Reg};
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;
use crate::stubs::program::{Extension, Size};
use crate::stubs::table::{BUCKET_SECOND, Hash, Payload, Probe, RECORD_ENTRY, short_multiplier};

impl Emitter<'_> {
    /// Looks for the key in `work` in each of `tables`, and then misses.
    pub(super) fn probe_all<'t>(
        &mut self,
        tables: impl Iterator<Item = &'t Probe>,
        counter: Option<Counter>,
    ) {
        self.asm.bind(self.with_key);
        let mut tables = tables.peekable();
        if tables.peek().is_none() {
            return self.fall_into(Outcome::Miss);
        }
        self.spill_origin();
        while let Some(table) = tables.next() {
            // With no origin to restore, the last probe can branch straight to the miss entry.
            let is_last = tables.peek().is_none() && !self.temp_is_taken;
            let falls_through = self.probe(table, counter, is_last);
            if !falls_through {
                return;
            }
        }
        self.restore_origin();
        self.fall_into(Outcome::Miss);
    }

    /// Emits the probe of one table. A key that is at its home takes no branch before its action.
    /// Returns whether an absent key falls through, rather than branching to the miss entry.
    fn probe(&mut self, table: &Probe, counter: Option<Counter>, is_last: bool) -> bool {
        let width = key_width(table);
        let again = self.asm.label();
        let collision = self.asm.label();
        let end = self.asm.label();
        // A set test whose action is a plain call can branch straight to the callee.
        let sole_callee = match table.payload {
            Payload::Same(action) if table.pairing.is_none() => {
                self.direct_address(Outcome::Action(action, counter))
            }
            _ => None,
        };
        let falls_through = !is_last || table.may_collide || sole_callee.is_some();
        let absent =
            if falls_through { JumpTarget::Label(end) } else { self.target(Outcome::Miss) };

        let bucket = self.home_bucket(table, absent);

        self.asm.bind(again);
        self.asm.op(Op::Cmp, width, Register(self.work), bucket);
        if let Some(callee) = sole_callee {
            self.asm.jump_if(JumpCondition::EQUAL, JumpTarget::Address(callee));
        } else {
            let other_key = if table.may_collide { JumpTarget::Label(collision) } else { absent };
            self.asm.jump_if(JumpCondition::NOT_EQUAL, other_key);
            if table.pairing.is_some() {
                // No other key in the table folds alike, so the probe need not go on.
                self.compare_second_word(bucket);
                self.asm.jump_if(JumpCondition::NOT_EQUAL, absent);
            }
            self.carry_out(table, bucket, counter);
        }

        if table.may_collide {
            self.asm.bind(collision);
            // `temp` is an index of words, or else the bucket's address.
            let unit = if matches!(bucket, Indexed { .. }) { 1 } else { 8 };
            self.op(Op::Add, Register(self.temp), Immediate(unit * table.bucket_words() as i32));
            self.asm.op(Op::Cmp, width, bucket, Immediate(0));
            self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(again));
        }
        self.asm.bind(end);
        falls_through
    }

    /// Emits the probe of an inline slot, which looks only in the key's home.
    pub(super) fn probe_home(&mut self, table: &Probe, Failure { miss, last_jump }: Failure) {
        let bucket = self.home_bucket(table, miss);
        self.asm.op(Op::Cmp, key_width(table), Register(self.work), bucket);
        if table.pairing.is_some() {
            self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(last_jump));
            self.compare_second_word(bucket);
        }
        self.asm.bind(last_jump);
        self.asm.jump_if(JumpCondition::NOT_EQUAL, miss);
        self.carry_out(table, bucket, None);
    }

    /// Hashes the key in `work`, after folding any second word into it. Returns the operand for its
    /// home, which uses `temp`. A key that is too large for a dense table goes to `absent`.
    fn home_bucket(&mut self, table: &Probe, absent: JumpTarget) -> MachineOperand {
        if let Some(pairing) = table.pairing {
            self.fold(pairing);
        }
        let index = self.temp;
        match table.hash {
            Hash::Dense { len } => {
                self.op(Op::Cmp, Register(self.work), Immediate(len as i32));
                self.asm.jump_if(JumpCondition::ABOVE_OR_EQUAL, absent);
                let (base, offset) = self.table_near_base(table.buckets).unwrap_or_else(|| {
                    self.asm.constant(self.temp, table.buckets);
                    (self.temp, 0)
                });
                return Indexed { base, index: self.work, scale: 8, offset };
            }
            Hash::BitField { shift, bits } => {
                self.asm.op(Op::Mov, Width::Bits32, Register(index), Register(self.work));
                if shift > 0 {
                    self.asm.op(Op::Shr, Width::Bits32, Register(index), Immediate(shift.into()));
                }
                self.asm.op(Op::And, Width::Bits32, Register(index), Immediate((1 << bits) - 1));
            }
            Hash::Multiply { multiplier, bits } => {
                let bits = i32::from(bits);
                if let Some(short) = short_multiplier(multiplier) {
                    self.asm.multiply32(index, self.work, short.cast_signed());
                    self.asm.op(Op::Shr, Width::Bits32, Register(index), Immediate(32 - bits));
                } else {
                    self.asm.constant(index, multiplier);
                    self.op(Op::Imul, Register(index), Register(self.work));
                    self.op(Op::Shr, Register(index), Immediate(64 - bits));
                }
            }
        }

        // From a count of buckets to a count of words.
        let tripled = Indexed { base: index, index, scale: 2, offset: 0 };
        match table.bucket_words() {
            1 => {}
            2 => self.asm.op(Op::Add, Width::Bits32, Register(index), Register(index)),
            _ => self.asm.op(Op::Lea, Width::Bits32, Register(index), tripled),
        }
        self.word_in_table(table)
    }

    /// Compares the key's second word with that in a paired bucket. May overwrite `work`.
    fn compare_second_word(&mut self, bucket: MachineOperand) {
        let mut second = self.kept_second_key();
        if !matches!(second, Register(_)) {
            self.mov(Register(self.work), second);
            second = Register(self.work);
        }
        self.op(Op::Cmp, second, bucket.plus(BUCKET_SECOND));
    }

    /// The operand for the word whose number is in `temp`, in `table`.
    ///
    /// With no base register in reach and no third scratch register, the key is spilled while
    /// `temp` becomes the word's address. A literal would avoid that, but reading code as data
    /// costs a cache line and a TLB entry.
    fn word_in_table(&mut self, table: &Probe) -> MachineOperand {
        let index = self.temp;
        let buckets = table.buckets;
        if let Some((base, offset)) = self.table_near_base(buckets) {
            let word = Indexed { base, index, scale: 8, offset };
            if table.pairing.is_none() {
                return word;
            }
            // To repeat the offset for each of three words would take more bytes than a far table
            // does, and slots are measured for those.
            self.op(Op::Lea, Register(index), word);
            return Memory(index, 0);
        }
        if let Some(base) = self.temp2 {
            self.asm.constant(base, buckets);
            return Indexed { base, index, scale: 8, offset: 0 };
        }
        let temporary = self.spilled(|area| area.temporary);
        self.mov(temporary, Register(self.work));
        self.asm.constant(self.work, buckets);
        self.op(Op::Lea, Register(index), Indexed { base: self.work, index, scale: 8, offset: 0 });
        self.mov(Register(self.work), temporary);
        Memory(index, 0)
    }

    /// The VM's base register and the distance to `buckets`, if every word of the first bucket is
    /// in its reach.
    fn table_near_base(&self, buckets: u64) -> Option<(Reg, i32)> {
        let registers = &self.layout.registers;
        registers.near_base(buckets + BUCKET_SECOND as u64)?;
        registers.near_base(buckets)
    }

    /// Emits `temp += addend`. A wide addend overwrites `work`.
    fn add_to_temp(&mut self, addend: u64) {
        let operand = match (as_i32(addend), self.layout.registers.near_base(addend)) {
            (Some(0), _) => return,
            (Some(addend), _) => Immediate(addend),
            (None, Some((base, 0))) => Register(base),
            _ if self.is_near(addend) => {
                self.op(Op::Lea, Register(self.work), Relative(JumpTarget::Address(addend)));
                Register(self.work)
            }
            _ => {
                self.asm.constant(self.work, addend);
                Register(self.work)
            }
        };
        self.op(Op::Add, Register(self.temp), operand);
    }

    /// Carries out the action in `bucket`, whose key has matched.
    fn carry_out(&mut self, table: &Probe, bucket: MachineOperand, counter: Option<Counter>) {
        if let Payload::Same(action) = table.payload {
            return self.fall_into(Outcome::Action(action, counter));
        }
        let field_base = self.field_base.take();
        if table.payload == Payload::CODE && !table.is_narrow && counter.is_none() {
            return self.leave_through(bucket.plus(8));
        }
        let value = self.temp;
        if table.is_narrow {
            self.asm.load(Size::Bits32, Extension::Sign, value, bucket.plus(4));
        } else {
            self.mov(Register(value), bucket.plus(8));
        }
        self.add_to_temp(table.base);
        self.count(counter, self.work);
        match table.payload {
            Payload::Operand(rest, operand) => {
                let inputs = Inputs::of(rest).with(operand, value);
                self.handler(rest.handler, Inputs { field_base, ..inputs });
            }
            Payload::Record(handler) => {
                let inputs = Inputs::new([OperandPlace::Record(value); 3]);
                self.handler(handler, Inputs { field_base, ..inputs });
            }
            _ if self.is_slot_body() => self.call_callee_or_record(value),
            _ => self.jump_to_callee_or_record(value),
        }
    }

    /// As [`jump_to_callee_or_record`](Self::jump_to_callee_or_record), for an inline slot. The two
    /// ways join, since it may have only one call.
    fn call_callee_or_record(&mut self, value: Reg) {
        let call = self.asm.label();
        self.mov(Register(self.work), Register(value));
        self.op(Op::Test, Register(value), Register(value));
        self.asm.jump_if(JumpCondition::NEGATIVE.inverted(), JumpTarget::Label(call));
        self.open_record(value);
        self.mov(Register(self.work), Memory(self.work, 0));
        self.asm.bind(call);
        self.asm.call_through(Register(self.work));
    }

    /// Carries out the `value` of a mixed table, which is a callee, or an action record if its top
    /// bit is set.
    ///
    /// ```text
    ///             test r11, r11
    ///             js   in_record
    ///             jmp  r11
    /// in_record:  lea  r11, [r11 + r11]     the record's address, with no tag
    ///             mov  r10, [r11 + 24]
    ///             jmp  [r10]                the handler's standalone code
    /// ```
    pub(super) fn jump_to_callee_or_record(&mut self, value: Reg) {
        let in_record = self.asm.label();
        self.op(Op::Test, Register(value), Register(value));
        self.asm.jump_if(JumpCondition::NEGATIVE, JumpTarget::Label(in_record));
        self.asm.jump_through(Register(value));

        self.asm.bind(in_record);
        self.open_record(value);
        self.asm.jump_through(Memory(self.work, 0));
    }

    /// Puts the record that `value` stands for where a handler's standalone code expects it, and in
    /// `work` the address of a pointer to that code.
    fn open_record(&mut self, value: Reg) {
        let record = origin_register(&self.layout.registers);
        let doubled = Indexed { base: value, index: value, scale: 1, offset: 0 };
        self.op(Op::Lea, Register(record), doubled);
        self.mov(Register(self.work), Memory(record, RECORD_ENTRY));
    }
}

/// The width of the keys in the buckets of `table`.
fn key_width(table: &Probe) -> Width {
    if table.is_narrow { Width::Bits32 } else { Width::Bits64 }
}
