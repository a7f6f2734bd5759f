//! Private pages for the engine's own data.

use std::ops::Range;
use std::ptr::null;
use std::sync::atomic::AtomicU8;

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

use super::section::evict;
use super::{PAGE_BYTES, refused};
use crate::error::Error;
use crate::os::DataMapping;

/// Committed private memory.
pub struct Data {
    start: u64,
    len: usize,
}

impl DataMapping for Data {
    fn zeroed(len: usize) -> Result<Data, Error> {
        // SAFETY: with no address given, no existing memory is touched.
        let start = unsafe { VirtualAlloc(null(), len, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) };
        match start as u64 {
            0 => Err(refused("VirtualAlloc")),
            start => Ok(Data { start, len }),
        }
    }

    #[inline]
    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the pages are readable and writable until `self` is dropped.
        unsafe { std::slice::from_raw_parts(self.start as *const AtomicU8, self.len) }
    }

    /// Only takes the pages out of the working set. A page that is reset need not read as zeros
    /// afterwards, and one that is decommitted cannot be read at all.
    unsafe fn release(&self, zeros: Range<usize>) {
        assert!(zeros.end <= self.len);
        let first = zeros.start.next_multiple_of(PAGE_BYTES) as u64;
        let end = (zeros.end / PAGE_BYTES * PAGE_BYTES) as u64;
        evict(self.start + first..self.start + end);
    }
}

impl Drop for Data {
    fn drop(&mut self) {
        // SAFETY: the pages are ours. If the call fails they leak, which harms nothing.
        unsafe { VirtualFree(self.start as *mut _, 0, MEM_RELEASE) };
    }
}
