//! The machine under the engine. `build.rs` says whether it has machine code, and this file is the
//! only place where an OS, or loom, is chosen.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicU8;

use crate::address::{ExecAddr, WritableAddr};
use crate::arch::Abi;
use crate::error::Error;
use crate::stubs::plan::Routine;

#[cfg(not(picache_loom))]
mod dual_mapping;
#[cfg(all(machine_code, not(picache_loom)))]
mod hints;
#[cfg_attr(picache_loom, path = "../model/machine/mod.rs")]
#[cfg_attr(
    not(picache_loom),
    cfg_attr(all(machine_code, target_os = "linux"), path = "linux/mod.rs"),
    cfg_attr(all(machine_code, windows), path = "windows/mod.rs"),
    cfg_attr(not(machine_code), path = "none.rs")
)]
pub mod host;
pub mod sanitizer;
#[cfg(all(machine_code, not(picache_loom)))]
mod stack;

/// `sync` is the standard library's module, or loom's.
pub use host::{Host, sync};

pub type Mapping = <Host as Os>::Mapping;
pub type Data = <Host as Os>::Data;

/// A mapping, and its pages that are in use. Touching any other would make it resident.
pub type InUse<'a, M> = (&'a M, Vec<Range<ExecAddr>>);

/// What the VM allows us to ask of the host.
#[derive(Clone, Copy, Debug)]
pub struct HostOptions {
    /// Code memory may be backed by a file, and need not be anonymous.
    pub files: bool,
    /// Off when the VM has one thread.
    pub barriers: bool,
    /// Whether code memory enforces aarch64's BTI. `None` is to do as the program does.
    pub branch_protection: Option<bool>,
}

/// Where a new mapping goes.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// Wholly within branch range of this address.
    Near(#[allow(dead_code, reason = "a platform with no backend maps nothing")] ExecAddr),
    /// Near the program's own code if there is room, so that calls to it need no veneer.
    NearProgram,
    /// Far from the host's own mappings if there is room, so that it takes no space near them.
    Remote,
}

/// Called on the forking thread. None may unwind.
#[allow(dead_code, reason = "not every platform forks")]
pub struct ForkHandlers {
    pub prepare: extern "C" fn(),
    pub in_parent: extern "C" fn(),
    pub in_child: extern "C" fn(),
}

/// Has an `extern "C" fn()` called as the program or library is loaded, where processes can fork.
/// It is a statement, so that a static link which takes the code around it takes this too.
macro_rules! at_load {
    ($function:path) => {{
        #[used]
        #[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
        static CONSTRUCTOR: extern "C" fn() = $function;
        std::hint::black_box(&CONSTRUCTOR);
    }};
}
pub(crate) use at_load;

/// All that the engine asks of an operating system. A value is proof that patching is allowed, and
/// the functions that take none are called only once there has been one.
pub trait Os: Sized + Send {
    type Mapping: CodeMapping;
    type Data: DataMapping;
    /// What is carried across a fork.
    type Forking: Default;

    /// The C convention.
    const ABI: &'static Abi;
    /// No machine code runs, nothing may spin, and all that is made is paid for in every run.
    const IS_MODEL: bool = false;

    fn open(options: HostOptions) -> Result<Self, Error>;
    fn page_size(&self) -> u64;
    /// Maps `wanted` bytes, or as few as `needed` if the address space is crowded.
    fn map(&self, needed: u64, wanted: u64, placement: Placement) -> Result<Self::Mapping, Error>;

    /// Lets the model switch threads at an operation that it cannot otherwise see.
    #[inline]
    fn let_model_switch() {}

    /// Returns once every thread has dropped the instructions that it had fetched.
    fn barrier(options: HostOptions) -> Result<(), Error>;
    /// Makes earlier writes to the VM's own code visible to instruction fetch.
    ///
    /// # Safety
    /// The range is mapped and readable.
    unsafe fn flush(range: Range<ExecAddr>);
    /// Stores a branch's word with one instruction, after all earlier stores.
    ///
    /// # Safety
    /// The four bytes may be written, and are aligned as the ISA needs.
    unsafe fn store_patch(at: WritableAddr, word: u32);

    /// Runs a miss so that `errno` is kept, and its stack overflows first or not at all.
    #[inline(always)]
    fn around_miss<T>(miss: impl FnOnce() -> T) -> T {
        miss()
    }
    /// Runs `body`, then puts back the floating-point modes and exception flags.
    #[inline(always)]
    fn keeping_floats(body: impl FnOnce()) {
        body();
    }

