//! The state with which one routine is lowered, and its use of registers.
//!
//! A stub never moves `rsp`, and may have only two scratch registers. `work` holds the key, or the
//! address that is being computed. `temp` holds a wide constant, or the address of a bucket.
//!
//! A call that came through a thunk also brings its origin in a scratch register, and the stub must
//! keep that in case it misses. With no third register, the origin is in `temp`. Wide constants
//! then come from literals, and code that cannot do without `temp` spills the origin to the stack.

use super::{Lowering, is_near};
use crate::arch::handler::Compiler;
use crate::arch::outcome::Deferred;
use crate::arch::x86_64::abi::{RSP, origin_register};
use crate::arch::x86_64::encode::MachineOperand::{Memory, Register, Relative};
use crate::arch::x86_64::encode::{Assembler, JumpTarget, Label, MachineOperand, Op, Reg};
use crate::stubs::key::{KeyLayout, Width};
use crate::stubs::plan::{Layout, OriginSource, Otherwise, Plan, SpillArea};
use crate::stubs::slot::Admits;
use crate::stubs::table::Probe;

/// Emits the instructions of one routine.
pub(super) struct Emitter<'a> {
    pub asm: &'a mut Assembler,
    pub deferred: &'a mut Deferred<Label>,
    pub compiler: &'a mut Compiler,
    pub layout: &'a Layout,

    /// The routine's address, or one near it.
    pub at: u64,
    /// Where a miss goes next: from a stub to the miss entry, and from there to the trampoline.
    pub miss: u64,
    /// The plan of a stub. It is empty for any other routine.
    pub plan: Plan<'a>,
    /// The tables that a stub probes.
    pub tables: &'a [Probe],
    /// Where the fallback is, if the routine is the body of an inline slot.
    pub fallback: Option<JumpTarget>,
    /// Which receivers the guard of an inline slot lets through.
    pub admits: Admits,
    /// What the handler compiler is to guess, if the code is only to be measured.
    pub choices: Option<u32>,

    /// The register in which keys and addresses are computed.
    pub work: Reg,
    /// The register for a second value.
    pub temp: Reg,
    /// A third register, if the convention has one to spare.
    pub temp2: Option<Reg>,
    /// Whether `temp` holds the call's origin, which a miss will need.
    pub temp_is_taken: bool,

    /// The layout of the word of the key that is being computed: the first or the second.
    pub key_layout: &'a KeyLayout,
    /// Whether the tests for immediates have left the result of the key's first step in `work`.
    pub is_untagged: bool,
    /// The register in which the way to the latest compare has left the field base, if it has.
    pub field_base: Option<Reg>,
    /// The place where the key is in `work`, and the probes or the way to the trampoline begin.
    pub with_key: Label,
}

impl Lowering {
    /// Empties the buffers, and starts a routine for the address `at`.
    pub(super) fn emitter(&mut self, origin: OriginSource, at: u64, miss: u64) -> Emitter<'_> {
        let layout = &*self.layout;
        self.assembler.clear();
        self.deferred.clear();
        let scratch = &layout.registers.scratch;
        let origin_register = origin_register(&layout.registers);
        // If the origin is in its register, that is used only when there is no other.
        let (temp, temp2) = if origin == OriginSource::Register && scratch.len() > 2 {
            (scratch[2], scratch.get(3))
        } else {
            (origin_register, scratch.get(2))
        };
        Emitter {
            with_key: self.assembler.label(),
            asm: &mut self.assembler,
            deferred: &mut self.deferred,
            compiler: &mut self.compiler,
            layout,
            at,
            miss,
            plan: Plan { cases: &[], otherwise: Otherwise::Miss, remainder: None },
            tables: &[],
            fallback: None,
            admits: Admits::WholeKey,
            choices: None,
            work: scratch[1],
            temp,
            temp2: temp2.copied(),
            temp_is_taken: origin == OriginSource::Register && temp == origin_register,
            key_layout: &layout.key,
            is_untagged: false,
            field_base: None,
        }
    }
}

impl Emitter<'_> {
    /// Whether the routine is the body of an inline slot, where no call has been made.
    pub fn is_slot_body(&self) -> bool {
        self.fallback.is_some()
    }

    /// The operand for the word of the spill area that `choose` picks.
    pub fn spilled(&self, choose: fn(SpillArea) -> i32) -> MachineOperand {
        self.on_stack(choose(self.layout.registers.spill_area))
    }

    /// The operand for the word at `offset` from a stub's stack pointer. An inline slot uses the
    /// same memory as the call that it stands for, which would have pushed a return address.
    pub fn on_stack(&self, offset: i32) -> MachineOperand {
        Memory(RSP, if self.is_slot_body() { offset - 8 } else { offset })
    }

    /// Whether a 32-bit distance reaches `address` from anywhere in the routine.
    pub fn is_near(&self, address: u64) -> bool {
        is_near(address, self.at)
    }

    /// The operand for the word at `address`. A far address is first put in the register `via`.
    pub fn absolute(&mut self, address: u64, via: Reg) -> MachineOperand {
        if self.is_near(address) {
            return Relative(JumpTarget::Address(address));
        }
        self.asm.constant(via, address);
        Memory(via, 0)
    }

    /// A register and an offset that add up to `address`: the VM's base register if that is near,
    /// and otherwise `via`, which is overwritten.
    pub fn base_and_offset(&mut self, address: u64, via: Reg) -> (Reg, i32) {
        self.layout.registers.near_base(address).unwrap_or_else(|| {
            self.asm.constant(via, address);
            (via, 0)
        })
    }

    /// Frees `temp`, if it holds the origin. A path that can still miss must then call
    /// [`restore_origin`](Self::restore_origin).
    pub fn spill_origin(&mut self) {
        if self.temp_is_taken {
            self.mov(self.spilled(|area| area.origin), Register(self.temp));
        }
    }

    pub fn restore_origin(&mut self) {
        if self.temp_is_taken {
            self.mov(Register(self.temp), self.spilled(|area| area.origin));
        }
    }

    /// Emits a 64-bit instruction.
    pub fn op(&mut self, op: Op, left: MachineOperand, right: MachineOperand) {
        self.asm.op(op, Width::Bits64, left, right);
    }

    /// Emits a 64-bit move, unless it would do nothing.
    pub fn mov(&mut self, to: MachineOperand, from: MachineOperand) {
        if to != from {
            self.op(Op::Mov, to, from);
        }
    }
}
