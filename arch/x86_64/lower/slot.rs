//! The body of an inline slot, and the padding that makes it fill the slot.
//!
//! ```text
//! one case                       a probe
//!
//! cmp  dword [rdi], 7            mov    ecx, [rdi]
//! jne  fallback                  imul   eax, ecx, multiplier
//! call callee                    shr    eax, 30
//!                                mov    rdx, buckets
//!                                cmp    ecx, [rdx + rax * 8]
//!                                jne    fallback
//!                                movsxd rax, [rdx + rax * 8 + 4]
//!                                mov    rax, [rdi + rax]
//! ```
//!
//! A body ends where its slot does, so any padding comes first. The first five bytes are the gate,
//! which becomes a jump while threads run the slot. So no instruction may start inside those five
//! (rule `gates`).

use std::sync::Arc;

use super::fall_through::Failure;
use super::{Emitter, Lowering};
use crate::arch::outcome::Outcome;
use crate::arch::slot_len::{self, Measurement, Sample};
use crate::arch::x86_64::encode::MachineOperand::Register;
use crate::arch::x86_64::encode::{JumpTarget, Reg};
use crate::arch::x86_64::nops::nops;
use crate::arch::x86_64::site::{
    BRANCH_BYTES, LONGEST_NO_OP_BODY, OPEN_WATCHPOINT, TRAP_BYTE, closed_gate,
};
use crate::stubs::action::Action;
use crate::stubs::key::KeyLayout;
use crate::stubs::plan::{Layout, OriginSource, Routine};
use crate::stubs::program::Node;
use crate::stubs::slot::{self, Fallback, InlineCase, SlotPlace, SlotStep};
use crate::stubs::table::Probe;

/// The `cs` prefix, which changes nothing in 64-bit code but an instruction's length.
const IDLE_PREFIX: u8 = 0x2e;
const LONGEST_INSTRUCTION: usize = 15;

impl Lowering {
    /// All the bytes of the slot at `place` while it is open and holds `body`. `None` if the body
    /// is too long.
    pub fn lower_slot(&mut self, body: &[SlotStep], place: SlotPlace) -> Option<Vec<u8>> {
        let len = self.assemble(&Routine::Slot { body, fallback: place.fallback }, place.start);
        let spare = place.len.checked_sub(len)?;
        if !self.fix_up(place.start + spare as u64) {
            return None;
        }
        let code = self.bytes();
        if !place.can_change_whole_gate {
            let after_gate = spare.checked_sub(BRANCH_BYTES)?;
            return Some([&no_op_gate(place)[..], &filler(after_gate), code].concat());
        }
        if spare >= BRANCH_BYTES {
            return Some([&filler(spare), code].concat());
        }

        // A few spare bytes lengthen the first instruction, and so take no time. An instruction
        // that is too long for them all has no relative address, so it may move.
        let (first, rest) = code.split_at(self.assembler.first_instruction_len());
        let prefixes = spare.min(LONGEST_INSTRUCTION - first.len());
        if prefixes + first.len() < BRANCH_BYTES {
            return None;
        }
        Some([&[IDLE_PREFIX].repeat(prefixes), first, &nops(spare - prefixes), rest].concat())
    }

    /// The length of the shortest slot near the address `at` that holds `body`.
    pub fn shortest_slot(&mut self, body: &[SlotStep], fallback: Fallback, at: u64) -> usize {
        let len = self.assemble(&Routine::Slot { body, fallback }, at);
        self.with_gate(len)
    }

    /// The length that an inline slot needs, as [`slot_len::longest`] defines it. This overwrites
    /// the latest routine, and leaves none to fix up.
    pub fn longest_slot(&mut self, largest: InlineCase) -> Option<usize> {
        let layout = Arc::clone(&self.layout);
        slot_len::longest(&layout, largest, |sample| self.measure(sample))
    }

    fn measure(&mut self, sample: Sample) -> Measurement {
        let mut emitter = self.emitter(OriginSource::ReturnAddress, 0, 0);
        emitter.choices = Some(sample.choices);
        emitter.slot_body(&[sample.step()], sample.fallback);
        let len = self.assembler.relax();
        Measurement { len: self.with_gate(len), guesses: self.compiler.guesses_made() }
    }

    /// The length of the latest body, which has `len` bytes, once its first instruction covers the
    /// gate.
    fn with_gate(&self, len: usize) -> usize {
        len + BRANCH_BYTES.saturating_sub(self.assembler.first_instruction_len())
    }
}

/// An open gate that is a no-op, and has the same last byte as the closed gate.
fn no_op_gate(place: SlotPlace) -> [u8; BRANCH_BYTES] {
    let target = place.fallback.address().unwrap_or(place.start + place.len as u64);
    let mut gate = closed_gate(place.start, target).expect("a fallback that the gate reaches");
    gate[..4].copy_from_slice(&OPEN_WATCHPOINT.to_le_bytes());
    gate
}

