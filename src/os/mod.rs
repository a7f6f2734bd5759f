//! What the engine asks of the operating system, as the trait [`Os`], and the choice of the
//! [`Host`] that implements it. No other module chooses an OS.
//!
//! | host | when |
//! |---|---|
//! | `linux`, `windows` | `build.rs` has set `cfg(machine_code)` |
//! | `none` | on any other target, which has lookups only |
//! | `../model/machine` | under loom, whatever the target |
//!
//! [`cpu`] has the few things that depend on the processor and not on the OS.

use std::ops::Range;
use std::sync::atomic::AtomicU8;

use crate::address::ExecAddr;
use crate::arch::Abi;
use crate::error::Error;
use crate::stubs::plan::Routine;
use crate::stubs::slot::OpenedSlot;

mod code_store;
#[cfg_attr(any(picache_loom, not(machine_code)), path = "no_cpu.rs")]
pub mod cpu;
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

pub use code_store::store_at_once;
pub use host::Host;
/// The locks and atomics of the protocol: the standard library's, or loom's.
pub use host::sync;

/// The host's code memory.
pub type Mapping = <Host as Os>::Mapping;
/// The host's pages for the engine's own data.
pub type Data = <Host as Os>::Data;

/// A piece of code memory that a fork must copy.
#[allow(dead_code, reason = "not every platform forks")]
pub struct MappingInUse<'a> {
    pub mapping: &'a Mapping,
    /// Its resident pages, in order of address. Touching any other page would make it resident.
    pub resident: Vec<Range<ExecAddr>>,
}

/// What the VM allows us to ask of the host.
#[derive(Clone, Copy, Debug)]
pub struct HostOptions {
    /// Whether code memory may be backed by a file. If not, it is anonymous.
    pub files: bool,
    /// Whether barriers must reach other threads. They need not if the VM has only one.
    pub barriers: bool,
    /// Whether code memory enforces aarch64's BTI. With `None` it does if the program does.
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

/// The [`Os::Forking`] of a host that has no `fork`.
#[derive(Default)]
#[allow(dead_code, reason = "Linux forks")]
pub struct NeverForks;

/// The functions to call around a fork, on the thread that forks. None of them may unwind.
#[allow(dead_code, reason = "not every platform forks")]
pub struct ForkHandlers {
    pub prepare: extern "C" fn(),
    pub in_parent: extern "C" fn(),
    pub in_child: extern "C" fn(),
}

/// Arranges for an `extern "C" fn()` to be called when the program or library is loaded, on systems
/// that can fork. The macro is a statement, so a static linker that keeps the code around it keeps
/// the constructor too.
macro_rules! at_load {
    ($function:path) => {{
        #[used]
        #[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
        static CONSTRUCTOR: extern "C" fn() = $function;
        std::hint::black_box(&CONSTRUCTOR);
    }};
}
pub(crate) use at_load;

/// All that the engine asks of an operating system.
///
/// A value of the type is proof that the system allows patching. The functions that deal with
/// machine code and take no `self` are called only after [`open`](Self::open) has succeeded.
pub trait Os: Sized + Send {
    type Mapping: CodeMapping;
    type Data: DataMapping;
    /// What the parent prepares before a fork, for the child to rebuild its code memory from.
    type Forking: Default;

    /// The C calling convention.
    const ABI: &'static Abi;
    /// Whether this is the loom model. There no machine code runs and nothing may spin. Sizes are
    /// kept small too, since each of a model's many runs builds everything again.
    const IS_MODEL: bool = false;

    /// Checks that the system allows patching, and registers the process for barriers.
    fn open(options: HostOptions) -> Result<Self, Error>;
    fn page_size(&self) -> u64;
    /// Maps `wanted` bytes of code memory, or as few as `needed` if the address space is crowded.
    fn map(&self, needed: u64, wanted: u64, placement: Placement) -> Result<Self::Mapping, Error>;

    /// Lets the model switch threads at an operation that it cannot otherwise see.
    #[inline]
    fn let_model_switch() {}

    /// Returns once every thread has dropped the instructions that it had fetched.
    fn barrier(options: HostOptions) -> Result<(), Error>;
    /// Makes earlier writes to the code in `range` visible to instruction fetch.
    ///
    /// # Safety
    /// The range is mapped and readable.
    unsafe fn flush(range: Range<ExecAddr>);

