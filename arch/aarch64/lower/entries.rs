//! The routines on either side of a stub: the thunk that leads to it, and the miss entry behind it.

use super::Emitter;
use crate::arch::aarch64::abi::{LINK_REGISTER, ORIGIN, TRAMPOLINE_ENTRY_BYTES};
use crate::arch::aarch64::encode::{JumpTarget, instruction};
use crate::arch::outcome::Outcome;
use crate::stubs::plan::OriginSource;

impl Emitter<'_> {
    /// Emits a miss entry, which enters the trampoline with three words in registers. Like all
    /// generated code it leaves `sp` alone, so one rule unwinds from any instruction.
    ///
    /// ```text
    /// ldr  x17, [x0]       the key
    /// mov  x16, x30        the origin
    /// mov  x9, context
    /// b    trampoline      its entry for a context in x9
    /// ```
    pub(super) fn miss_entry(&mut self, origin: OriginSource, context: u64) {
        // The second word is computed only to fault here if it must. Rust computes it again.
        if self.layout.second_key.as_ref().is_some_and(|second| !second.is_bare()) {
            self.load_second_key();
        }
        self.branch_on_immediates(Outcome::Key);
        self.load_key();
        self.asm.bind(self.with_key);
        if origin == OriginSource::ReturnAddress {
            self.asm.mov(ORIGIN, LINK_REGISTER);
        }
        self.asm.constant(self.temp, context);
        self.jump_by(self.temp2, self.miss + TRAMPOLINE_ENTRY_BYTES * u64::from(self.temp));
        self.emit_deferred();
    }

    /// Emits a thunk.
    ///
    /// ```text
    ///          bti  c
    ///          adr  x16, origin
    ///          b    miss            the patch point
    /// origin:  udf  #0
    /// ```
    pub(super) fn thunk(&mut self) {
        self.asm.emit(instruction::LANDING_PAD);
        self.asm.emit(instruction::address(ORIGIN, 8).expect("two instructions ahead"));
        self.asm.jump(JumpTarget::Address(self.miss));
        self.asm.emit(instruction::TRAP);
    }
}
