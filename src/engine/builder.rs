//! An engine's options, and making one.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::core::{EngineCore, Hook, Shared};
use super::tidy::Tidying;
use super::worklist::Worklist;
use super::{Engine, fork};
use crate::arch::MissCallback;
use crate::debug::{ToolOptions, UnwindInfo};
use crate::error::Error;
use crate::link::{CodeOptions, Linker, LookupsOnly, MachineCode};
use crate::miss;
use crate::observe::Event;
use crate::os::HostOptions;
use crate::sync::Garbage;

/// Options for an [`Engine`].
#[must_use]
pub struct EngineBuilder {
    options: CodeOptions,
    hook: Option<Hook>,
}

impl EngineBuilder {
    pub(super) fn new() -> EngineBuilder {
        let host = HostOptions { files: true, barriers: true, branch_protection: None };
        EngineBuilder {
            options: CodeOptions { budget: 256 << 20, host, tools: ToolOptions::default() },
            hook: None,
        }
    }

    /// The most code memory to use, for stubs and the VM's own [`Code`](crate::Code) together. It
    /// counts whole pages, and is at least one. The default is 256 MiB.
    ///
    /// The same figure, or 1 MiB if that is more, bounds two kinds of heap memory. Each family's
    /// hashed tables evict answers to stay within it. And caching stops while unreclaimed memory is
    /// above it. Past any limit calls stay correct and take a slower path.
    pub fn budget(mut self, bytes: usize) -> EngineBuilder {
        self.options.budget = bytes;
        self
    }

    /// Never calls `memfd_create`. Code memory is then anonymous, which is also the fallback when
    /// the call is refused. If `mremap` cannot map that twice, it is a System V segment.
    pub fn avoid_memfd(mut self) -> EngineBuilder {
        self.options.host.files = false;
        self
    }

    /// Never calls `membarrier`, and patches calls in place however they are aligned. The engine
    /// also frees old stubs and tables, and rewrites inline slots, without waiting for a
    /// [reclaim](Engine::reclaim).
    ///
    /// # Safety
    /// One and the same thread uses the engine and calls through its sites. If a signal handler
    /// does either while that thread is in a stub, a slot or a peek, it does not return there.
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

    /// Writes each routine's name, code and time to a jitdump file, for `perf inject --jit`. The
    /// file is `picache-XXXXXX/jit-PID.dump` under `directory`, which must exist and allow
    /// executable mappings. It costs a write for each new stub.
    pub fn jitdump(mut self, directory: impl Into<PathBuf>) -> EngineBuilder {
        self.options.tools.jitdump = Some(directory.into());
        self
    }

    /// Describes each routine through GDB's JIT interface, so that `bt` names it and finds its
    /// caller. It keeps a small ELF file on the heap for each stub.
    ///
    /// # Safety
    /// Nothing else in the process is using the interface while the first such engine is built.
    /// After that the two need no common lock.
    pub unsafe fn gdb(mut self, on: bool) -> EngineBuilder {
        self.options.tools.set_gdb(on);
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
        self.hook = Some(Box::new(hook));
        self
    }

    /// Makes the engine. It fails for a bad option; for a host that refuses code memory or
    /// barriers, see [`Engine::patching`].
    pub fn build(mut self) -> Result<Engine, Error> {
        if self.options.tools.perf_map {
            self.options.host.files = false;
        }
        self.build_with(Some(miss::from_machine_code), |options, garbage| {
            Ok(Box::new(MachineCode::open(options, garbage)?))
        })
    }

    /// Makes an engine that has only lookups. It maps no code and issues no barrier, so it suits a
    /// host where even trying may kill the process. A program that makes no other kind of engine
    /// links without the encoder, the backends and code memory.
    pub fn build_for_lookups(self) -> Result<Engine, Error> {
        self.build_with(None, |_, _| Ok(Box::new(LookupsOnly)))
    }

    fn build_with(
        mut self,
        on_miss: Option<MissCallback>,
        make_linker: impl FnOnce(&CodeOptions, Arc<Garbage>) -> Result<Box<dyn Linker>, Error>,
    ) -> Result<Engine, Error> {
        let core = fork::register(|| {
            let garbage = Arc::new(Garbage::new(self.options.budget));
            let linker = make_linker(&self.options, Arc::clone(&garbage))?;
            // The hook is taken only once nothing can fail. Its destructor is the VM's code, and
            // must not run in here, with the list of engines locked.
            let hook = self.hook.take();
            Ok(EngineCore::new(Shared {
                linker,
                on_miss,
                tidying: Tidying::new(!self.options.host.barriers, &garbage),
                garbage,
                worklist: Arc::new(Worklist::new()),
                hook,
            }))
        })?;
        Ok(Engine { core })
    }
}

impl fmt::Debug for EngineBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineBuilder")
            .field("budget", &self.options.budget)
            .finish_non_exhaustive()
    }
}
