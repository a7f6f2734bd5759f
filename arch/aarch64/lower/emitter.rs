//! The state with which one routine is lowered, and its use of registers.
//!
//! A stub computes keys and targets in x17, leaves a thunk's origin alone in x16, and has three
//! more scratch registers. So it never spills. Constants are built from immediates, so there are no
//! literals either.

use super::Lowering;
use crate::arch::aarch64::abi::{JUMP, first_spare};
use crate::arch::aarch64::encode::{Assembler, JumpTarget, Label, Reg};
use crate::arch::handler::Compiler;
use crate::arch::outcome::Deferred;
use crate::stubs::key::KeyLayout;
use crate::stubs::plan::{Layout, Otherwise, Plan};
use crate::stubs::slot::Admits;
use crate::stubs::table::Probe;

/// The register in which keys and addresses are computed.
pub(super) const WORK: Reg = JUMP;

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
    /// Whether the key chooses the action. A bound site has the same action for every receiver.
    pub is_keyed: bool,
    /// Whether a guard copies the first of two words to `temp2`, for the handler's loads to depend
    /// on.
    pub keeps_first_word: bool,

    /// The register for constants that fit no immediate, which any step may overwrite.
    pub temp: Reg,
    /// A register for values that must outlast a step.
    pub temp2: Reg,
    /// Another such register.
    pub temp3: Reg,

    /// The layout of the word of the key that is being computed: the first or the second.
    pub key_layout: &'a KeyLayout,
    /// The place where the key is in [`WORK`], and the probes or the way to the trampoline begin.
    pub with_key: Label,
}

impl Lowering {
    /// Empties the buffers, and starts a routine for the address `at`.
    pub(super) fn emitter(&mut self, at: u64, miss: u64) -> Emitter<'_> {
        let layout = &*self.layout;
        self.assembler.clear();
        self.deferred.clear();
        let [temp, temp2, temp3] = first_spare(&layout.registers);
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
            is_keyed: true,
            keeps_first_word: false,
            temp,
            temp2,
            temp3,
            key_layout: &layout.key,
        }
    }
}

impl Emitter<'_> {
    /// Whether the routine is the body of an inline slot, where no call has been made.
    pub fn is_slot_body(&self) -> bool {
        self.fallback.is_some()
    }

    /// How far `address` is from the next instruction.
    pub fn distance(&self, address: u64) -> i64 {
        address.wrapping_sub(self.at).wrapping_sub(self.asm.bytes().len() as u64) as i64
    }
}
