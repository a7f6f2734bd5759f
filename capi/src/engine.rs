//! Engines: making one, reclaiming its memory, and asking it about a fault from a signal handler.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use picache::{Engine, EngineBuilder, Epoch, UnwindInfo};

use crate::Address;
use crate::boundary::{catch_panics, create, free, produce};
use crate::number::{Flags, check_reserved};
use crate::observe::{picache_event, picache_event_fn};
use crate::pointer::{Context, required, text};
use crate::sized::{self, Growable};
use crate::status::*;

/// Owns code memory and families. It lasts until every handle made from it is freed too.
pub struct picache_engine(pub(crate) Engine);

/// A point in an engine's history.
pub struct picache_epoch(Epoch);

/// Maps no code and issues no barrier, for a host where even trying may kill the process.
pub const PICACHE_ENGINE_LOOKUP_ONLY: u32 = 1;
/// Never calls memfd_create.
pub const PICACHE_ENGINE_AVOID_MEMFD: u32 = 2;
/// Promises that one and the same thread uses the engine and its sites. Never calls membarrier. The
/// engine also frees old stubs and tables, and rewrites inline slots, without waiting for a reclaim. So
/// if a signal handler uses the engine while the thread is in a stub, a slot or a peek, it must not
/// return there.
pub const PICACHE_ENGINE_SINGLE_THREADED: u32 = 4;
/// Code memory never enforces aarch64's BTI. By default it does if the executable was linked with the
/// BTI property, as -mbranch-protection gives it.
pub const PICACHE_ENGINE_NO_BRANCH_PROTECTION: u32 = 8;
/// Names generated code in /tmp/perf-PID.map, for `perf report`.
pub const PICACHE_ENGINE_PERF_MAP: u32 = 16;
/// Describes generated code through GDB's JIT interface. A VM that uses the interface itself must not
/// be doing so on another thread while the first such engine is made.
pub const PICACHE_ENGINE_GDB: u32 = 32;
/// Registers all generated code with the unwinder, the guard in front of each picache_code too, so that
/// a sampling profiler gets from a stub to its caller. The VM's own unwind tables must each cover a
/// single picache_code. It affects all unwinding in the process: see docs/tools.md.
pub const PICACHE_ENGINE_ALL_UNWIND_INFO: u32 = 128;

/// Every flag of an engine. A new flag must not take 64, which older headers call
/// PICACHE_ENGINE_NO_UNWIND_INFO.
const ENGINE_FLAGS: u32 = PICACHE_ENGINE_LOOKUP_ONLY
    | PICACHE_ENGINE_AVOID_MEMFD
    | PICACHE_ENGINE_SINGLE_THREADED
    | PICACHE_ENGINE_NO_BRANCH_PROTECTION
    | PICACHE_ENGINE_PERF_MAP
    | PICACHE_ENGINE_GDB
    | PICACHE_ENGINE_ALL_UNWIND_INFO;

#[repr(C)]
pub struct picache_engine_options {
    pub size: usize,
    /// The most code memory to use, in bytes: at least a page. Zero means 256 MiB. The same figure, or
    /// 1 MiB if that is more, bounds each family's hashed tables, and the heap memory that waits to be
    /// reclaimed.
    pub budget: usize,
    /// Any of PICACHE_ENGINE_*.
    pub flags: u32,
    /// Zero.
    pub reserved: u32,
    /// May be null.
    pub on_event: picache_event_fn,
    /// Must last until the engine's last handle is freed.
    pub event_context: *mut c_void,
    /// Null, or a directory in UTF-8, where picache-XXXXXX/jit-PID.dump is written for `perf inject --jit`.
    pub jitdump: *const c_char,
}

// SAFETY: `size` comes first, and the other fields are integers and nullable pointers.
unsafe impl Growable for picache_engine_options {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, jitdump);
}

impl picache_engine_options {
    fn checked_flags(&self) -> Result<Flags> {
        Flags::new("engine", self.flags, ENGINE_FLAGS)
    }

