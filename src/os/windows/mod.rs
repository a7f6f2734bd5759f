//! The host for Windows, on x86-64.

mod data;
mod placement;
mod section;
mod views;

use std::arch::x86_64::__cpuid;
use std::ffi::c_int;
use std::ops::Range;
pub use std::sync;

use views::Views;
use windows_sys::Win32::Foundation::{GetLastError, SetLastError};
use windows_sys::Win32::System::Diagnostics::Debug::FlushInstructionCache;
use windows_sys::Win32::System::SystemInformation::{GetSystemInfo, SYSTEM_INFO};
use windows_sys::Win32::System::Threading::{FlushProcessWriteBuffers, GetCurrentProcess};

use super::dual_mapping::DualMapping;
use super::{HostOptions, Os, Placement, stack};
use crate::address::ExecAddr;
use crate::arch::Abi;
use crate::arch::host::abi;
use crate::error::Error;

/// The page size of every x86-64 Windows.
const PAGE_BYTES: usize = 4096;

/// Windows, which always allows barriers.
pub struct Host {
    /// A view starts at a multiple of this.
    granularity: u64,
}

unsafe extern "C" {
    /// Where the C runtime keeps this thread's `errno`.
    safe fn _errno() -> *mut c_int;
}

impl Os for Host {
    type Mapping = DualMapping<Views>;
    type Data = data::Data;
    type Forking = super::NeverForks;

    const ABI: &'static Abi = &abi::WINDOWS;

    fn open(_: HostOptions) -> Result<Host, Error> {
        let mut system = SYSTEM_INFO::default();
        // SAFETY: `system` is a valid place for the answer.
        unsafe { GetSystemInfo(&mut system) };
        Ok(Host { granularity: system.dwAllocationGranularity.into() })
    }

    fn page_size(&self) -> u64 {
        PAGE_BYTES as u64
    }

    fn map(&self, needed: u64, wanted: u64, placement: Placement) -> Result<Self::Mapping, Error> {
        Ok(DualMapping { views: placement::map(needed, wanted, placement, self.granularity)? })
    }

    fn barrier(options: HostOptions) -> Result<(), Error> {
        if options.barriers {
            // SAFETY: the call takes no pointer and changes no memory.
            unsafe { FlushProcessWriteBuffers() };
            // That interrupts the other processors. Nothing says that it serialises this one, as
            // `CPUID` does.
            __cpuid(0);
        }
        Ok(())
    }

    /// An x86-64 processor needs no flush, but Microsoft asks for this call after every change to
    /// code. It is how an emulator, as on Windows on Arm, can learn that what it translated is
    /// stale.
    #[inline]
    unsafe fn flush(range: Range<ExecAddr>) {
        let start = range.start.as_ptr().cast();
        let len = (range.end - range.start) as usize;
        // SAFETY: the call changes no memory, and the caller vouches for the range. The process's
        // own handle has every right, so there is no refusal to report.
        unsafe { FlushInstructionCache(GetCurrentProcess(), start, len) };
    }

    #[inline]
    fn around_miss<T>(miss: impl FnOnce() -> T) -> T {
        stack::probe();
        // SAFETY: the call takes no pointer and changes no memory.
        let last_error = unsafe { GetLastError() };
        // SAFETY: a thread's `errno` is always readable.
        let errno = unsafe { *_errno() };
        let outcome = miss();
        // SAFETY: both are always writable. A fiber may be on another thread by now, so the address
        // of `errno` is asked for again.
        unsafe {
            *_errno() = errno;
            SetLastError(last_error);
        }
        outcome
    }
}

/// The error for the `call` that has just failed on this thread.
fn refused(call: &'static str) -> Error {
    // SAFETY: the call takes no pointer and changes no memory.
    Error::Os { call, errno: unsafe { GetLastError() }.cast_signed() }
}