/// `len` bytes of code that does nothing: no-ops, the longest first, or a jump over traps.
fn filler(len: usize) -> Vec<u8> {
    if len <= LONGEST_NO_OP_BODY {
        return nops(len);
    }
    let jump = closed_gate(0, len as u64).expect("a short jump");
    [&jump[..], &vec![TRAP_BYTE; len - BRANCH_BYTES]].concat()
}

impl<'a> Emitter<'a> {
    /// Emits the body of an inline slot, which runs on into the VM's code.
    pub(super) fn slot_body(&mut self, body: &[SlotStep], fallback: Fallback) {
        let Some((&last, earlier)) = body.split_last() else { return };
        let served = self.asm.label();
        let end = self.asm.label();
        let to_fallback = fallback.address().map_or(JumpTarget::Label(end), JumpTarget::Address);
        self.fallback = Some(to_fallback);
        let is_object = slot::has_only_guards_of_objects(self.layout, body);
        if is_object {
            self.turn_away_immediates(|_| to_fallback);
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
            self.asm.swallow_call();
        }
        self.asm.bind(end);
    }

    /// Emits a guard and its action, for a receiver that is known to be an object.
    fn case_of_object(&mut self, key: u64, action: Action, miss: JumpTarget) {
        let was_untagged = self.is_untagged;
        self.object_falling_through(key, miss, None);
        // The guard says if it has left the field base in `work`. If that is one step from the
        // receiver, it is the open box, and the next guard can start from there too.
        let stays_untagged =
            was_untagged && self.field_base.is_some() && self.layout.field_base.steps.len() == 1;
        self.fall_into(Outcome::Action(action, None));
        self.is_untagged = stays_untagged;
    }

    /// Emits one step, which sends the calls that it does not serve to `miss`. With `is_object`,
    /// immediates have been turned away already.
    fn slot_step(&mut self, step: SlotStep, is_object: bool, miss: JumpTarget) {
        match step {
            SlotStep::Case { case: InlineCase { key: Some(key), action }, .. } if is_object => {
                self.case_of_object(key.first, action, miss);
            }
            SlotStep::Case { case, admits } => {
                self.admits = admits;
                if let Some(key) = case.key {
                    self.guard_falling_through(key, miss);
                }
                self.fall_into(Outcome::Action(case.action, None));
            }
            SlotStep::Probe(table) => self.probe_in_slot(&table, miss),
            SlotStep::VmTable(route) => {
                self.turn_away_immediates(|_| miss);
                self.leave_by_vm_table(route, None, miss);
            }
        }
    }

    fn probe_in_slot(&mut self, table: &Probe, miss: JumpTarget) {
        let failure = Failure { miss, last_jump: self.asm.label() };
        if let Some(second) = &self.layout.second_key
            && !second.is_bare()
        {
            self.load_key_of_object(second, failure);
            self.mov(self.kept_second_key(), Register(self.work));
        }
        match self.register_for_field_base(table) {
            Some(spare) => self.load_key_keeping_field_base(spare, failure),
            None => self.load_key_of_object(&self.layout.key, failure),
        }
        self.probe_home(table, failure);
    }

    /// Puts the word that `key` computes in `work`, and turns immediates away.
    fn load_key_of_object(&mut self, key: &'a KeyLayout, failure: Failure) {
        self.key_layout = key;
        self.turn_away_immediates(|accepted| failure.target_after(accepted));
        self.load_key();
        self.key_layout = &self.layout.key;
    }

    /// A register that a probe does not need, if the field base is on the way to the key and the
    /// handler of `table` reads it. Keeping it there saves opening a tagged pointer twice.
    fn register_for_field_base(&self, table: &Probe) -> Option<Reg> {
        let Layout { key, field_base, handlers, registers, .. } = self.layout;
        let is_read = handlers
            .program(table.payload.handler()?)
            .nodes_in_slot()
            .any(|node| node == Node::FieldBase);
        let is_on_the_way = !field_base.steps.is_empty()
            && field_base.argument == key.path.argument
            && key.path.steps.starts_with(&field_base.steps);
        registers.scratch.get(3).copied().filter(|_| is_read && is_on_the_way)
    }

    /// Puts an object's key in `work`, by way of the field base, which is computed in `spare`.
    fn load_key_keeping_field_base(&mut self, spare: Reg, failure: Failure) {
        let steps = &self.layout.key.path.steps;
        let (to_object, to_key) = steps.split_at(self.layout.field_base.steps.len());

        let work = std::mem::replace(&mut self.work, spare);
        self.turn_away_immediates(|accepted| failure.target_after(accepted));
        let (receiver, to_object) = self.start_key(to_object);
        let object = self.follow(receiver, to_object);
        self.work = work;

        let key = self.follow(object, to_key);
        self.move_to_work(key);
        // An addition may have been put off, and then `spare` does not hold the object itself.
        self.field_base = (object.base == spare && object.offset == 0).then_some(spare);
    }
}
