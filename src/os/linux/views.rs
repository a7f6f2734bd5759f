//! The two views of a piece of code memory on Linux, and how a forked child gets its own.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::backing::Backing;
use super::pages::{PRIVATE, Pages, READ_WRITE};
use super::{Host, page_size};
use crate::address::{ExecAddr, WritableAddr};
use crate::error::Error;
use crate::os::dual_mapping::TwoViews;
use crate::os::{HostOptions, Os};

/// How much of the executable view a core dump has at first. A dump fills in every page of shared
/// memory, used or not, so it is given only this much, and twice as much whenever that is outgrown.
const FIRST_DUMPED_BYTES: u64 = 64 << 10;

/// Shared memory, mapped once to run and once to be written.
pub struct Views {
    /// The addresses of the executable view. They are the same in a forked child.
    range: Range<ExecAddr>,
    /// The address of the writable view, kept here so that a write takes no lock. It is zero in a
    /// forked child that could not get its own copy.
    writable_start: AtomicU64,
    /// How many bytes of the executable view a core dump has. It changes only under the code heap's
    /// lock.
    dumped_bytes: AtomicU64,
    owned: Mutex<OwnedViews>,
    options: HostOptions,
}

/// The pages of both views, which are unmapped on drop. Only a forked child replaces them.
struct OwnedViews {
    executable: Pages,
    /// The writable view, or `None` in a forked child that could not get its own copy.
    backing: Option<Backing>,
}

impl Views {
    /// Maps new code memory, with its executable view in place of the reserved pages `executable`.
    pub(super) fn new(executable: Pages, options: HostOptions) -> Result<Views, Error> {
        let backing = Backing::new(&executable, &[], options)?;
        executable.set_dumped(FIRST_DUMPED_BYTES..executable.len, false);
        let start = ExecAddr::new(executable.start);
        Ok(Views {
            range: start..start + executable.len,
            writable_start: AtomicU64::new(backing.writable.start),
            dumped_bytes: AtomicU64::new(FIRST_DUMPED_BYTES),
            owned: Mutex::new(OwnedViews { executable, backing: Some(backing) }),
            options,
        })
    }

    fn owned(&self) -> MutexGuard<'_, OwnedViews> {
        self.owned.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where some of this memory's `pages` are in either view.
    fn offsets(&self, pages: &Range<ExecAddr>) -> Range<usize> {
        assert!(self.range.start <= pages.start && pages.end <= self.range.end);
        (pages.start - self.range.start) as usize..(pages.end - self.range.start) as usize
    }

    /// Copies the `resident` pages, end to end, into private memory that the child will inherit.
    pub(super) fn before_fork(&self, resident: &[Range<ExecAddr>]) -> Result<Pages, Error> {
        // The child inherits the executable view too, to keep its place. Otherwise another fork
        // handler might map something there before ours runs.
        self.owned().executable.set_inherited(true)?;
        let len: u64 = resident.iter().map(|pages| pages.end - pages.start).sum();
        let flags = PRIVATE | libc::MAP_POPULATE;
        let snapshot = Pages::map(0, len.max(page_size()), READ_WRITE, flags, -1)?;
        let Some(view) = self.writable_start() else { return Ok(snapshot) };

        let mut target = snapshot.as_ptr().cast::<u8>();
        for pages in resident {
            let offsets = self.offsets(pages);
            // SAFETY: the offsets are in the view, and the snapshot is new and has room for all
            // pages.
            unsafe {
                target.copy_from_nonoverlapping(view.as_ptr().add(offsets.start), offsets.len());
                target = target.add(offsets.len());
            }
        }
        Ok(snapshot)
    }

    /// Stops children from inheriting the executable view again, now that the fork is over.
    pub(super) fn after_fork_in_parent(&self) {
        // If this fails a raw clone can run our code, but still has no view to write it through.
        let _ = self.owned().executable.set_inherited(false);
    }

