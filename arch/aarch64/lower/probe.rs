//! The probe of a hashed table, whose address and hash are constants in the stub.
//!
//! This is the probe of a table of callees with wide buckets. The key is in [`WORK`], which is
//! `x17`:
//!
//! ```text
//!             mov  x10, multiplier
//!             mul  x10, x10, x17
//!             lsr  x10, x10, #60        the home
//!             mov  x9, buckets
//!             add  x9, x9, x10, lsl #4
//! again:      ldr  x10, [x9]
//!             cmp  x10, x17
//!             b.ne collision
//!             eor  x10, x10, x17        zero, once the bucket's key has been loaded
//!             add  x9, x9, x10
//!             ldr  x17, [x9, #8]
//!             br   x17
//! collision:  add  x9, x9, #16
//!             ldr  x10, [x9]
//!             cbnz x10, again
//! ```
//!
//! A bucket's value must be loaded after its key (rule `table-generations`). A narrow bucket is
//! loaded whole. In a wide one, the address of the value depends on the loaded key. So no barrier
//! is needed.

use super::{Emitter, WORK};
use crate::arch::aarch64::abi::{JUMP, ORIGIN};
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{JumpCondition, JumpTarget, Op, Reg};
use crate::arch::handler::{Inputs, OperandPlace};
use crate::arch::outcome::Outcome;
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;
use crate::stubs::table::{BUCKET_SECOND, Hash, Payload, Probe, RECORD_ENTRY};

