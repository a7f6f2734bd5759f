//! Lowers routines to aarch64 code.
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
//! ordering       what keeps a handler's loads after those of the key, with `unordered_loads`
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
mod ordering;
mod outcomes;
mod pair;
mod probe;
mod slot;
mod unordered_loads;
mod vtables;

use std::sync::Arc;

use emitter::{Emitter, WORK};

use super::encode::{Assembler, Label};
use crate::arch::PrefixCode;
use crate::arch::handler::Compiler;
use crate::arch::outcome::Deferred;
use crate::stubs::key::Keys;
use crate::stubs::plan::{Layout, OriginSource, Routine};

/// Generates the code of one family, and reuses its buffers from one routine to the next.
///
/// The length of a routine is needed before its address can be chosen. So
/// [`assemble`](Self::assemble) comes first, then [`fix_up`](Self::fix_up), and then
/// [`bytes`](Self::bytes).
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

    /// Assembles `routine` and fixes it up, for the address `at`. That is its entry, and a multiple
    /// of 16.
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

    /// The code of the latest routine, once it has been fixed up.
    pub fn bytes(&self) -> &[u8] {
        self.assembler.bytes()
    }

    /// Chooses the instructions of `routine` for an address at or near `at`, and returns its
    /// length.
    pub fn assemble(&mut self, routine: &Routine<'_>, at: u64) -> usize {
        match *routine {
            Routine::Stub { plan, tables, miss, .. } => {
                self.emitter(at, miss).stub(plan, tables);
            }
            Routine::ColdStub { table, origin, miss } => {
                self.emitter(at, miss).cold_stub(table, origin);
            }
            Routine::MissEntry { origin, context, trampoline } => {
                self.emitter(at, trampoline).miss_entry(origin, context);
            }
            Routine::Handler { program, source } => {
                self.emitter(at, 0).standalone_handler(program, source)
            }
            Routine::Slot { body, fallback } => self.emitter(at, 0).slot_body(body, fallback),
            Routine::Thunk { miss } => self.emitter(at, miss).thunk(),
        }
        self.bytes().len()
    }

    /// Lowers a prefix: a guard for `key` that ends at `callee` and falls through into it. Returns
    /// `None` if that does not fit in `room` bytes, or does not reach `miss`.
    ///
    /// The origin makes no difference here, since no guard changes the register that may hold it.
    pub fn lower_prefix(
        &mut self,
        key: Keys,
        _: OriginSource,
        miss: u64,
        callee: u64,
        room: usize,
    ) -> Option<PrefixCode<'_>> {
        for with_relay in [false, true] {
            let entry = self.emitter(callee, miss).prefix(key, with_relay);
            let len = self.bytes().len();
            if len <= room && self.fix_up(callee.wrapping_sub(len as u64)) {
                return Some(PrefixCode { bytes: self.bytes(), entry });
            }
        }
        None
    }
}