    /// Makes a builder with every option but PICACHE_ENGINE_LOOKUP_ONLY and PICACHE_ENGINE_GDB, which
    /// only picache_engine_new acts on.
    ///
    /// # Safety
    /// `jitdump` is null or a C string. `on_event` is null, or can be called with `event_context` for as
    /// long as the engine lasts. With PICACHE_ENGINE_SINGLE_THREADED, only one thread uses the engine.
    unsafe fn builder(&self) -> Result<EngineBuilder> {
        let flags = self.checked_flags()?;
        check_reserved("`options->reserved`", self.reserved)?;
        let mut builder = Engine::builder().perf_map(flags.has(PICACHE_ENGINE_PERF_MAP));
        if flags.has(PICACHE_ENGINE_NO_BRANCH_PROTECTION) {
            builder = builder.branch_protection(false);
        }
        if flags.has(PICACHE_ENGINE_ALL_UNWIND_INFO) {
            builder = builder.unwind_info(UnwindInfo::All);
        }
        if flags.has(PICACHE_ENGINE_AVOID_MEMFD) {
            builder = builder.avoid_memfd();
        }
        if flags.has(PICACHE_ENGINE_SINGLE_THREADED) {
            // SAFETY: the flag is set, so only one thread uses the engine and its sites.
            builder = unsafe { builder.single_threaded() };
        }
        if !self.jitdump.is_null() {
            // SAFETY: `jitdump` is a C string, and the builder copies it.
            let directory = unsafe { text("jitdump", self.jitdump) }?;
            builder = builder.jitdump(directory);
        }
        if self.budget != 0 {
            builder = builder.budget(self.budget);
        }
        if let Some(hook) = self.on_event {
            let context = Context::new(self.event_context);
            builder = builder.on_event(move |event| {
                let event = picache_event::new(event);
                // SAFETY: only the engine calls this closure, and the context lasts as long as the engine.
                unsafe { hook(context.get(), &event) }
            });
        }
        Ok(builder)
    }
}

/// Makes an engine. `options` may be null. A host that cannot run patched code still gets one,
/// for lookups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_engine_new(
    options: *const picache_engine_options,
    out: Option<&mut MaybeUninit<*mut picache_engine>>,
) -> picache_status {
    create(out, || {
        // SAFETY: the C caller's `options` is null or as long as its `size` says.
        let options = unsafe { sized::read_or_default("options", options) }?;
        let flags = options.checked_flags()?;
        // SAFETY: the C caller filled in the options as their descriptions require.
        let builder = unsafe { options.builder() }?;
        if flags.has(PICACHE_ENGINE_LOOKUP_ONLY) {
            return Ok(picache_engine(builder.build_for_lookups()?));
        }
        // This option is set here and not in `builder`, so that a program that calls only
        // picache_engine_new_for_lookups does not link the support for GDB.
        // SAFETY: by setting the flag, the C caller promises that no other thread is using GDB's JIT
        // interface while the first such engine is made.
        let builder = unsafe { builder.gdb(flags.has(PICACHE_ENGINE_GDB)) };
        Ok(picache_engine(builder.build()?))
    })
}