    /// The code that takes a miss entry into Rust and back.
    fn trampoline() -> ExecAddr;
    /// Code that only returns.
    fn returner() -> ExecAddr;
    /// The return address of a call that is in a stub, and its stack pointer after the return.
    ///
    /// # Safety
    /// `sp` and `link` are the registers of a thread that is stopped in a stub.
    unsafe fn caller(sp: u64, link: u64) -> (u64, u64);

    /// From now on, [`name_code`](Self::name_code) tells the platform's profiler. Where there is no
    /// such tool, a portable VM that asks for it still gets its engine.
    fn open_perf_map(&mut self) -> Result<(), Error> {
        Ok(())
    }
    /// Likewise, with the code and the time, in a file under `_directory`.
    fn open_jitdump(&mut self, _directory: &Path) -> Result<(), Error> {
        Ok(())
    }
    /// Likewise for the debugger.
    fn open_gdb(&mut self) -> Result<(), Error> {
        Ok(())
    }
    fn name_code(&mut self, _start: ExecAddr, _code: &[u8], _name: &str) {}
    fn forget_code(&mut self, _start: ExecAddr) {}

    /// Whether the unwinder is lost in code that it has not been told of.
    const NEEDS_UNWIND_INFO: bool = false;
    /// Tells it that any code in the range has no frame, until the result is dropped. No thread may
    /// be running there by then.
    fn register_leaves(_code: Range<ExecAddr>) -> Box<dyn Send> {
        Box::new(())
    }
    /// Keeps all engines from editing the unwinder's list and the debugger's.
    fn lock_registries() -> Option<std::sync::MutexGuard<'static, ()>> {
        None
    }

    /// Has `handlers` called around every fork that begins from now on. Returns whether there can be any.
    fn on_fork(_handlers: ForkHandlers) -> Result<bool, Error> {
        Ok(false)
    }
    fn before_fork(&self, _mappings: &[InUse<'_, Self::Mapping>]) -> Self::Forking {
        Self::Forking::default()
    }
    fn after_fork_in_parent(&self, _mappings: &[InUse<'_, Self::Mapping>]) {}
    /// After an error the child has no code, and writes to its mappings do nothing.
    fn after_fork_in_child(
        &mut self,
        _mappings: &[InUse<'_, Self::Mapping>],
        _carried: Self::Forking,
    ) -> Result<(), Error> {
        Ok(())
    }
}

/// An [`Os`]'s code memory. An address outside it is a panic. Only a write scope changes it, and
/// what each unsafe method needs is that no other thread reads or writes those bytes meanwhile.
pub trait CodeMapping: Send + Sync {
    fn range(&self) -> Range<ExecAddr>;
    /// A word may be patched meanwhile.
    fn read(&self, at: ExecAddr, bytes: &mut [u8]);
    unsafe fn write(&self, at: ExecAddr, bytes: &[u8]);
    /// Writes the code of a routine that is entered at `_entry`. Only the model needs its meaning.
    #[inline]
    unsafe fn install(&self, at: ExecAddr, bytes: &[u8], _entry: ExecAddr, _routine: &Routine<'_>) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.write(at, bytes) }
    }
    unsafe fn fill(&self, range: Range<ExecAddr>, byte: u8);
    unsafe fn store_patch(&self, at: ExecAddr, word: u32);
    fn flush(&self, range: Range<ExecAddr>);
    /// Makes the pages below `_end` ready to hold code. This seldom makes a system call.
    fn prepare_up_to(&self, _end: ExecAddr) -> Result<(), Error> {
        Ok(())
    }
    /// Gives whole pages back to the system, if it will take them.
    unsafe fn discard(&self, range: Range<ExecAddr>) -> bool;
}

/// Pages that an [`Os`] has mapped for data of ours, unmapped on drop.
///
/// They are for memory that is given back to the system while it stays readable. That must not be
/// done to memory from the allocator: on aarch64 it would clear the tags of a tagged heap.
pub trait DataMapping: Sized + Send + Sync {
    /// Maps `len` bytes of zeros. It is a multiple of 64 KiB, and so of any page size.
    fn zeroed(len: usize) -> Result<Self, Error>;
    fn bytes(&self) -> &[AtomicU8];
    /// Lets the system have the whole pages among these offsets, until they are next written.
    ///
    /// # Safety
    /// The bytes there are all zero, and stay so meanwhile.
    unsafe fn release(&self, zeros: Range<usize>);
}
