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
use crate::arch::aarch64::encode::{JumpCondition, JumpTarget, Label, Op, Reg};
use crate::arch::handler::Inputs;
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
        let second_word = table.pairing.map(|pairing| self.fold(pairing));
        self.find_home(table, absent);

        self.asm.bind(again);
        self.load_member(Width::Bits64, head, bucket, 0);
        if table.is_narrow {
            self.asm.emit(instruction::compare32(head, WORK));
        } else {
            self.asm.emit(instruction::registers(Op::Subs, ZERO, head, WORK, 0));
        }
        self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(collision));
        if table.bucket_words() > 1 {
            // This adds zero, so that the bucket's other words are loaded after its key.
            self.asm.emit(instruction::registers(Op::Eor, head, head, WORK, 0));
            self.asm.emit(instruction::registers(Op::Add, bucket, bucket, head, 0));
        }
        if let Some(second_word) = second_word {
            // No other key in the table folds alike, so the probe need not go on if this differs.
            self.load_member(Width::Bits64, head, bucket, BUCKET_SECOND);
            self.asm.emit(instruction::registers(Op::Subs, ZERO, head, second_word, 0));
            self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(absent));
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

    /// Hashes the key in [`WORK`], and puts the address of its home in the [`bucket`](Self::bucket)
    /// register. A key that is too large for a dense table goes to `absent`.
    fn find_home(&mut self, table: &Probe, absent: Label) {
        let index = match table.hash {
            Hash::Dense { len } => {
                self.compare(WORK, len.into());
                self.asm.jump_if(JumpCondition::HIGHER_OR_SAME, JumpTarget::Label(absent));
                WORK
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
        let value = if table.payload.is_operand_table() { self.head() } else { JUMP };
        if table.is_narrow {
            self.asm.emit(instruction::shift_right_signed(value, self.head(), 32));
        } else {
            self.load_member(Width::Bits64, value, self.bucket(), 8);
        }
        if table.base != 0 {
            self.asm.op(Op::Add, value, value, table.base, self.temp);
        }
        self.count(counter);
        if table.payload == Payload::CODE {
            self.asm.emit(instruction::jump_through(JUMP));
        } else if let Payload::Operand(rest, operand) = table.payload {
            let inputs = Inputs::of(rest).with(operand, value);
            self.handler(rest.handler, inputs, self.dependency_through_table(value));
        } else {
            self.jump_to_callee_or_record();
        }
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
    fn jump_to_callee_or_record(&mut self) {
        let in_record = self.asm.label();
        self.asm.jump_if(
            JumpCondition::BitSet { register: JUMP, bit: 63 },
            JumpTarget::Label(in_record),
        );
        self.asm.emit(instruction::jump_through(JUMP));

        self.asm.bind(in_record);
        self.asm.emit(instruction::shift_left(ORIGIN, JUMP, 1));
        self.load_member(Width::Bits64, self.temp2, ORIGIN, RECORD_ENTRY);
        self.load_member(Width::Bits64, JUMP, self.temp2, 0);
        self.asm.emit(instruction::jump_through(JUMP));
    }

    /// Loads from a bucket or a record. It overwrites only `to`, which must not be `base`.
    fn load_member(&mut self, width: Width, to: Reg, base: Reg, offset: i32) {
        self.asm.load(width, to, base, offset.into(), to);
    }
}
