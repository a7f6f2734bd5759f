//! The probe of a hashed table, whose address and hash are constants in the stub.
//!
//! This is the probe of a table of callees with wide buckets. The key is in `work`, which is `r10`:
//!
//! ```text
//!             mov  r11, multiplier
//!             imul r11, r10
//!             shr  r11, 60              the home
//!             ...                       r11 = the address of that bucket
//! again:      cmp  r10, [r11]
//!             jne  collision
//!             jmp  [r11 + 8]
//! collision:  add  r11, 16
//!             cmp  qword [r11], 0
//!             jne  again
//! ```

use super::Emitter;
use crate::arch::chain::as_i32;
use crate::arch::handler::Inputs;
use crate::arch::outcome::Outcome;
use crate::arch::x86_64::abi::origin_register;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register, Relative};
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, MachineOperand, Op, Reg};
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;
use crate::stubs::table::{BUCKET_SECOND, Hash, Payload, Probe, RECORD_ENTRY};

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

        if let Some(pairing) = table.pairing {
            self.fold(pairing);
        }
        let bucket = self.home_bucket(table, absent);

        self.asm.bind(again);
        self.asm.op(Op::Cmp, width, Register(self.work), bucket);
        if let Some(callee) = sole_callee {
            self.asm.jump_if(JumpCondition::EQUAL, JumpTarget::Address(callee));
        } else {
            let other_key = if table.may_collide { JumpTarget::Label(collision) } else { absent };
            self.asm.jump_if(JumpCondition::NOT_EQUAL, other_key);
            if table.pairing.is_some() {
                self.check_second_word(bucket, absent);
            }
            self.carry_out(table, bucket, counter);
        }

        if table.may_collide {
            self.asm.bind(collision);
            self.op(Op::Add, Register(self.temp), Immediate(8 * table.bucket_words() as i32));
            self.asm.op(Op::Cmp, width, bucket, Immediate(0));
            self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(again));
        }
        self.asm.bind(end);
        falls_through
    }

    /// Hashes the key in `work`, and returns the operand for its home, which is based on `temp`. A
    /// key that is too large for a dense table goes to `absent`.
    fn home_bucket(&mut self, table: &Probe, absent: JumpTarget) -> MachineOperand {
        let index = self.temp;
        match table.hash {
            Hash::Dense { len } => {
                self.op(Op::Cmp, Register(self.work), Immediate(len as i32));
                self.asm.jump_if(JumpCondition::ABOVE_OR_EQUAL, absent);
                self.asm.constant(self.temp, table.buckets);
                Indexed { base: self.temp, index: self.work, scale: 8, offset: 0 }
            }
            Hash::Multiply { multiplier, bits } => {
                if table.is_narrow {
                    self.asm.multiply32(index, self.work, (multiplier >> 32) as i32);
                } else {
                    self.asm.constant(index, multiplier);
                    self.op(Op::Imul, Register(index), Register(self.work));
                }
                let product_bits = if table.is_narrow { 32 } else { 64 };
                let dropped = Immediate(product_bits - i32::from(bits));
                self.asm.op(Op::Shr, key_width(table), Register(index), dropped);

                // From a count of buckets to a count of words.
                let tripled = Indexed { base: index, index, scale: 2, offset: 0 };
                match table.bucket_words() {
                    1 => {}
                    2 => self.op(Op::Add, Register(index), Register(index)),
                    _ => self.op(Op::Lea, Register(index), tripled),
                }
                self.add_table_address(table.buckets);
                Memory(self.temp, 0)
            }
        }
    }

    /// Goes to `absent` unless a paired bucket has the key's second word. No other key in the table
    /// folds alike, so the probe need not go on. May overwrite `work`.
    fn check_second_word(&mut self, bucket: MachineOperand, absent: JumpTarget) {
        let mut second = self.kept_second_key();
        if !matches!(second, Register(_)) {
            self.mov(Register(self.work), second);
            second = Register(self.work);
        }
        self.op(Op::Cmp, second, bucket.plus(BUCKET_SECOND));
        self.asm.jump_if(JumpCondition::NOT_EQUAL, absent);
    }

    /// Turns the count of words in `temp` into an address in the table at `buckets`.
    ///
    /// With no third register, the key is spilled meanwhile. A literal would avoid that, but
    /// reading a stub as data costs a cache line and a TLB entry.
    fn add_table_address(&mut self, buckets: u64) {
        let base = self.temp2.unwrap_or(self.work);
        let temporary = self.spilled(|area| area.temporary);
        if base == self.work {
            self.mov(temporary, Register(base));
        }
        self.asm.constant(base, buckets);
        self.op(
            Op::Lea,
            Register(self.temp),
            Indexed { base, index: self.temp, scale: 8, offset: 0 },
        );
        if base == self.work {
            self.mov(Register(base), temporary);
        }
    }

    /// Emits `temp += addend`. A wide addend overwrites `work`.
    fn add_to_temp(&mut self, addend: u64) {
        let operand = match as_i32(addend) {
            Some(0) => return,
            Some(addend) => Immediate(addend),
            None if self.is_near(addend) => {
                self.op(Op::Lea, Register(self.work), Relative(JumpTarget::Address(addend)));
                Register(self.work)
            }
            None => {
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
        if table.payload == Payload::CODE && !table.is_narrow && counter.is_none() {
            return self.asm.jump_through(bucket.plus(8));
        }
        let value = self.temp;
        if table.is_narrow {
            self.asm.load_signed32(value, bucket.plus(4));
        } else {
            self.mov(Register(value), bucket.plus(8));
        }
        self.add_to_temp(table.base);
        self.count(counter, self.work);
        if let Payload::Operand(rest, operand) = table.payload {
            self.handler(rest.handler, Inputs::of(rest).with(operand, value));
        } else {
            self.jump_to_callee_or_record(value);
        }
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
    fn jump_to_callee_or_record(&mut self, value: Reg) {
        let in_record = self.asm.label();
        self.op(Op::Test, Register(value), Register(value));
        self.asm.jump_if(JumpCondition::NEGATIVE, JumpTarget::Label(in_record));
        self.asm.jump_through(Register(value));

        self.asm.bind(in_record);
        let record = origin_register(&self.layout.registers);
        let doubled = Indexed { base: value, index: value, scale: 1, offset: 0 };
        self.op(Op::Lea, Register(record), doubled);
        self.mov(Register(self.work), Memory(record, RECORD_ENTRY));
        self.asm.jump_through(Memory(self.work, 0));
    }
}

/// The width of the keys in the buckets of `table`.
fn key_width(table: &Probe) -> Width {
    if table.is_narrow { Width::Bits32 } else { Width::Bits64 }
}
