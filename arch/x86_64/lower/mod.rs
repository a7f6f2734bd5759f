//! Lowers routines to x86-64 code.
//!
//! [`Lowering`] is what the engine calls. For each routine it makes an [`Emitter`], whose methods
//! are in the other files:
//!
//! ```text
//! guards         a stub's main path, from top to bottom
//! immediates     the tests that recognise immediates
//! key            the steps from an argument to its key
//! pair           guards of two words
//! vtables        the way through the VM's vtables and itables
//! probe          the probe of a hashed table
//! outcomes       what follows a branch: an action, or a miss
//! handler        the instructions of a handler
//! fall_through   the guards of inline slots and prefixes
//! slot           the body of an inline slot, and the padding that makes it fill the slot
//! cold           the stub that sites share until they are hot
//! entries        miss entries and thunks
//! ```
#![forbid(unsafe_code)]

mod cold;
mod emitter;
mod entries;
mod fall_through;
mod guards;
pub mod handler;
mod immediates;
mod key;
mod outcomes;
mod pair;
mod probe;
mod slot;
mod vtables;

use std::sync::Arc;

use emitter::Emitter;

use super::encode::{Assembler, JumpTarget, Label};
use super::template::{Form, TemplateWords, Templates};
use crate::address::CodePtr;
use crate::arch::PrefixCode;
use crate::arch::chain::ComparedWord;
use crate::arch::handler::Compiler;
use crate::arch::outcome::Deferred;
use crate::stubs::action::Action;
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Layout, OriginSource, Otherwise, Plan, Routine};

/// Whether `address` is within a 32-bit distance of all of a routine that starts at or near `at`.
#[inline]
fn is_near(address: u64, at: u64) -> bool {
    address.abs_diff(at) <= (1 << 31) - (1 << 15)
}

/// Generates the code of one family, and reuses its buffers from one routine to the next.
///
/// The length of a routine is needed before its address can be chosen. So
/// [`assemble`](Self::assemble) comes first, then [`fix_up`](Self::fix_up), and then
/// [`bytes`](Self::bytes).
pub struct Lowering {
    layout: Arc<Layout>,
    /// What the family's guards compare, for filling in templates.
    compared: ComparedWord,
    assembler: Assembler,
    deferred: Deferred<Label>,
    compiler: Compiler,
    templates: Templates,
    latest: Latest,
}

/// Where the code of the latest routine is.
enum Latest {
    InAssembler,
    /// It is in the assembler, and is to become a template once it has been fixed up.
    ToKeep(Form, TemplateWords),
    /// It is the template with this index, once that has been filled in with these words.
    InTemplate(usize, TemplateWords),
}

impl Lowering {
    pub fn new(layout: Arc<Layout>) -> Lowering {
        Lowering {
            compared: ComparedWord::new(&layout.key.path.steps),
            assembler: Assembler::default(),
            deferred: Deferred::default(),
            compiler: handler::compiler(&layout),
            templates: Templates::default(),
            latest: Latest::InAssembler,
            layout,
        }
    }

    /// Assembles `routine` and fixes it up, for the address `at`. That is its entry, and a multiple
    /// of 16.
    pub fn lower(&mut self, routine: Routine<'_>, at: u64) -> &[u8] {
        self.assemble(&routine, at);
        assert!(self.fix_up(at), "a thunk's miss entry is out of its reach");
        self.bytes()
    }

    /// Chooses the instructions of `routine` for an address at or near `at`, and returns its
    /// length.
    #[inline]
    pub fn assemble(&mut self, routine: &Routine<'_>, at: u64) -> usize {
        self.latest = Latest::InAssembler;
        if let Routine::Stub {
            plan: Plan { cases: [case], otherwise: Otherwise::Miss, .. },
            tables: [],
            origin,
            miss,
        } = routine
            && let Some(len) = self.find_template(case, *origin, *miss, at, 0)
        {
            return len;
        }
        self.assemble_afresh(*routine, at)
    }

