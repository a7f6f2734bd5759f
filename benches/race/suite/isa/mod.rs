//! The race's own machine code. Each ISA's directory has the same files and functions.
//!
//! A caller takes the first receiver's place, the end of the receivers, and its data caches. It
//! returns the sum of its calls' results. A callee takes a receiver and returns 32 bits.

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod host;

use dynasmrt::{DynamicLabel, DynasmApi, DynasmLabelApi, VecAssembler};
pub use host::*;
use picache::{Family, Sequence};

/// The size of a cache line.
pub const LINE: usize = 64;

/// What a stub does for one class.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Exit {
    Jump(u64),
    /// Returns the 32 bits at this offset in the receiver.
    Load(u32),
}

/// Makes code for one address.
pub struct Assembler {
    ops: VecAssembler<Relocation>,
    start: u64,
}

impl Assembler {
    pub fn at(start: u64) -> Assembler {
        Assembler { ops: VecAssembler::new(start as usize), start }
    }

    pub fn here(&self) -> u64 {
        self.start + self.ops.offset().0 as u64
    }

    pub fn bind(&mut self, label: DynamicLabel) {
        self.ops.dynamic_label(label);
    }

    pub fn label(&mut self) -> DynamicLabel {
        self.ops.new_dynamic_label()
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.ops.extend(bytes);
    }

    /// Pads with no-ops, and returns the address reached.
    pub fn align(&mut self, alignment: usize) -> u64 {
        while !self.here().is_multiple_of(alignment as u64) {
            nop(self);
        }
        self.here()
    }

    /// As [`align`](Self::align), but with traps, which stop a processor that runs on past a branch.
    pub fn next_function(&mut self, alignment: usize) -> u64 {
        while !self.here().is_multiple_of(alignment as u64) {
            trap(self);
        }
        self.here()
    }

    /// Emits the call that picache asks for, and returns the offset at which to attach it.
    pub fn patchable_call(&mut self) -> usize {
        self.patchable(Sequence::call)
    }

    /// As [`patchable_call`](Self::patchable_call), for the fastest tail call that picache offers.
    pub fn patchable_tail_call(&mut self, family: &Family) -> usize {
        self.patchable(|offset| Sequence::tail_call_for(family, offset))
    }

    /// Emits an inline slot of `len` bytes, and returns the offset at which it starts.
    pub fn slot(&mut self, len: usize) -> usize {
        self.patchable(|offset| Sequence::slot(offset, len).expect("a slot's length"))
    }

    /// Emits a watchpoint's gate, and returns the offset at which to attach it.
    pub fn gate(&mut self) -> usize {
        self.patchable(Sequence::gate)
    }

    fn patchable(&mut self, sequence: impl Fn(usize) -> Sequence) -> usize {
        let offset = self.ops.offset().0;
        let sequence = sequence(offset);
        self.bytes(sequence.bytes());
        offset + sequence.branch_offset()
    }

    pub fn finish(self) -> Vec<u8> {
        self.ops.finalize().expect("labels in range")
    }
}
