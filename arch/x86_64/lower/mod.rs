//! From routines to machine code.
//!
//! A stub works in two scratch registers and never moves `rsp`. With no third, the second also
//! holds a thunk's origin: wide constants then come from literals, and code that cannot do without
//! the register parks the origin where the ABI allows.
#![forbid(unsafe_code)]

mod guards;
pub mod handler;
mod immediates;
mod key;
mod outcomes;
mod pair;
mod probe;
mod vtables;

use crate::address::CodePtr;
use std::sync::Arc;

use super::abi::{RSP, origin_register};
use super::encode::MachineOperand::{Memory, Register, Relative};
use super::encode::{Assembler, Label, MachineOperand, Op, Reg, Target};
use super::template::{Form, Setting, TemplateWords, Templates};
use crate::arch::PrefixCode;
use crate::arch::chain::ComparedWord;
use crate::arch::handler::Compiler;
use crate::arch::outcome::{Deferred, Outcome};
use crate::arch::slot_len::{self, Candidate, Measurement};
use crate::stubs::action::Action;
use crate::stubs::key::{KeyLayout, Keys, Width};
use crate::stubs::plan::{
    Admits, CachedCase, InlineCase, Layout, Origin, Otherwise, Plan, Routine, SpillArea,
};
use crate::stubs::table::Probe;

/// An address this close to a routine's start is within rel32 range of all of it.
const NEAR: u64 = (1 << 31) - (1 << 15);

/// Generates one family's code, reusing its buffers.
pub struct Lowering {
    layout: Arc<Layout>,
    compared: ComparedWord,
    assembler: Assembler,
    deferred: Deferred<Label>,
    compiler: Compiler,
    templates: Templates,
    latest: Latest,
}

/// Where the latest routine is.
enum Latest {
    InAssembler,
    /// In the assembler, and worth keeping once it is linked.
    ToKeep(Form, TemplateWords),
    InTemplate(usize, TemplateWords),
}

impl Lowering {
    pub fn new(layout: Arc<Layout>) -> Lowering {
        let (assembler, deferred, templates) = Default::default();
        let (compared, latest) = (ComparedWord::new(&layout.key.path.steps), Latest::InAssembler);
        let compiler = handler::compiler(&layout);
        Lowering { layout, compared, assembler, deferred, compiler, templates, latest }
    }

    /// The code of `routine` for address `at`, which is its entry and a multiple of 16.
    pub fn lower(&mut self, routine: Routine<'_>, at: u64) -> &[u8] {
        self.assemble(&routine, at);
        assert!(self.fix_up(at), "a thunk's miss entry is out of its reach");
        self.bytes()
    }

    /// Chooses the instructions of `routine` for an address at or near `at`, and returns its length.
    #[inline(always)]
    pub fn assemble(&mut self, routine: &Routine<'_>, at: u64) -> usize {
        self.latest = Latest::InAssembler;
        if let Routine::Stub {
            plan: Plan { guards: [guard], otherwise: Otherwise::Miss, .. },
            tables: [],
            origin,
            miss,
        } = routine
            && let Some(len) = self.find_template(guard, *origin, *miss, at, None)
        {
            return len;
        }
        self.assemble_afresh(*routine, at)
    }

    fn assemble_afresh(&mut self, routine: Routine<'_>, at: u64) -> usize {
        match routine {
            Routine::Stub { plan, tables, origin, miss } => {
                Emitter { plan, tables, ..self.emitter(origin, at, miss) }.stub()
            }
            Routine::MissEntry { origin, context, trampoline } => {
                self.emitter(origin, at, trampoline).miss_entry(origin, context);
            }
            Routine::Handler { program, given } => {
                self.emitter(Origin::ReturnAddress, at, 0).standalone_handler(program, given);
            }
            Routine::Slot { case, admits, fallback } => {
                self.emitter(Origin::ReturnAddress, at, 0).slot_body(case, admits, fallback);
            }
            Routine::Thunk { miss } => self.emitter(Origin::Register, at, miss).thunk(),
        }
        self.assembler.relax()
    }

    /// Fills in the addresses of the assembled routine, for `at`. Returns whether they all reach.
    #[must_use]
    #[inline(always)]
    pub fn fix_up(&mut self, at: u64) -> bool {
        if let Latest::InTemplate(index, words) = &self.latest {
            return self.templates.get_mut(*index).fill(words, at);
        }
        self.fix_up_afresh(at)
    }

    fn fix_up_afresh(&mut self, at: u64) -> bool {
        let all_reach = self.assembler.fix_up(at);
        if let Latest::ToKeep(form, words) = self.latest {
            self.templates.learn(form, words, &self.assembler);
            self.latest = Latest::InAssembler;
        }
        all_reach
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self.latest {
            Latest::InTemplate(index, _) => self.templates.get(index).bytes(),
            Latest::InAssembler | Latest::ToKeep(..) => self.assembler.bytes(),
        }
    }

    /// The length that the body of an inline slot needs, as [`slot_len::longest`] defines it. This
    /// overwrites the latest routine, and leaves none to fix up.
    pub fn longest_slot(&mut self, largest: InlineCase) -> Option<usize> {
        let layout = Arc::clone(&self.layout);
        slot_len::longest(&layout, largest, |candidate| self.measure(candidate))
    }

    fn measure(&mut self, candidate: Candidate) -> Measurement {
        let mut emitter = self.emitter(Origin::ReturnAddress, 0, 0);
        emitter.choices = Some(candidate.choices);
        emitter.slot_body(Some(candidate.case), slot_len::ADMITS, candidate.fallback);
        Measurement { len: self.assembler.relax(), guesses: self.compiler.guesses_made() }
    }

