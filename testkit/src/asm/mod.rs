//! An assembler for the host's ISA and C convention.
//!
//! This file has the parts that are the same on every ISA. `x86_64.rs` and `aarch64.rs` each add the
//! same instructions, and `functions.rs` and `slots.rs` have whole functions. For any other
//! instruction there is [`emit!`](crate::emit).

mod functions;
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod host;
mod slots;

use dynasmrt::VecAssembler;
pub use dynasmrt::{DynamicLabel, DynasmApi, DynasmLabelApi, dynasm};
pub use functions::*;
pub use host::*;
use picache::{Code, Family, Sequence};
pub use slots::*;

/// The outcome of a comparison that a branch can test.
#[derive(Clone, Copy, Debug)]
pub enum Condition {
    Equal,
    NotEqual,
    /// Less, as unsigned numbers.
    Below,
}

/// Makes code for one address.
pub struct Assembler {
    /// The buffer that [`emit!`](crate::emit) appends to.
    pub ops: VecAssembler<Relocation>,
    start: u64,
}

impl Assembler {
    pub fn at(start: u64) -> Assembler {
        Assembler { ops: VecAssembler::new(start as usize), start }
    }

    /// Starts a function with its landing pad. It can go at the start of any block, so it must not
    /// have a direct branch to an address.
    pub fn function() -> Assembler {
        let mut asm = Assembler::at(0);
        asm.bytes(Code::landing_pad());
        asm
    }

    /// The number of bytes so far.
    pub fn offset(&self) -> usize {
        self.ops.offset().0
    }

    /// The address of the next instruction.
    pub fn here(&self) -> u64 {
        self.start + self.offset() as u64
    }

    pub fn label(&mut self) -> DynamicLabel {
        self.ops.new_dynamic_label()
    }

    pub fn bind(&mut self, label: DynamicLabel) {
        self.ops.dynamic_label(label);
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.ops.extend(bytes);
    }

    pub fn nops(&mut self, count: usize) {
        self.bytes(&NOP.repeat(count));
    }

    pub fn ret(&mut self) {
        self.bytes(RETURN);
    }

    /// Makes the frame that a function needs before it calls another.
    pub fn enter(&mut self) {
        self.bytes(ENTER);
    }

    /// Removes the frame that [`enter`](Self::enter) made, and returns.
    pub fn leave(&mut self) {
        self.bytes(LEAVE);
        self.ret();
    }

    /// Pads with no-ops, and returns the address reached.
    pub fn align(&mut self, alignment: usize) -> u64 {
        while !self.here().is_multiple_of(alignment as u64) {
            self.bytes(NOP);
        }
        self.here()
    }

    /// As [`align`](Self::align), but with traps, which stop a processor that runs on past a branch.
    pub fn next_function(&mut self, alignment: usize) -> u64 {
        while !self.here().is_multiple_of(alignment as u64) {
            self.trap();
        }
        self.here()
    }

    /// Emits the call that picache asks for, and returns the offset at which to attach it.
    pub fn patchable_call(&mut self) -> usize {
        self.sequence(&Sequence::call(self.offset()))
    }

    /// As [`patchable_call`](Self::patchable_call), for a tail call that is patched in place.
    pub fn patchable_tail_call(&mut self, family: &Family) -> usize {
        self.sequence(&Sequence::tail_call_for(family, self.offset()))
    }

    /// Emits a call with no padding, as a compiler would, and returns the offset at which to attach it.
    pub fn bare_call(&mut self) -> usize {
        let offset = self.offset();
        self.bytes(CALL);
        offset
    }

    /// As [`bare_call`](Self::bare_call), for a jump.
    pub fn bare_jump(&mut self) -> usize {
        let offset = self.offset();
        self.bytes(JUMP);
        offset
    }

    /// Emits an inline slot of `len` bytes, and returns the offset at which it starts.
    pub fn slot(&mut self, len: usize) -> usize {
        self.sequence(&Sequence::slot(self.offset(), len).expect("a slot's length"))
    }

    /// Emits a watchpoint's gate, and returns the offset at which to attach it.
    pub fn gate(&mut self) -> usize {
        self.sequence(&Sequence::gate(self.offset()))
    }

    /// Returns the offset of the sequence's branch.
    fn sequence(&mut self, sequence: &Sequence) -> usize {
        let branch = self.offset() + sequence.branch_offset();
        self.bytes(sequence.bytes());
        branch
    }

    pub fn finish(self) -> Vec<u8> {
        self.ops.finalize().expect("labels in range")
    }
}