    /// Runs a miss so that it leaves `errno` as it was, and so that a stack overflow comes before
    /// it takes a lock (rule `miss-leaves-no-trace`). Nothing here has a destructor, so `miss` may
    /// `longjmp`.
    #[inline]
    fn around_miss<T>(miss: impl FnOnce() -> T) -> T {
        miss()
    }

    /// Has `handlers` called around every fork that begins from now on. Returns whether this system
    /// forks at all.
    fn on_fork(_handlers: ForkHandlers) -> Result<bool, Error> {
        Ok(false)
    }
    /// Saves what a child will need in order to have its own copy of each mapping.
    fn before_fork(&self, _mappings: &[MappingInUse<'_>]) -> Self::Forking {
        Self::Forking::default()
    }
    /// Undoes whatever [`before_fork`](Self::before_fork) did to the parent's mappings.
    fn after_fork_in_parent(&self, _mappings: &[MappingInUse<'_>]) {}
    /// Gives the child its own copy of each mapping, at the same addresses. After an error the
    /// child has no code, and writes to its mappings do nothing.
    fn after_fork_in_child(
        &self,
        _mappings: &[MappingInUse<'_>],
        _carried: Self::Forking,
    ) -> Result<(), Error> {
        Ok(())
    }
}

/// One piece of code memory. Bytes are named by their executable addresses, and an address outside
/// the mapping is a panic. Only a write scope calls the methods that change code.
///
/// # Safety
/// Each unsafe method requires that no other thread reads or writes those bytes during the call.
pub trait CodeMapping: Send + Sync {
    /// The addresses at which the code runs.
    fn range(&self) -> Range<ExecAddr>;

    /// Copies code into `bytes`. Another thread may store a patch there meanwhile.
    fn read(&self, at: ExecAddr, bytes: &mut [u8]);

    /// Writes code of the VM's.
    unsafe fn write(&self, at: ExecAddr, bytes: &[u8]);

    /// Writes the code of a routine that is entered at `_entry`. Real machines need only the bytes.
    /// The model cannot run those, so it keeps `_routine` and evaluates that.
    #[inline]
    unsafe fn install(&self, at: ExecAddr, bytes: &[u8], _entry: ExecAddr, _routine: &Routine<'_>) {
        // SAFETY: no other thread uses these bytes during the call.
        unsafe { self.write(at, bytes) }
    }

    /// Sets every byte of `range` to `byte`.
    unsafe fn fill(&self, range: Range<ExecAddr>, byte: u8);

    /// Stores `patch` with one instruction, so other threads may be running it (rule `one-store`).
    unsafe fn store_patch(&self, at: ExecAddr, patch: u32);

    /// Stores the bytes of a gate with one instruction (rule `gates`). `opened` is what they open
    /// onto, if the gate is an inline slot's, and is only for the model.
    unsafe fn store_gate(&self, at: ExecAddr, bytes: &[u8], opened: Option<OpenedSlot<'_>>);

    /// Makes earlier writes to `range` visible to instruction fetch.
    fn flush(&self, range: Range<ExecAddr>);

    /// Makes the pages below `end` ready to hold code. This seldom makes a system call.
    fn prepare_up_to(&self, end: ExecAddr) -> Result<(), Error>;

    /// Gives whole pages back to the system, and returns whether it took them. What they held is
    /// lost, so they must be written before they are read or run again.
    unsafe fn discard(&self, pages: Range<ExecAddr>) -> bool;
}

/// Pages that the engine has mapped for its own data. They are unmapped on drop.
///
/// They are for memory that is given back to the system while it stays readable. That must not be
/// done to memory from the allocator: on aarch64 it would clear the tags of a tagged heap.
pub trait DataMapping: Sized + Send + Sync {
    /// Maps `len` bytes of zeros. `len` is a multiple of 64 KiB, and so of any page size.
    fn zeroed(len: usize) -> Result<Self, Error>;

    fn bytes(&self) -> &[AtomicU8];

    /// Lets the system have the whole pages among these offsets, until they are next written.
    ///
    /// # Safety
    /// The bytes there are all zero, and no thread changes them during the call.
    unsafe fn release(&self, zeros: Range<usize>);
}
