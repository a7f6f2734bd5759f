//! From routines to machine code.
//!
//! A stub computes keys and targets in x17, leaves a thunk's origin in x16, and has three more
//! scratch registers. Constants are built from immediates, so there are no literals.
#![forbid(unsafe_code)]

mod guards;
pub mod handler;
mod key;
mod ordering;
mod outcomes;
mod pair;
mod probe;
mod vtables;

use std::sync::Arc;

use super::abi::{JUMP, LINK_REGISTER, ORIGIN, TRAMPOLINE_ENTRY_BYTES, spare};
use super::encode::{Assembler, Label, Reg, Target, instruction};
use crate::arch::PrefixCode;
use crate::arch::handler::Compiler;
use crate::arch::outcome::{Deferred, Outcome};
use crate::arch::slot_len::{self, Candidate, Measurement};
use crate::stubs::key::{KeyLayout, Keys};
use crate::stubs::plan::{Admits, InlineCase, Layout, Origin, Otherwise, Plan, Routine};
use crate::stubs::table::Probe;

/// Keys and addresses are computed here.
const WORK: Reg = JUMP;

/// Generates one family's code, reusing its buffers.
pub struct Lowering {
    layout: Arc<Layout>,
    assembler: Assembler,
    deferred: Deferred<Label>,
    compiler: Compiler,
}

impl Lowering {
    pub fn new(layout: Arc<Layout>) -> Lowering {
        let compiler = handler::compiler(&layout);
        Lowering {
            layout,
            assembler: Assembler::default(),
            deferred: Deferred::default(),
            compiler,
        }
    }

    /// The code of `routine` for address `at`, which is its entry and a multiple of 16.
    pub fn lower(&mut self, routine: Routine<'_>, at: u64) -> &[u8] {
        self.assemble(&routine, at);
        assert!(self.fix_up(at), "a thunk's miss entry is out of its reach");
        self.bytes()
    }

    /// Fills in the addresses of the assembled routine, for `at`. Returns whether they all reach.
    #[must_use]
    pub fn fix_up(&mut self, at: u64) -> bool {
        self.assembler.fix_up(at)
    }

    pub fn bytes(&self) -> &[u8] {
        self.assembler.bytes()
    }

    /// Chooses the instructions of `routine` for an address at or near `at`, and returns its length.
    pub fn assemble(&mut self, routine: &Routine<'_>, at: u64) -> usize {
        match *routine {
            Routine::Stub { plan, tables, miss, .. } => {
                Emitter { plan, tables, ..self.emitter(at, miss) }.stub()
            }
            Routine::MissEntry { origin, context, trampoline } => {
                self.emitter(at, trampoline).miss_entry(origin, context);
            }
            Routine::Handler { program, given } => {
                self.emitter(at, 0).standalone_handler(program, given)
            }
            Routine::Slot { case, admits, fallback } => {
                self.emitter(at, 0).slot_body(case, admits, fallback);
            }
            Routine::Thunk { miss } => self.emitter(at, miss).thunk(),
        }
        self.bytes().len()
    }

    /// The length that the body of an inline slot needs, as [`slot_len::longest`] defines it. This
    /// overwrites the latest routine, and leaves none to fix up.
    pub fn longest_slot(&mut self, largest: InlineCase) -> Option<usize> {
        let layout = Arc::clone(&self.layout);
        slot_len::longest(&layout, largest, |candidate| self.measure(candidate))
    }

    fn measure(&mut self, candidate: Candidate) -> Measurement {
        let mut emitter = self.emitter(0, 0);
        emitter.choices = Some(candidate.choices);
        emitter.slot_body(Some(candidate.case), slot_len::ADMITS, candidate.fallback);
        Measurement { len: self.bytes().len(), guesses: self.compiler.guesses_made() }
    }