/// As picache_engine_new with PICACHE_ENGINE_LOOKUP_ONLY. A program that makes no other kind of
/// engine, and links statically with --gc-sections, leaves out all that makes machine code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_engine_new_for_lookups(
    options: *const picache_engine_options,
    out: Option<&mut MaybeUninit<*mut picache_engine>>,
) -> picache_status {
    create(out, || {
        // SAFETY: the C caller's `options` is null or as long as its `size` says.
        let options = unsafe { sized::read_or_default("options", options) }?;
        // SAFETY: the C caller filled in the options as their descriptions require.
        let builder = unsafe { options.builder() }?;
        Ok(picache_engine(builder.build_for_lookups()?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn picache_engine_free(engine: Option<Box<picache_engine>>) {
    free(engine);
}

/// PICACHE_OK if entries, attachments and code memory work here, and otherwise the reason.
#[unsafe(no_mangle)]
pub extern "C" fn picache_engine_patching(engine: Option<&picache_engine>) -> picache_status {
    catch_panics(|| Ok(required("engine", engine)?.0.patching()?))
}

/// Closes an epoch: all that has been unlinked or freed so far. No thread can newly enter any of it.
///
/// It also closes each inline slot that could hold better code for what its site has become. Such a
/// slot takes its fallback until the reclaim. And it is when sites recover, of which it tells the event
/// hook: see PICACHE_FAMILY_NO_RECOVERY.
#[unsafe(no_mangle)]
pub extern "C" fn picache_epoch_new(
    engine: Option<&picache_engine>,
    out: Option<&mut MaybeUninit<*mut picache_epoch>>,
) -> picache_status {
    create(out, || Ok(picache_epoch(required("engine", engine)?.0.epoch()?)))
}

/// Frees an epoch without reclaiming it. A later one covers what it did.
#[unsafe(no_mangle)]
pub extern "C" fn picache_epoch_free(epoch: Option<Box<picache_epoch>>) {
    free(epoch);
}

/// Reuses the memory of what `epoch` closed, and frees `epoch`, even on an error. Inline slots
/// that were closed by then take the best code for their sites' present cases. A VM that never reclaims
/// stays correct, but its sites do not recover.
///
/// Since the epoch was made, each thread that uses the engine must have been in the VM's own code:
/// a callee or a resolver counts, but the event hook does not, and picache_engine_is_stub cannot
/// tell. None may start a call through an entry or attachment that was freed before the epoch, or
/// run, return to or be sent by a resolver to a block of code that was.
///
/// No point inside an inline slot is a safepoint, though it lies in the VM's code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_engine_reclaim(
    engine: Option<&picache_engine>,
    epoch: Option<Box<picache_epoch>>,
) -> picache_status {
    catch_panics(|| {
        let engine = required("engine", engine)?;
        let epoch = required("epoch", epoch)?;
        // SAFETY: the C caller has seen every thread pass a safepoint since the epoch was made, and no
        // thread will enter what was freed before it.
        unsafe { engine.0.reclaim(epoch.0) }?;
        Ok(())
    })
}

/// Whether a reclaim is worth its cost now: it would free a 256th of the budget, or give better code to
/// an inline slot that is in use. It takes no lock, so a VM can ask at every poll.
///
/// It does not say when sites could recover. So reclaim now and then anyway, as after each collection.
#[unsafe(no_mangle)]
pub extern "C" fn picache_engine_wants_reclaim(
    engine: Option<&picache_engine>,
    out: Option<&mut MaybeUninit<bool>>,
) -> picache_status {
    produce(out, || Ok(required("engine", engine)?.0.wants_reclaim()))
}

/// Whether `pc` is in code that the engine generated. Async-signal-safe, so it records no error:
/// a null engine gives false.
#[unsafe(no_mangle)]
pub extern "C" fn picache_engine_is_stub(engine: Option<&picache_engine>, pc: Address) -> bool {
    engine.is_some_and(|engine| engine.0.is_stub(pc))
}

/// If a thread with these registers faulted in a stub, stores where its call returns to and the
/// stack pointer after that, and gives true. `link` is x30, and is ignored on x86-64.
/// Async-signal-safe, so it records no error: a null pointer gives false.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_engine_faulting_caller(
    engine: Option<&picache_engine>,
    pc: Address,
    sp: Address,
    link: Address,
    return_address: Option<&mut MaybeUninit<Address>>,
    stack_pointer: Option<&mut MaybeUninit<Address>>,
) -> bool {
    let Some(engine) = engine else { return false };
    let Some(return_address) = return_address else { return false };
    let Some(stack_pointer) = stack_pointer else { return false };
    // The return address may be read from the stack, so a null `sp` is refused like any null pointer.
    if sp == 0 {
        return false;
    }
    // SAFETY: the C caller passes the registers of a thread that a fault has stopped.
    let Some(caller) = (unsafe { engine.0.faulting_caller(pc, sp, link) }) else { return false };
    return_address.write(caller.return_address);
    stack_pointer.write(caller.stack_pointer);
    true
}
