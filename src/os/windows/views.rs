//! Code memory, mapped twice so that no address is both writable and executable.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use super::Host;
use super::placement::remote_hint;
use super::section::{Section, View, evict};
use crate::address::{ExecAddr, WritableAddr};
use crate::error::Error;
use crate::os::{CodeMapping, Os};

/// Pages are committed this many bytes at a time, so that few misses make the calls.
const COMMIT_STEP: u64 = 64 << 10;

/// The writable view never leaves it.
pub struct Mapping {
    executable: View,
    writable: View,
    /// How many bytes, from the start, are committed. Changed only with the linker locked.
    committed: AtomicU64,
}

impl Mapping {
    /// With its executable view at `address`, or anywhere if that is zero.
    pub(super) fn new(address: u64, len: u64) -> Result<Mapping, Error> {
        let section = Section::new(len)?;
        // In this order, or the writable view might take that address.
        let executable = section.executable_view(address)?;
        let writable =
            section.writable_view(remote_hint(len)).or_else(|_| section.writable_view(0))?;
        Ok(Mapping { executable, writable, committed: AtomicU64::new(0) })
    }

    /// Where in either view the `len` bytes at `at` are.
    #[inline]
    fn offsets(&self, at: ExecAddr, len: u64) -> Range<u64> {
        let Range { start, end } = self.range();
        assert!(start <= at && at.get().saturating_add(len) <= end.get());
        at - start..at - start + len
    }

    /// The writable alias of `len` bytes at `at`.
    #[inline]
    fn alias(&self, at: ExecAddr, len: u64) -> WritableAddr {
        WritableAddr::new((self.writable.start + self.offsets(at, len).start) as *mut u8)
    }
}

impl CodeMapping for Mapping {
    #[inline]
    fn range(&self) -> Range<ExecAddr> {
        let start = ExecAddr::new(self.executable.start);
        start..start + self.executable.len
    }

    fn read(&self, at: ExecAddr, bytes: &mut [u8]) {
        let alias = self.alias(at, bytes.len() as u64).as_ptr();
        for (offset, byte) in bytes.iter_mut().enumerate() {
            // SAFETY: in bounds, and whoever else writes there does so atomically.
            *byte = unsafe { AtomicU8::from_ptr(alias.add(offset)) }.load(Ordering::Relaxed);
        }
    }

    #[inline]
    unsafe fn write(&self, at: ExecAddr, bytes: &[u8]) {
        let alias = self.alias(at, bytes.len() as u64);
        // SAFETY: in bounds, and the caller has the bytes to itself.
        unsafe { alias.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) }
    }

    unsafe fn fill(&self, Range { start, end }: Range<ExecAddr>, byte: u8) {
        // SAFETY: in bounds, and the caller has the bytes to itself.
        unsafe { self.alias(start, end - start).as_ptr().write_bytes(byte, (end - start) as usize) }
    }

    #[inline]
    unsafe fn store_patch(&self, at: ExecAddr, word: u32) {
        // SAFETY: in bounds, and a branch's word is aligned as the ISA needs.
        unsafe { Host::store_patch(self.alias(at, 4), word) }
    }

    #[inline]
    fn flush(&self, range: Range<ExecAddr>) {
        // SAFETY: only pages that have been committed are edited, and they stay so.
        unsafe { Host::flush(range) }
    }

    fn prepare_up_to(&self, end: ExecAddr) -> Result<(), Error> {
        let (committed, needed) =
            (self.committed.load(Ordering::Relaxed), self.offsets(end, 0).end);
        if needed > committed {
            let pages = committed..needed.next_multiple_of(COMMIT_STEP).min(self.executable.len);
            self.writable.commit(pages.clone())?;
            self.executable.commit(pages.clone())?;
            self.committed.store(pages.end, Ordering::Relaxed);
        }
        Ok(())
    }

    unsafe fn discard(&self, Range { start, end }: Range<ExecAddr>) -> bool {
        let mut pages = self.offsets(start, end - start);
        // The range has a page that was in use, but may run on into pages that never were.
        pages.end = pages.end.min(self.committed.load(Ordering::Relaxed));
        // SAFETY: the pages are free, and are filled with traps before they are used again.
        let is_reset = unsafe { self.writable.reset(pages.clone()) };
        if is_reset {
            for view in [&self.writable, &self.executable] {
                evict(view.start + pages.start..view.start + pages.end);
            }
        }
        is_reset
    }
}