    /// Replaces the parent's code with new memory, filled from what [`Self::before_fork`] returned
    /// for the same `resident` pages. After an error the views are lost.
    pub(super) fn after_fork_in_child(
        &self,
        snapshot: Result<Pages, Error>,
        resident: &[Range<ExecAddr>],
    ) -> Result<(), Error> {
        let mut owned = self.owned();
        let Some(parents) = owned.backing.take() else { return Ok(()) };
        let options = HostOptions { files: parents.is_memfd, ..self.options };
        // The writable view was not inherited, so its addresses are no longer ours to unmap.
        std::mem::forget(parents);
        self.writable_start.store(0, Ordering::Relaxed);

        let restored = snapshot
            .and_then(|snapshot| self.restore(&owned.executable, &snapshot, resident, options));
        let backing = match restored {
            Ok(backing) => backing,
            Err(error) => {
                // Old pointers must fault, and not run whatever is mapped here next.
                owned.executable.make_inaccessible();
                return Err(error);
            }
        };
        self.writable_start.store(backing.writable.start, Ordering::Relaxed);
        owned.backing = Some(backing);

        let dumped_bytes = self.dumped_bytes.load(Ordering::Relaxed);
        owned.executable.set_dumped(dumped_bytes..owned.executable.len, false);
        for pages in resident {
            // SAFETY: the executable view has just been mapped there.
            unsafe { Host::flush(pages.clone()) };
        }
        Ok(())
    }

    /// Maps new memory over `executable`, and copies each of the `resident` pages from `snapshot`
    /// back to its place.
    fn restore(
        &self,
        executable: &Pages,
        snapshot: &Pages,
        resident: &[Range<ExecAddr>],
        options: HostOptions,
    ) -> Result<Backing, Error> {
        // SAFETY: the snapshot is readable memory of ours, and nothing writes to it any more.
        let mut saved: &[u8] =
            unsafe { std::slice::from_raw_parts(snapshot.as_ptr().cast(), snapshot.len as usize) };

        // Most code is in one stretch at the start, which `Backing` can fill with no page faults.
        let (leading_len, later) = match resident {
            [first, later @ ..] if first.start == self.range.start => {
                (self.offsets(first).len(), later)
            }
            _ => (0, resident),
        };
        let backing = Backing::new(executable, &saved[..leading_len], options)?;
        saved = &saved[leading_len..];

        let view = backing.writable.as_ptr().cast::<u8>();
        for pages in later {
            let offsets = self.offsets(pages);
            let (code, rest) = saved.split_at(offsets.len());
            // SAFETY: the view is new, and as long as the one that the offsets come from.
            unsafe { view.add(offsets.start).copy_from_nonoverlapping(code.as_ptr(), code.len()) };
            saved = rest;
        }
        Ok(backing)
    }
}

impl TwoViews for Views {
    #[inline]
    fn range(&self) -> Range<ExecAddr> {
        self.range.clone()
    }

    #[inline]
    fn writable_start(&self) -> Option<WritableAddr> {
        match self.writable_start.load(Ordering::Relaxed) {
            0 => None,
            start => Some(WritableAddr::new(start as *mut u8)),
        }
    }

    /// Linux supplies a page when it is first touched, so this only extends what a core dump has.
    fn prepare(&self, len: u64) -> Result<(), Error> {
        if len > self.dumped_bytes.load(Ordering::Relaxed) {
            let dumped_bytes = len.next_power_of_two().min(self.range.end - self.range.start);
            self.owned().executable.set_dumped(0..dumped_bytes, true);
            self.dumped_bytes.store(dumped_bytes, Ordering::Relaxed);
        }
        Ok(())
    }

    unsafe fn discard(&self, offsets: Range<u64>) -> bool {
        let Some(view) = self.writable_start() else { return false };
        let start = view.as_ptr().wrapping_add(offsets.start as usize);
        let len = (offsets.end - offsets.start) as usize;
        // SAFETY: the pages are in our view, and nothing needs what they hold.
        unsafe { libc::madvise(start.cast(), len, libc::MADV_REMOVE) == 0 }
    }
}
