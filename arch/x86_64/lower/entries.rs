//! The routines on either side of a stub: the thunk that leads to it, and the miss entry behind it.

use super::Emitter;
use crate::arch::outcome::Outcome;
use crate::arch::x86_64::abi::{RSP, origin_register};
use crate::arch::x86_64::encode::MachineOperand::{Memory, Register, Relative};
use crate::arch::x86_64::encode::{JumpTarget, Op};
use crate::stubs::plan::OriginSource;

impl Emitter<'_> {
    /// Emits a miss entry, which leaves three words in the spill area for the trampoline.
    ///
    /// ```text
    /// mov  r10, [rdi]
    /// mov  [rsp - 24], r10      the key
    /// mov  r10, [rsp]
    /// mov  [rsp - 16], r10      the origin
    /// mov  r10, context
    /// mov  [rsp - 32], r10
    /// jmp  trampoline
    /// ```
    pub(super) fn miss_entry(&mut self, origin: OriginSource, context: u64) {
        // The second word is computed only to fault here if it must. Rust computes it again.
        if self.layout.second_key.as_ref().is_some_and(|second| !second.is_bare()) {
            self.load_second_key();
        }
        self.branch_on_immediates(Outcome::Key);
        self.load_key();
        self.asm.bind(self.with_key);
        let work = Register(self.work);
        self.mov(self.spilled(|area| area.key), work);
        let origin = match origin {
            OriginSource::Register => Register(origin_register(&self.layout.registers)),
            OriginSource::ReturnAddress => {
                self.mov(work, Memory(RSP, 0));
                work
            }
        };
        self.mov(self.spilled(|area| area.origin), origin);
        self.asm.constant(self.work, context);
        self.mov(self.spilled(|area| area.context), work);
        self.fall_into(Outcome::Miss);
        self.emit_deferred();
    }

    /// Emits a thunk.
    ///
    /// ```text
    ///          endbr64
    ///          lea  r11, [origin]
    ///          jmp  miss            the patch point
    /// origin:
    /// ```
    pub(super) fn thunk(&mut self) {
        let origin = self.asm.label();
        let register = Register(origin_register(&self.layout.registers));
        self.asm.landing_pad();
        self.op(Op::Lea, register, Relative(JumpTarget::Label(origin)));
        self.asm.jump(JumpTarget::Address(self.miss));
        self.asm.bind(origin);
    }
}
