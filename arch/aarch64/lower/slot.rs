//! The body of an inline slot, and the padding that makes it fill the slot.
//!
//! ```text
//! b    body                 the open gate, which jumps over any spare bytes
//! ldr  w17, [x0]
//! cmp  x17, #7
//! b.ne fallback
//! bl   callee
//! ```
//!
//! The open gate is a branch, so that the body is fetched only after it. The architecture lets no
//! other instruction of a body change while it runs (rule `gates`).

use std::sync::Arc;

use super::{Emitter, Lowering};
use crate::arch::aarch64::encode::{self, JumpTarget};
use crate::arch::aarch64::site::{BRANCH_BYTES, TRAP_BYTE};
use crate::arch::outcome::Outcome;
use crate::arch::slot_len::{self, Measurement, Sample};
use crate::stubs::action::Action;
use crate::stubs::plan::Routine;
use crate::stubs::slot::{self, Fallback, InlineCase, SlotPlace, SlotStep};
use crate::stubs::table::Probe;

impl Lowering {
    /// All the bytes of the slot at `place` while it is open and holds `body`. `None` if the body
    /// is too long.
    pub fn lower_slot(&mut self, body: &[SlotStep], place: SlotPlace) -> Option<Vec<u8>> {
        let len = self.assemble(&Routine::Slot { body, fallback: place.fallback }, place.start);
        let spare = place.len.checked_sub(BRANCH_BYTES + len)?;
        let to_body = BRANCH_BYTES + spare;
        if !self.fix_up(place.start + to_body as u64) {
            return None;
        }
        let gate = encode::branch(None, to_body as i64).expect("a short jump");
        Some([&gate.to_le_bytes()[..], &vec![TRAP_BYTE; spare], self.bytes()].concat())
    }

    /// The length of the shortest slot near the address `at` that holds `body`.
    pub fn shortest_slot(&mut self, body: &[SlotStep], fallback: Fallback, at: u64) -> usize {
        BRANCH_BYTES + self.assemble(&Routine::Slot { body, fallback }, at)
    }

    /// The length that an inline slot needs, as [`slot_len::longest`] defines it. This overwrites
    /// the latest routine, and leaves none to fix up.
    pub fn longest_slot(&mut self, largest: InlineCase) -> Option<usize> {
        let layout = Arc::clone(&self.layout);
        slot_len::longest(&layout, largest, |sample| self.measure(sample))
    }

    fn measure(&mut self, sample: Sample) -> Measurement {
        let mut emitter = self.emitter(0, 0);
        emitter.choices = Some(sample.choices);
        emitter.slot_body(&[sample.step()], sample.fallback);
        Measurement {
            len: BRANCH_BYTES + self.bytes().len(),
            guesses: self.compiler.guesses_made(),
        }
    }
}

impl Emitter<'_> {
    /// Emits the body of an inline slot, which runs on into the VM's code.
    pub(super) fn slot_body(&mut self, body: &[SlotStep], fallback: Fallback) {
        let Some((&last, earlier)) = body.split_last() else { return };
        let served = self.asm.label();
        let end = self.asm.label();
        let to_fallback = fallback.address().map_or(JumpTarget::Label(end), JumpTarget::Address);
        self.fallback = Some(to_fallback);
        let is_object = slot::has_only_guards_of_objects(self.layout, body);
        if is_object {
            self.turn_away_immediates(to_fallback);
        }
        for &step in earlier {
            let next = self.asm.label();
            self.slot_step(step, is_object, JumpTarget::Label(next));
            self.asm.jump(JumpTarget::Label(served));
            self.asm.bind(next);
        }
        self.slot_step(last, is_object, to_fallback);
        self.asm.bind(served);
        if fallback == Fallback::Next {
            // A hit steps over the call.
            self.asm.emit(encode::branch(None, 8).expect("two instructions ahead"));
        }
        self.asm.bind(end);
    }

    /// Emits a guard and its action, for a receiver that is known to be an object.
    fn case_of_object(&mut self, key: u64, action: Action, miss: JumpTarget) {
        self.object_falling_through(key, miss);
        self.fall_into(Outcome::Action(action, None));
    }

    /// Emits one step, which sends the calls that it does not serve to `miss`. With `is_object`,
    /// immediates have been turned away already.
    fn slot_step(&mut self, step: SlotStep, is_object: bool, miss: JumpTarget) {
        self.key_layout = &self.layout.key;
        match step {
            SlotStep::Case { case: InlineCase { key: Some(key), action }, .. } if is_object => {
                self.case_of_object(key.first, action, miss);
            }
            SlotStep::Case { case, admits } => {
                self.admits = admits;
                self.keeps_first_word = self.must_keep_first_word([case.action].into_iter());
                self.is_keyed = case.key.is_some();
                if let Some(key) = case.key {
                    self.guard_falling_through(key, miss);
                }
                self.fall_into(Outcome::Action(case.action, None));
            }
            SlotStep::Probe(table) => self.probe_in_slot(&table, miss),
            SlotStep::VmTable(route) => {
                self.turn_away_immediates(miss);
                self.leave_by_vm_table(route, None, miss);
            }
        }
    }

    fn probe_in_slot(&mut self, table: &Probe, miss: JumpTarget) {
        self.load_key_of_object(&self.layout.key, miss);
        let second_word = table.pairing.map(|pairing| self.fold(pairing, Some(miss)));
        self.probe_home(table, second_word, miss);
    }
}