    /// As [`assemble`](Self::assemble), with no template.
    fn assemble_afresh(&mut self, routine: Routine<'_>, at: u64) -> usize {
        match routine {
            Routine::Stub { plan, tables, origin, miss } => {
                self.emitter(origin, at, miss).stub(plan, tables);
            }
            Routine::ColdStub { table, origin, miss } => {
                self.emitter(origin, at, miss).cold_stub(table, origin);
            }
            Routine::MissEntry { origin, context, trampoline } => {
                self.emitter(origin, at, trampoline).miss_entry(origin, context);
            }
            Routine::Handler { program, source } => {
                self.emitter(OriginSource::ReturnAddress, at, 0)
                    .standalone_handler(program, source);
            }
            Routine::Slot { body, fallback } => {
                self.emitter(OriginSource::ReturnAddress, at, 0).slot_body(body, fallback);
            }
            Routine::Thunk { miss } => self.emitter(OriginSource::Register, at, miss).thunk(),
        }
        self.assembler.relax()
    }

    /// Fills in the addresses of the assembled routine, for `at`. Returns whether they all reach.
    #[must_use]
    #[inline]
    pub fn fix_up(&mut self, at: u64) -> bool {
        if let Latest::InTemplate(index, words) = &self.latest {
            return self.templates.get_mut(*index).fill(words, at);
        }
        self.fix_up_afresh(at)
    }

    /// As [`fix_up`](Self::fix_up), for a routine that is in the assembler.
    fn fix_up_afresh(&mut self, at: u64) -> bool {
        let all_reach = self.assembler.fix_up(at);
        if let Latest::ToKeep(form, words) = self.latest {
            self.templates.learn(form, words, &self.assembler);
            self.latest = Latest::InAssembler;
        }
        all_reach
    }

    /// The code of the latest routine, once it has been fixed up.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self.latest {
            Latest::InTemplate(index, _) => self.templates.get(index).bytes(),
            Latest::InAssembler | Latest::ToKeep(..) => self.assembler.bytes(),
        }
    }

    /// Lowers a prefix: a guard for `key` that ends at `callee` and falls through into it. Returns
    /// `None` if that does not fit in `room` bytes, or does not reach `miss`.
    #[inline]
    pub fn lower_prefix(
        &mut self,
        key: Keys,
        origin: OriginSource,
        miss: u64,
        callee: u64,
        room: usize,
    ) -> Option<PrefixCode<'_>> {
        if !is_near(miss, callee) {
            return None;
        }
        let case = CachedCase { key, action: Action::call(CodePtr(callee)), counter: None };
        self.latest = Latest::InAssembler;
        let len = match self.find_template(&case, origin, miss, callee, room as u8) {
            Some(len) => len,
            None => {
                self.emitter(origin, callee, miss)
                    .guard_falling_through(key, JumpTarget::Address(miss));
                self.assembler.relax()
            }
        };
        let all_reach = self.fix_up(callee.wrapping_sub(len as u64));
        // Literals would lie between the guard and the callee that it must fall into.
        let has_literals =
            !matches!(self.latest, Latest::InTemplate(..)) && self.assembler.has_literals();
        if !all_reach || len > room || has_literals {
            return None;
        }
        Some(PrefixCode { bytes: self.bytes(), entry: 0 })
    }

    /// Looks for a template for the stub whose only case is `case`. If there is one, it becomes the
    /// latest routine, and its length is returned. If there could be one but is none yet, the stub
    /// that is assembled next is marked to be kept.
    ///
    /// `prefix_room` is zero unless the stub is a prefix.
    #[inline]
    fn find_template(
        &mut self,
        case: &CachedCase,
        origin: OriginSource,
        miss: u64,
        at: u64,
        prefix_room: u8,
    ) -> Option<usize> {
        let compared = self.compared.word(case.key.first)?;
        let suits_a_template = compared != 0
            && case.counter.is_none()
            && is_near(miss, at)
            && self.layout.second_key.is_none()
            && case.action.handler.is_built_in()
            && case.action.codes().all(|code| is_near(code, at))
            && !self.layout.key.is_immediates(case.key.first);
        if !suits_a_template {
            return None;
        }
        let (form, words) = Form::of(compared, case.action, miss, origin, prefix_room);
        let Some(index) = self.templates.find(form) else {
            self.latest = Latest::ToKeep(form, words);
            return None;
        };
        self.latest = Latest::InTemplate(index, words);
        Some(self.templates.get(index).bytes().len())
    }
}