    /// A stub with one guard that ends at `callee` and falls through into it, if it fits in `room`.
    #[inline]
    pub fn lower_prefix(
        &mut self,
        key: Keys,
        origin: Origin,
        miss: u64,
        callee: u64,
        room: usize,
    ) -> Option<PrefixCode<'_>> {
        if miss.abs_diff(callee) > NEAR {
            return None;
        }
        let guard = CachedCase { key, action: Action::call(CodePtr(callee)), counter: None };
        self.latest = Latest::InAssembler;
        let length =
            self.find_template(&guard, origin, miss, callee, Some(room)).unwrap_or_else(|| {
                self.emitter(origin, callee, miss)
                    .guard_falling_through(key, Target::Address(miss));
                self.assembler.relax()
            });
        let is_linked = self.fix_up(callee.wrapping_sub(length as u64));
        // Literals follow the code, where it must fall through.
        let has_literals =
            !matches!(self.latest, Latest::InTemplate(..)) && self.assembler.has_literals();
        (is_linked && length <= room && !has_literals)
            .then(|| PrefixCode { bytes: self.bytes(), entry: 0 })
    }

    /// The length of the stub for a lone `guard`, if there is a template for it.
    #[inline(always)]
    fn find_template(
        &mut self,
        guard: &CachedCase,
        origin: Origin,
        miss: u64,
        at: u64,
        prefix_room: Option<usize>,
    ) -> Option<usize> {
        let is_near = |address: u64| address.abs_diff(at) <= NEAR;
        let is_ordinary = guard.counter.is_none()
            && is_near(miss)
            && self.layout.second_key.is_none()
            && guard.action.handler.is_built_in()
            && guard.action.codes().all(is_near)
            && self.layout.key.immediates.iter().all(|immediate| immediate.key != guard.key.first);
        let compared =
            self.compared.word(guard.key.first).filter(|&word| is_ordinary && word != 0)?;
        let setting = Setting { origin, prefix_room: prefix_room.unwrap_or(0) as u8 };
        let (form, words) = Form::of(compared, guard.action, miss, setting);
        let index = self.templates.find(form);
        self.latest = index.map_or(Latest::ToKeep(form, words), |it| Latest::InTemplate(it, words));
        Some(self.templates.get(index?).bytes().len())
    }

    fn emitter(&mut self, origin: Origin, at: u64, miss: u64) -> Emitter<'_> {
        let layout = &*self.layout;
        self.assembler.clear();
        self.deferred.clear();
        let scratch = &layout.registers.scratch;
        let origin_register = origin_register(&layout.registers);
        let (temp, temp2) = match (origin, scratch.get(2)) {
            (Origin::Register, Some(&free)) => (free, scratch.get(3)),
            (_, temp2) => (origin_register, temp2),
        };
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
            has_field_base: false,
            at,
            miss,
            work: scratch[1],
            temp,
            temp2: temp2.copied(),
            is_untagged: false,
            temp_is_taken: origin == Origin::Register && temp == origin_register,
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
    /// The latest compare has left the field base in `work`.
    has_field_base: bool,
    at: u64,
    /// Where a miss goes next.
    miss: u64,
    /// Where [`Outcome::Key`] goes, with the key in `work`.
    with_key: Label,
    /// Keys and addresses are computed here.
    work: Reg,
    temp: Reg,
    temp2: Option<Reg>,
    /// `temp` holds something that is still needed.
    temp_is_taken: bool,
    /// The tests for immediates have left the result of the key's first step in `work`.
    is_untagged: bool,
}

impl Emitter<'_> {
    fn miss_entry(&mut self, origin: Origin, context: u64) {
        // Rust computes the second key again, once it is known not to fault.
        if self.layout.second_key.as_ref().is_some_and(|it| !it.is_bare()) {
            self.load_second_key();
        }
        self.test_immediates(&self.key_layout.immediates, Outcome::Key, |emitter, _, outcome| {
            emitter.target(outcome)
        });
        self.load_key();
        self.asm.bind(self.with_key);
        let work = Register(self.work);
        self.mov(self.spilled(|area| area.key), work);
        let origin = match origin {
            Origin::Register => Register(origin_register(&self.layout.registers)),
            Origin::ReturnAddress => {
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

    fn thunk(&mut self) {
        let origin = self.asm.label();
        let register = Register(origin_register(&self.layout.registers));
        self.asm.landing_pad();
        self.op(Op::Lea, register, Relative(Target::Label(origin)));
        self.asm.jump(Target::Address(self.miss));
        self.asm.bind(origin);
    }

    fn spilled(&self, place: fn(SpillArea) -> i32) -> MachineOperand {
        Memory(RSP, place(self.layout.registers.parking))
    }

    fn is_near(&self, address: u64) -> bool {
        address.abs_diff(self.at) <= NEAR
    }

    /// The word at `address`, reached through `via` if it is far.
    fn absolute(&mut self, address: u64, via: Reg) -> MachineOperand {
        if self.is_near(address) {
            return Relative(Target::Address(address));
        }
        self.asm.constant(via, address);
        Memory(via, 0)
    }

    /// Frees `temp` until [`Emitter::restore_origin`], or for good on a path that cannot miss.
    fn spill_origin(&mut self) {
        if self.temp_is_taken {
            self.mov(self.spilled(|area| area.origin), Register(self.temp));
        }
    }

    fn restore_origin(&mut self) {
        if self.temp_is_taken {
            self.mov(Register(self.temp), self.spilled(|area| area.origin));
        }
    }

    fn op(&mut self, op: Op, left: MachineOperand, right: MachineOperand) {
        self.asm.op(op, Width::Bits64, left, right);
    }

    fn mov(&mut self, to: MachineOperand, from: MachineOperand) {
        if to != from {
            self.op(Op::Mov, to, from);
        }
    }
}