    /// A stub with one guard that ends at `callee` and falls through into it, if it fits in `room`.
    /// No stub changes the register that may hold an origin.
    pub fn lower_prefix(
        &mut self,
        key: Keys,
        _: Origin,
        miss: u64,
        callee: u64,
        room: usize,
    ) -> Option<PrefixCode<'_>> {
        let entry = [false, true].into_iter().find_map(|with_relay| {
            let entry = self.emitter(callee, miss).prefix(key, with_relay);
            let length = self.assembler.bytes().len();
            let at = callee.wrapping_sub(length as u64);
            (length <= room && self.assembler.fix_up(at)).then_some(entry)
        })?;
        Some(PrefixCode { bytes: self.assembler.bytes(), entry })
    }

    fn emitter(&mut self, at: u64, miss: u64) -> Emitter<'_> {
        let layout = &*self.layout;
        self.assembler.clear();
        self.deferred.clear();
        let mut free = spare(&layout.registers);
        let [temp, temp2, temp3] = [(); 3].map(|()| free.next().expect("enough scratch"));
        Emitter {
            with_key: self.assembler.label(),
            asm: &mut self.assembler,
            deferred: &mut self.deferred,
            compiler: &mut self.compiler,
            layout,
            key_layout: &layout.key,
            plan: Plan { guards: &[], otherwise: Otherwise::Miss, remainder: None },
            tables: &[],
            is_slot_body: false,
            admits: Admits::WholeKey,
            choices: None,
            is_keyed: true,
            keeps_first_word: false,
            at,
            miss,
            temp,
            temp2,
            temp3,
        }
    }
}

/// The state of one routine's lowering.
struct Emitter<'a> {
    asm: &'a mut Assembler,
    deferred: &'a mut Deferred<Label>,
    compiler: &'a mut Compiler,
    layout: &'a Layout,
    /// The one of the layout's keys that is being computed.
    key_layout: &'a KeyLayout,
    plan: Plan<'a>,
    tables: &'a [Probe],
    /// It is a slot's body, so no call has been made.
    is_slot_body: bool,
    admits: Admits,
    /// If the code is only to be measured, the answers for the handler compiler's guesses.
    choices: Option<u32>,
    /// The key chooses the action. That of a bound site is the same for every receiver.
    is_keyed: bool,
    /// The guard copies the first of two words to `temp2`, for the handler's loads to depend on.
    keeps_first_word: bool,
    at: u64,
    /// Where a miss goes next.
    miss: u64,
    /// Where [`Outcome::Key`] goes, with the key in [`WORK`].
    with_key: Label,
    /// Holds constants that fit no immediate, so any step may change it.
    temp: Reg,
    temp2: Reg,
    temp3: Reg,
}

impl Emitter<'_> {
    /// Enters the trampoline with the key, the context and the origin in registers. Like all
    /// generated code it leaves `sp` alone, so one rule unwinds from any instruction.
    fn miss_entry(&mut self, origin: Origin, context: u64) {
        // Rust computes the second key again, once it is known not to fault.
        if self.layout.second_key.as_ref().is_some_and(|it| !it.is_bare()) {
            self.load_second_key();
        }
        self.test_immediates(&self.key_layout.immediates, Outcome::Key, Self::branch);
        self.load_key();
        self.asm.bind(self.with_key);
        if origin == Origin::ReturnAddress {
            self.asm.mov(ORIGIN, LINK_REGISTER);
        }
        self.asm.constant(self.temp, context);
        self.jump_by(self.temp2, self.miss + TRAMPOLINE_ENTRY_BYTES * u64::from(self.temp));
        self.emit_deferred();
    }

    fn thunk(&mut self) {
        self.asm.emit(instruction::LANDING_PAD);
        self.asm.emit(instruction::address(ORIGIN, 8).expect("two instructions ahead"));
        self.asm.jump(Target::Address(self.miss));
        self.asm.emit(instruction::TRAP);
    }

    /// How far `address` is from the next instruction.
    fn distance(&self, address: u64) -> i64 {
        address.wrapping_sub(self.at).wrapping_sub(self.asm.bytes().len() as u64) as i64
    }
}