impl Emitter<'_> {
    /// Looks for the key in [`WORK`] in each of `tables`, and then misses.
    pub(super) fn probe_all<'t>(
        &mut self,
        tables: impl Iterator<Item = &'t Probe>,
        counter: Option<Counter>,
    ) {
        self.asm.bind(self.with_key);
        for table in tables {
            self.probe(table, counter);
        }
        self.fall_into(Outcome::Miss);
    }

    /// The register with the address of the bucket that the probe has come to.
    fn bucket(&self) -> Reg {
        self.temp
    }

    /// The register that the probe loads a bucket's first word into.
    fn head(&self) -> Reg {
        self.temp2
    }

    /// Emits the probe of one table. A key that is at its home takes no branch before its action,
    /// and an absent key falls through.
    fn probe(&mut self, table: &Probe, counter: Option<Counter>) {
        let again = self.asm.label();
        let collision = self.asm.label();
        let absent = self.asm.label();
        let bucket = self.bucket();
        let head = self.head();
        let second_word = table.pairing.map(|pairing| self.fold(pairing, None));
        self.find_home(table, JumpTarget::Label(absent));

        self.asm.bind(again);
        self.compare_key(table, JumpTarget::Label(collision));
        if let Some(second_word) = second_word {
            self.compare_second_word(second_word, JumpTarget::Label(absent));
        }
        self.carry_out(table, counter);

        self.asm.bind(collision);
        if table.may_collide {
            let key_width = if table.is_narrow { Width::Bits32 } else { Width::Bits64 };
            self.asm.op(Op::Add, bucket, bucket, 8 * table.bucket_words() as u64, head);
            self.load_member(key_width, head, bucket, 0);
            self.asm.jump_if(JumpCondition::NotZero(head), JumpTarget::Label(again));
        }
        self.asm.bind(absent);
    }

    /// Emits the probe of an inline slot, which looks only in the key's home. A key that is not
    /// there goes to `absent`. `second_word` is the register that has one, once it has been folded.
    pub(super) fn probe_home(
        &mut self,
        table: &Probe,
        second_word: Option<Reg>,
        absent: JumpTarget,
    ) {
        self.find_home(table, absent);
        self.compare_key(table, absent);
        if let Some(second_word) = second_word {
            self.compare_second_word(second_word, absent);
        }
        self.carry_out(table, None);
    }

    /// Goes to `other_key` unless the bucket has the key in [`WORK`].
    fn compare_key(&mut self, table: &Probe, other_key: JumpTarget) {
        let bucket = self.bucket();
        let head = self.head();
        self.load_member(Width::Bits64, head, bucket, 0);
        if table.is_narrow {
            self.asm.emit(instruction::compare32(head, WORK));
        } else {
            self.asm.emit(instruction::registers(Op::Subs, ZERO, head, WORK, 0));
        }
        self.asm.jump_if(JumpCondition::NOT_EQUAL, other_key);
        if table.bucket_words() > 1 {
            // This adds zero, so that the bucket's other words are loaded after its key.
            self.asm.emit(instruction::registers(Op::Eor, head, head, WORK, 0));
            self.asm.emit(instruction::registers(Op::Add, bucket, bucket, head, 0));
        }
    }

    /// Goes to `absent` unless a paired bucket has the second word in that register. No other key
    /// in the table folds alike, so the probe need not go on.
    fn compare_second_word(&mut self, second_word: Reg, absent: JumpTarget) {
        let found = self.head();
        self.load_member(Width::Bits64, found, self.bucket(), BUCKET_SECOND);
        self.asm.emit(instruction::registers(Op::Subs, ZERO, found, second_word, 0));
        self.asm.jump_if(JumpCondition::NOT_EQUAL, absent);
    }

    /// Hashes the key in [`WORK`], and puts the address of its home in the [`bucket`](Self::bucket)
    /// register. A key that is too large for a dense table goes to `absent`.
    fn find_home(&mut self, table: &Probe, absent: JumpTarget) {
        let index = match table.hash {
            Hash::Dense { len } => {
                self.compare(WORK, len.into());
                self.asm.jump_if(JumpCondition::HIGHER_OR_SAME, absent);
                WORK
            }
            Hash::BitField { shift, bits } => {
                self.asm.emit(instruction::extract_bits(self.temp2, WORK, shift, bits));
                self.temp2
            }
            Hash::Multiply { multiplier, bits } => {
                let index = self.temp2;
                self.asm.constant(index, multiplier);
                self.asm.emit(instruction::multiply(index, index, WORK));
                self.asm.emit(instruction::shift_right(index, index, 64 - bits));
                index
            }
        };
        // A bucket has 8, 16 or 24 bytes, so the index is added times 8, times 16, or both.
        let shifts: &[u8] = match table.bucket_words() {
            1 => &[3],
            2 => &[4],
            _ => &[3, 4],
        };
        let bucket = self.bucket();
        self.asm.constant(bucket, table.buckets);
        for &shift in shifts {
            self.asm.emit(instruction::registers(Op::Add, bucket, bucket, index, shift));
        }
    }

    /// Carries out the action in the bucket whose key has matched.
    fn carry_out(&mut self, table: &Probe, counter: Option<Counter>) {
        if let Payload::Same(action) = table.payload {
            return self.fall_into(Outcome::Action(action, counter));
        }
        let is_code = matches!(table.payload, Payload::CODE | Payload::Mixed);
        let value = if is_code { JUMP } else { self.head() };
        if table.is_narrow {
            self.asm.emit(instruction::shift_right_signed(value, self.head(), 32));
        } else {
            self.load_member(Width::Bits64, value, self.bucket(), 8);
        }
        if let Some((base, 0)) = self.layout.registers.near_base(table.base) {
            self.asm.emit(instruction::registers(Op::Add, value, value, base, 0));
        } else if table.base != 0 {
            self.asm.op(Op::Add, value, value, table.base, self.temp);
        }
        self.count(counter);
        let dependency = self.dependency_through_table(value);
        match table.payload {
            Payload::CODE => self.leave_through_jump(),
            Payload::Operand(rest, operand) => {
                self.handler(rest.handler, Inputs::of(rest).with(operand, value), dependency);
            }
            Payload::Record(handler) => {
                self.handler(handler, Inputs::new([OperandPlace::Record(value); 3]), dependency);
            }
            _ if self.is_slot_body() => self.call_callee_or_record(),
            _ => self.jump_to_callee_or_record(),
        }
    }

    /// As [`jump_to_callee_or_record`](Self::jump_to_callee_or_record), for an inline slot. The two
    /// ways join, since it may have only one call.
    fn call_callee_or_record(&mut self) {
        let call = self.asm.label();
        let is_callee = JumpCondition::BitClear { register: JUMP, bit: 63 };
        self.asm.jump_if(is_callee, JumpTarget::Label(call));
        self.open_record();
        self.asm.bind(call);
        self.asm.emit(instruction::call_through(JUMP));
    }

    /// Carries out the value of a mixed table, which is in [`JUMP`]. It is a callee, or an action
    /// record if its top bit is set.
    ///
    /// ```text
    ///             tbnz x17, #63, in_record
    ///             br   x17
    /// in_record:  lsl  x16, x17, #1         the record's address, with no tag
    ///             ldr  x10, [x16, #24]
    ///             ldr  x17, [x10]           the handler's standalone code
    ///             br   x17
    /// ```
    pub(super) fn jump_to_callee_or_record(&mut self) {
        let in_record = self.asm.label();
        self.asm.jump_if(
            JumpCondition::BitSet { register: JUMP, bit: 63 },
            JumpTarget::Label(in_record),
        );
        self.asm.emit(instruction::jump_through(JUMP));

        self.asm.bind(in_record);
        self.open_record();
        self.asm.emit(instruction::jump_through(JUMP));
    }

    /// Puts the record that the value in [`JUMP`] stands for where a handler's standalone code
    /// expects it, and that code's address in [`JUMP`].
    fn open_record(&mut self) {
        self.asm.emit(instruction::shift_left(ORIGIN, JUMP, 1));
        self.load_member(Width::Bits64, self.temp2, ORIGIN, RECORD_ENTRY);
        self.load_member(Width::Bits64, JUMP, self.temp2, 0);
    }

    /// Loads from a bucket or a record. It overwrites only `to`, which must not be `base`.
    pub(super) fn load_member(&mut self, width: Width, to: Reg, base: Reg, offset: i32) {
        self.asm.load(width, to, base, offset.into(), to);
    }
}
