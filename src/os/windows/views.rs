//! The two views of a piece of code memory on Windows, and the committing of their pages.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::placement::remote_hint;
use super::section::{Section, SectionView, evict};
use crate::address::{ExecAddr, WritableAddr};
use crate::error::Error;
use crate::os::dual_mapping::TwoViews;

/// Pages are committed this many bytes at a time, so that few misses make the system calls.
const COMMIT_STEP: u64 = 64 << 10;

/// A section, mapped once to run and once to be written.
pub struct Views {
    executable: SectionView,
    writable: SectionView,
    /// How many bytes, from the start, are committed. It changes only under the code heap's lock.
    committed_bytes: AtomicU64,
}

impl Views {
    /// Maps `len` bytes, with the executable view at `address`, or anywhere if that is zero.
    pub(super) fn new(address: u64, len: u64) -> Result<Views, Error> {
        let section = Section::new(len)?;
        // The executable view comes first, or the writable one might take its address.
        let executable = section.executable_view(address)?;
        let writable =
            section.writable_view(remote_hint(len)).or_else(|_| section.writable_view(0))?;
        Ok(Views { executable, writable, committed_bytes: AtomicU64::new(0) })
    }
}

impl TwoViews for Views {
    #[inline]
    fn range(&self) -> Range<ExecAddr> {
        let start = ExecAddr::new(self.executable.start);
        start..start + self.executable.len
    }

    #[inline]
    fn writable_start(&self) -> Option<WritableAddr> {
        Some(WritableAddr::new(self.writable.start as *mut u8))
    }

    fn prepare(&self, len: u64) -> Result<(), Error> {
        let committed = self.committed_bytes.load(Ordering::Relaxed);
        if len > committed {
            let end = len.next_multiple_of(COMMIT_STEP).min(self.executable.len);
            self.writable.commit(committed..end)?;
            self.executable.commit(committed..end)?;
            self.committed_bytes.store(end, Ordering::Relaxed);
        }
        Ok(())
    }

    unsafe fn discard(&self, offsets: Range<u64>) -> bool {
        // The range has a page that was in use, but may run on into pages that were never
        // committed.
        let start = offsets.start;
        let end = offsets.end.min(self.committed_bytes.load(Ordering::Relaxed));
        // SAFETY: this is the writable view, and the pages are written before they are read again.
        let is_reset = unsafe { self.writable.reset(start..end) };
        if is_reset {
            for view in [&self.writable, &self.executable] {
                evict(view.start + start..view.start + end);
            }
        }
        is_reset
    }
}
