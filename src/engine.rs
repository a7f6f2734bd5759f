//! The engine: the root of every other handle.
//!
//! It owns the families, the machine code that they share, and the clock by which garbage is freed.
//! `engine/reclaim.rs` has that freeing.

mod builder;
mod core;
mod families;
mod fork;
mod reclaim;
mod tidy;
mod worklist;

pub use builder::EngineBuilder;
pub use core::{EngineCore, Shared};
pub use families::FamilyRef;
pub use reclaim::Epoch;
pub use tidy::After;
pub use worklist::{ListedLock, Part, PartRef};

use std::fmt;
use std::sync::Arc;

use crate::address::ExecAddr;
use crate::answer::Answer;
use crate::describe::Key;
use crate::error::Error;
use crate::family::FamilyBuilder;
use crate::invalidate::Batch;
use crate::miss::Miss;
use crate::observe::Stats;
use crate::os::cpu;
use crate::util::thread_bound::ThreadBound;

/// Owns code memory and the families that use it. Clones are handles to the same engine, which
/// lives until they and every other handle are dropped.
///
/// Running out of code memory is an [`Error`]. Running out of heap aborts the process, as it does
/// for Rust's own collections.
#[derive(Clone)]
pub struct Engine {
    pub(crate) core: Arc<EngineCore>,
}

impl Engine {
    /// An engine with the default options.
    ///
    /// A host that cannot run patched code still gets an engine, for lookups:
    /// [`patching`](Self::patching) tells.
    ///
    /// Make the first engine before starting threads: after that, Linux blocks for milliseconds to
    /// register the process for barriers.
    pub fn new() -> Result<Engine, Error> {
        Engine::builder().build()
    }

    /// As [`new`](Self::new), by [`EngineBuilder::build_for_lookups`].
    pub fn for_lookups() -> Result<Engine, Error> {
        Engine::builder().build_for_lookups()
    }

    /// Starts from the default options.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::new()
    }

    /// Whether entries, attachments and code memory work here, and if not, why.
    pub fn patching(&self) -> Result<(), Error> {
        self.core.machine_code()?.check_usable()
    }

    /// Whether it was built as [`single_threaded`](EngineBuilder::single_threaded), and so patches a
    /// call in place however that is aligned.
    pub fn is_single_threaded(&self) -> bool {
        self.core.shared.tidying.is_single_threaded
    }

    /// Starts a family of sites that find their key by `key` and ask `resolver` when they miss.
    ///
    /// The resolver returns an [`Action`](crate::Action) or an [`Answer`], which must depend only
    /// on the selector and the key. No lock, borrow or destructor of ours spans it: it may call
    /// through sites, invalidate, collect, unwind or `longjmp`.
    ///
    /// The call goes on with the answer even if an invalidation overtook it. So a resolver that
    /// passes a safepoint must choose its answer afterwards, or keep that answer's code alive.
    ///
    /// The engine keeps the resolver, so one that captures a handle of this engine keeps
    /// the engine alive for ever. [`Miss::family`] avoids that.
    pub fn family<A: Into<Answer>>(
        &self,
        key: Key,
        resolver: impl Fn(&mut Miss<'_>) -> A + Send + Sync + 'static,
    ) -> FamilyBuilder {
        FamilyBuilder::new(self.clone(), key, Box::new(move |miss| resolver(miss).into()))
    }

    /// As [`family`](Self::family), for a resolver that only this thread may run, such as one that
    /// holds an `Rc`.
    ///
    /// A miss that asks it on another thread panics. If the family ends on another thread, the
    /// resolver is leaked.
    pub fn local_family<A: Into<Answer>>(
        &self,
        key: Key,
        resolver: impl Fn(&mut Miss<'_>) -> A + 'static,
    ) -> FamilyBuilder {
        let resolver = ThreadBound::new(resolver);
        self.family(key, move |miss| {
            resolver.get().expect("picache: a local family missed on another thread")(miss)
        })
    }

    /// Starts a family for an interpreter that brings a resolver to each lookup, as with
    /// [`Site::lookup_with`](crate::Site::lookup_with).
    ///
    /// Any other lookup panics if it misses. Entries and attached calls are refused, with
    /// [`Error::NoResolver`].
    pub fn family_without_resolver(&self, key: Key) -> FamilyBuilder {
        let report = |_: &mut Miss<'_>| -> Answer {
            panic!("picache: a family with no resolver has missed; give it one with `lookup_with`")
        };
        self.family(key, report).resolver_is_stand_in()
    }

    /// Starts a batch of invalidations that share one barrier.
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(&self.core)
    }

    /// The engine's totals now.
    pub fn stats(&self) -> Stats {
        self.core.stats()
    }

    /// Whether `pc` is in a stub, entry or other code that the engine generated and has not freed.
    ///
    /// It takes no lock and allocates nothing, so a signal handler may call it.
    pub fn is_stub(&self, pc: usize) -> bool {
        self.core.machine_code().is_ok_and(|code| code.is_stub(ExecAddr::new(pc as u64)))
    }

    /// If a load or store at `pc` faulted in a stub, the call that was being dispatched.
    ///
    /// A stub that faults on its receiver or a field has changed only scratch registers, and what
    /// its handler had stored already. So a signal handler can treat the fault as the caller's. A
    /// sampling profiler may ask at any other instruction too. `link` is `x30` on aarch64 and is
    /// ignored on x86-64. Like [`is_stub`](Self::is_stub), it is safe in a signal handler.
    ///
    /// # Safety
    /// `pc`, `sp` and `link` are the registers of a thread that a signal or exception has stopped.
    pub unsafe fn faulting_caller(&self, pc: usize, sp: usize, link: usize) -> Option<Caller> {
        if !self.is_stub(pc) {
            return None;
        }
        // SAFETY: a stub is a leaf with no frame, so the return address is where the call put it.
        let (return_address, stack_pointer) = unsafe { cpu::caller(sp as u64, link as u64) };
        Some(Caller {
            return_address: return_address as usize,
            stack_pointer: stack_pointer as usize,
        })
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").finish_non_exhaustive()
    }
}

/// Where a call through a site returns to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// The address after the call.
    pub return_address: usize,
    /// The stack pointer once the call has returned.
    pub stack_pointer: usize,
}
