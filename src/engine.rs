//! The engine: code memory, reclamation, and the root of every other handle.

mod backend;
mod core;
mod families;
mod fork;
mod worklist;

pub use backend::Backend;
pub use core::EngineCore;
pub use worklist::{ListedLock, Part, PartRef};

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use crate::answer::Answer;
use crate::debug::UnwindInfo;
use crate::describe::Key;
use crate::error::Error;
use crate::family::FamilyBuilder;
use crate::invalidate::Batch;
use crate::memory::Tools;
use crate::miss::Miss;
use crate::observe::{Event, Stats};
use crate::os::{self, Host, Os};
use crate::sync::Tick;
use backend::MACHINE_CODE;
use core::EngineOptions;

/// Owns code memory and the families that use it. Clones are handles to the same engine, which
/// lives until they and every other handle are dropped.
///
/// Running out of code memory is an [`Error`]. Running out of heap aborts the process, as it does for
/// Rust's own collections.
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
    /// Make the first engine before starting threads: after that, Linux takes 9 to 16 ms to register
    /// the process for barriers.
    pub fn new() -> Result<Engine, Error> {
        Engine::builder().build()
    }

    /// As [`new`](Self::new), by [`EngineBuilder::build_for_lookups`].
    pub fn for_lookups() -> Result<Engine, Error> {
        Engine::builder().build_for_lookups()
    }

    /// Starts from the default options.
    pub fn builder() -> EngineBuilder {
        let host = os::HostOptions { files: true, barriers: true, branch_protection: None };
        let options =
            EngineOptions { budget: 256 << 20, tools: Tools::default(), hook: None, host };
        EngineBuilder { options, is_lookup_only: false }
    }

    /// Whether entries, attachments and code memory work here, and if not, why.
    pub fn patching(&self) -> Result<(), Error> {
        self.core.patching()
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
        FamilyBuilder::new(
            self.clone(),
            key,
            Box::new(move |family, question, call| {
                resolver(&mut Miss::new(family, question, call)).into()
            }),
        )
    }

    /// Starts a batch of invalidations that share one barrier.
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(&self.core)
    }

    /// Closes an epoch: all that has been unlinked or dropped so far.
    ///
    /// Once this returns, no thread can newly enter any of it. Bring each thread past a safepoint,
    /// then [`reclaim`](Self::reclaim). The only error is a refused barrier.
    pub fn epoch(&self) -> Result<Epoch, Error> {
        Ok(Epoch { engine: Arc::downgrade(&self.core), tick: self.core.epoch()? })
    }

    /// Frees what was unlinked or dropped before `epoch` was taken: stubs, tables, entries, code.
    /// Inline slots that were closed by then take their sites' new cases.
    ///
    /// A VM that never reclaims stays correct, but once its budget fills sites take a slower path.
    /// The only error is an epoch of another engine.
    ///
    /// # Safety
    /// Since `epoch` was taken, each thread that uses the engine has been at a point outside every
    /// call through a site, or inside its callee or its resolver; outside every peek; outside every lookup, or
    /// inside its resolver; and outside every [inline slot](crate::InlineSlot). That point happens after `epoch` was taken and before this call.
    ///
    /// No thread will start a call through an entry or attachment that was dropped before `epoch`
    /// was taken. None will run, return to or be sent by a resolver to a [`Code`](crate::Code)
    /// that was.
    pub unsafe fn reclaim(&self, epoch: Epoch) -> Result<(), Error> {
        if epoch.engine.as_ptr() != Arc::as_ptr(&self.core) {
            return Err(Error::WrongOwner { why: "the epoch belongs to another engine" });
        }
        // SAFETY: the caller vouches for the grace period.
        unsafe { self.core.reclaim(epoch.tick) };
        Ok(())
    }

    /// The engine's totals now.
    pub fn stats(&self) -> Stats {
        self.core.stats()
    }

    /// Whether `pc` is in a stub, entry or other code that the engine generated and has not freed.
    ///
    /// It takes no lock and allocates nothing, so a signal handler may call it.
    pub fn is_stub(&self, pc: usize) -> bool {
        self.core.is_stub(pc as u64)
    }

    /// If a load or store at `pc` faulted in a stub, the call that was being dispatched.
    ///
    /// A stub that faults on its receiver or a field has changed only scratch registers, and what its
    /// handler had stored already. So a signal handler can treat the fault as the caller's. A sampling
    /// profiler may ask at any other instruction too. `link` is `x30` on aarch64 and is ignored on
    /// x86-64. Like [`is_stub`](Self::is_stub), it is safe in a signal handler.
    ///
    /// # Safety
    /// `pc`, `sp` and `link` are the registers of a thread that a signal or exception has stopped.
    pub unsafe fn faulting_caller(&self, pc: usize, sp: usize, link: usize) -> Option<Caller> {
        // SAFETY: a stub is a leaf with no frame, so the call's linkage is where the call put it.
        let (return_address, stack_pointer) =
            self.is_stub(pc).then(|| unsafe { Host::caller(sp as u64, link as u64) })?;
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

/// A point in an engine's history, from [`Engine::epoch`].
#[derive(Debug)]
#[must_use = "nothing is freed until the epoch is reclaimed"]
pub struct Epoch {
    engine: Weak<EngineCore>,
    tick: Tick,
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

/// Options for an [`Engine`].
#[must_use]
pub struct EngineBuilder {
    options: EngineOptions,
    is_lookup_only: bool,
}

impl EngineBuilder {
    /// The most code memory to use, for stubs and the VM's own [`Code`](crate::Code) together. It
    /// counts whole pages, and is at least one. The default is 256 MiB.
    ///
    /// Caching also stops while unreclaimed heap memory is above the same figure, or 1 MiB if
    /// that is more. Past either limit calls stay correct and take a slower path.
    pub fn budget(mut self, bytes: usize) -> EngineBuilder {
        self.options.budget = bytes;
        self
    }

    /// Maps no code and issues no barrier, for a host where even trying may kill the process.
    pub fn lookup_only(self) -> EngineBuilder {
        EngineBuilder { is_lookup_only: true, ..self }
    }

    /// Never calls `memfd_create`. Code memory is then anonymous, which is also the fallback when
    /// the call is refused. If `mremap` cannot map that twice, it is a System V segment.
    pub fn avoid_memfd(mut self) -> EngineBuilder {
        self.options.host.files = false;
        self
    }

    /// Never calls `membarrier`, and patches calls in place however they are aligned.
    ///
    /// # Safety
    /// One and the same thread uses the engine and calls through its sites.
    pub unsafe fn single_threaded(mut self) -> EngineBuilder {
        self.options.host.barriers = false;
        self
    }

    /// Whether code memory enforces aarch64's BTI where the processor has it. By default it does so
    /// only if the program does: if the executable was linked with the BTI property, as
    /// `-mbranch-protection` gives it.
    ///
    /// The engine's own code always has landing pads. Where BTI is enforced, your own
    /// [`Code`](crate::Code) needs one wherever it is reached indirectly.
    pub fn branch_protection(mut self, on: bool) -> EngineBuilder {
        self.options.host.branch_protection = Some(on);
        self
    }

    /// Whether to name generated code in `/tmp/perf-PID.map`, for `perf report`. The default is
    /// off. It costs a write for each new stub, and implies [`avoid_memfd`](Self::avoid_memfd),
    /// because `perf` reads that file only for anonymous memory.
    pub fn perf_map(mut self, on: bool) -> EngineBuilder {
        self.options.tools.perf_map = on;
        self
    }

    /// Writes each routine's name, code and time to a jitdump file, for `perf inject --jit`. The file
    /// is `picache-XXXXXX/jit-PID.dump` under `directory`, which must exist and allow executable
    /// mappings. It costs a write for each new stub.
    pub fn jitdump(mut self, directory: impl Into<PathBuf>) -> EngineBuilder {
        self.options.tools.jitdump = Some(directory.into());
        self
    }

    /// Describes each routine through GDB's JIT interface, so that `bt` names it and finds its
    /// caller. It costs under 1 KiB for each stub.
    ///
    /// # Safety
    /// Nothing else in the process is using the interface while the first such engine is built.
    /// After that the two need no common lock.
    pub unsafe fn gdb(mut self, on: bool) -> EngineBuilder {
        self.options.tools.gdb = on.then_some(Host::open_gdb);
        self
    }

    /// Whether the process's unwinder is told of generated code. The default is
    /// [`UnwindInfo::None`].
    pub fn unwind_info(mut self, which: UnwindInfo) -> EngineBuilder {
        self.options.tools.unwind_info = which;
        self
    }

    /// Calls `hook` after each change to a site, on the thread that made it, with no lock held.
    ///
    /// It may use the engine. It can run in the middle of a call that missed, whose arguments it
    /// cannot see, so it must not move objects or free code.
    pub fn on_event(mut self, hook: impl Fn(&Event) + Send + Sync + 'static) -> EngineBuilder {
        self.options.hook = Some(Box::new(hook));
        self
    }

    /// Makes the engine. It fails for a bad option; for a host that refuses code memory or
    /// barriers, see [`Engine::patching`].
    pub fn build(self) -> Result<Engine, Error> {
        let EngineBuilder { mut options, is_lookup_only } = self;
        options.host.files &= !options.tools.perf_map;
        Ok(Engine { core: EngineCore::new(options, (!is_lookup_only).then_some(&MACHINE_CODE))? })
    }

    /// Makes a [lookup-only](Self::lookup_only) engine. A program that makes no other kind links
    /// without the encoder, the backends and code memory.
    pub fn build_for_lookups(self) -> Result<Engine, Error> {
        Ok(Engine { core: EngineCore::new(self.options, None)? })
    }
}

impl fmt::Debug for EngineBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineBuilder")
            .field("budget", &self.options.budget)
            .finish_non_exhaustive()
    }
}
