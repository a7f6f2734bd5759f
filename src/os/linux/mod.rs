//! The host for Linux, on x86-64 and aarch64.

mod backing;
mod bti;
mod data;
pub mod pages;
mod placement;
mod views;

use std::ops::Range;
pub use std::sync;
use std::sync::atomic::{AtomicU64, Ordering};

use pages::Pages;
use views::Views;

use super::dual_mapping::DualMapping;
use super::{ForkHandlers, HostOptions, MappingInUse, Os, Placement, stack};
use crate::address::ExecAddr;
use crate::arch::Abi;
use crate::arch::host::{abi, flush};
use crate::error::Error;

/// Linux, once it has agreed to make barriers.
pub struct Host {
    options: HostOptions,
}

/// The snapshots from which a forked child rebuilds its code memory.
///
/// Code memory is a shared mapping, so it is copied *before* the fork. A copy made in the child
/// would pick up the patches that the parent had made meanwhile. The snapshots are plain memory and
/// not files, since another fork handler may close every descriptor before ours runs.
#[derive(Default)]
pub struct Forking {
    /// One snapshot for each mapping, or the reason why it could not be made.
    snapshots: Vec<Result<Pages, Error>>,
}

impl Os for Host {
    type Mapping = DualMapping<Views>;
    type Data = data::Data;
    type Forking = Forking;

    const ABI: &'static Abi = &abi::LINUX;

    fn open(options: HostOptions) -> Result<Host, Error> {
        if options.barriers {
            membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE)?;
        }
        Ok(Host { options })
    }

    fn page_size(&self) -> u64 {
        page_size()
    }

    fn map(&self, needed: u64, wanted: u64, placement: Placement) -> Result<Self::Mapping, Error> {
        let reserved = placement::reserve(needed, wanted, placement)?;
        Ok(DualMapping { views: Views::new(reserved, self.options)? })
    }

    fn barrier(options: HostOptions) -> Result<(), Error> {
        if options.barriers {
            membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE)?;
        }
        // That reached the other cores. On aarch64 the kernel leaves this one to the return from
        // the system call, which under an emulator may not synchronise it.
        flush::synchronize_core();
        Ok(())
    }

    #[inline]
    unsafe fn flush(range: Range<ExecAddr>) {
        // SAFETY: the range is mapped and readable, which is all that cache maintenance needs.
        unsafe { flush::flush(range.start.get(), (range.end - range.start) as usize) }
    }

    #[inline]
    fn around_miss<T>(miss: impl FnOnce() -> T) -> T {
        stack::probe();
        // SAFETY: a thread's `errno` is always readable.
        let errno = unsafe { *libc::__errno_location() };
        let outcome = miss();
        // SAFETY: `errno` is always writable. A fiber may be on another thread by now, so its
        // address is asked for again.
        unsafe { *libc::__errno_location() = errno };
        outcome
    }

    fn on_fork(handlers: ForkHandlers) -> Result<bool, Error> {
        let ForkHandlers { prepare, in_parent, in_child } = handlers;
        // SAFETY: the handlers take no arguments and do not unwind.
        match unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) } {
            0 => Ok(true),
            errno => Err(Error::Os { call: "pthread_atfork", errno }),
        }
    }

    fn before_fork(&self, mappings: &[MappingInUse<'_>]) -> Forking {
        let mut snapshots = Vec::new();
        for MappingInUse { mapping, resident } in mappings {
            snapshots.push(mapping.views.before_fork(resident));
        }
        Forking { snapshots }
    }

    fn after_fork_in_parent(&self, mappings: &[MappingInUse<'_>]) {
        for MappingInUse { mapping, .. } in mappings {
            mapping.views.after_fork_in_parent();
        }
    }

    fn after_fork_in_child(
        &self,
        mappings: &[MappingInUse<'_>],
        carried: Forking,
    ) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (MappingInUse { mapping, resident }, snapshot) in mappings.iter().zip(carried.snapshots)
        {
            // The other mappings must stop sharing the parent's memory even if this one fails.
            if let Err(error) = mapping.views.after_fork_in_child(snapshot, resident) {
                outcome = Err(error);
            }
        }
        outcome
    }
}

fn membarrier(command: libc::c_int) -> Result<(), Error> {
    // SAFETY: the call takes no pointer and changes no memory.
    match unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } {
        0 => Ok(()),
        _ => Err(refused("membarrier")),
    }
}

pub fn page_size() -> u64 {
    // This is not a `OnceLock`, since a forked child could inherit that locked.
    static CACHED: AtomicU64 = AtomicU64::new(0);
    if CACHED.load(Ordering::Relaxed) == 0 {
        // SAFETY: the call takes no pointer and changes no memory.
        CACHED.store(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64, Ordering::Relaxed);
    }
    CACHED.load(Ordering::Relaxed)
}

/// The largest file that the process may make. Growing one past that raises `SIGXFSZ`, which kills.
pub fn file_size_limit() -> Result<u64, Error> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the answer.
    match unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) } {
        0 => Ok(limit.rlim_cur),
        _ => Err(refused("getrlimit")),
    }
}

/// The error for the `call` that has just failed on this thread.
pub fn refused(call: &'static str) -> Error {
    from_io(call, &std::io::Error::last_os_error())
}

/// The error for a `call` that the standard library made for us.
pub fn from_io(call: &'static str, error: &std::io::Error) -> Error {
    Error::Os { call, errno: error.raw_os_error().unwrap_or(libc::EIO) }
}
