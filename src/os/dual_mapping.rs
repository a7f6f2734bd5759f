//! Code memory that is mapped twice: one view runs and the other is written, so that no address is
//! both writable and executable (rule `two-mappings`).
//!
//! Each OS makes the views in its own way. Reading and writing through them is the same everywhere.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use super::{CodeMapping, Host, Os, cpu, store_at_once};
use crate::address::{ExecAddr, WritableAddr};
use crate::error::Error;
use crate::stubs::slot::OpenedSlot;

/// An executable view and a writable view of the same memory. Both are unmapped on drop.
pub trait TwoViews: Send + Sync {
    /// The addresses of the executable view.
    fn range(&self) -> Range<ExecAddr>;

    /// The start of the writable view. It is `None` in a forked child that could not get its own
    /// copy of the memory, and so has lost both views.
    fn writable_start(&self) -> Option<WritableAddr>;

    /// Makes the first `len` bytes ready to hold code.
    fn prepare(&self, len: u64) -> Result<(), Error>;

    /// Gives the whole pages at these offsets back to the system. Returns whether it took them.
    ///
    /// # Safety
    /// The offsets are inside the views, and nothing reads or runs those bytes before they have
    /// been written again.
    unsafe fn discard(&self, offsets: Range<u64>) -> bool;
}

/// The [`CodeMapping`] of every real OS. Callers name bytes by their executable addresses, and
/// never see a writable one. Once the views are lost, reads and writes do nothing.
pub struct DualMapping<V> {
    pub(super) views: V,
}

impl<V: TwoViews> DualMapping<V> {
    /// The offset of `at` in either view. Panics unless the `len` bytes there are all in the
    /// mapping.
    #[inline]
    fn offset(&self, at: ExecAddr, len: u64) -> u64 {
        let range = self.range();
        assert!(range.start <= at && at.get().saturating_add(len) <= range.end.get());
        at - range.start
    }

    /// Where the `len` bytes at `at` are in the writable view, unless the views are lost.
    #[inline]
    fn writable(&self, at: ExecAddr, len: u64) -> Option<*mut u8> {
        let offset = self.offset(at, len);
        let start = self.views.writable_start()?;
        Some(start.as_ptr().wrapping_add(offset as usize))
    }
}

impl<V: TwoViews> CodeMapping for DualMapping<V> {
    #[inline]
    fn range(&self) -> Range<ExecAddr> {
        self.views.range()
    }

    fn read(&self, at: ExecAddr, bytes: &mut [u8]) {
        let Some(source) = self.writable(at, bytes.len() as u64) else { return };
        for (offset, byte) in bytes.iter_mut().enumerate() {
            // SAFETY: `writable` checked the bounds. The only write that can race with this read is
            // a patch, which is atomic too.
            *byte = unsafe { AtomicU8::from_ptr(source.add(offset)) }.load(Ordering::Relaxed);
        }
    }

    #[inline]
    unsafe fn write(&self, at: ExecAddr, bytes: &[u8]) {
        if let Some(target) = self.writable(at, bytes.len() as u64) {
            // SAFETY: `writable` checked the bounds, and no other thread uses these bytes.
            unsafe { target.copy_from(bytes.as_ptr(), bytes.len()) }
        }
    }

    unsafe fn fill(&self, range: Range<ExecAddr>, byte: u8) {
        let len = range.end - range.start;
        if let Some(target) = self.writable(range.start, len) {
            // SAFETY: `writable` checked the bounds, and no other thread uses these bytes.
            unsafe { target.write_bytes(byte, len as usize) }
        }
    }

    #[inline]
    unsafe fn store_patch(&self, at: ExecAddr, patch: u32) {
        if let Some(target) = self.writable(at, 4) {
            // SAFETY: `writable` checked the bounds. A patch point is aligned as the ISA needs, and
            // is so in both views, since each starts a page.
            unsafe { cpu::store_patch(target, patch) }
        }
    }

    unsafe fn store_gate(&self, at: ExecAddr, bytes: &[u8], _: Option<OpenedSlot<'_>>) {
        if let Some(target) = self.writable(at, bytes.len() as u64) {
            // SAFETY: `writable` checked the bounds, and no other thread writes the gate.
            unsafe { store_at_once(target, bytes) }
        }
    }

    #[inline]
    fn flush(&self, range: Range<ExecAddr>) {
        // A flush on aarch64 would fault if the views were lost. On x86-64 it touches no memory, so
        // a miss is spared the check.
        let len = range.end - range.start;
        if cfg!(target_arch = "x86_64") || self.writable(range.start, len).is_some() {
            // SAFETY: only prepared pages are edited, and they stay readable while the views exist.
            unsafe { Host::flush(range) }
        }
    }

    fn prepare_up_to(&self, end: ExecAddr) -> Result<(), Error> {
        self.views.prepare(self.offset(end, 0))
    }

    unsafe fn discard(&self, pages: Range<ExecAddr>) -> bool {
        let len = pages.end - pages.start;
        let start = self.offset(pages.start, len);
        // SAFETY: `offset` checked the bounds, and the caller has given up what the pages hold.
        unsafe { self.views.discard(start..start + len) }
    }
}
