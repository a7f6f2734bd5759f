//! Code memory, mapped twice so that no address is both writable and executable.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::backing::Backing;
use super::pages::{PRIVATE, Pages, READ_WRITE};
use super::{Host, page_size};
use crate::address::{ExecAddr, WritableAddr};
use crate::error::Error;
use crate::os::{CodeMapping, HostOptions, Os};

/// A core dump fills in every page of shared memory, used or not. So it is given this much of the
/// executable view at first, and twice as much whenever that is outgrown.
const FIRST_DUMPED: u64 = 64 << 10;

/// The writable view never leaves it.
pub struct Mapping {
    range: Range<ExecAddr>,
    /// The start of the writable view. Zero in a forked child that could not get its own copy.
    writable: AtomicU64,
    /// How many bytes a core dump has. Changed only with the linker locked.
    dumped: AtomicU64,
    /// Changed only around a fork.
    views: Mutex<Views>,
    options: HostOptions,
}

struct Views {
    executable: Pages,
    writable: Option<Pages>,
    is_memfd: bool,
}

impl Mapping {
    pub(super) fn new(executable: Pages, options: HostOptions) -> Result<Mapping, Error> {
        let len = executable.len;
        let Backing { writable, is_memfd } = Backing::new(&executable, &[], options)?;
        executable.set_dumped(FIRST_DUMPED..len, false);
        Ok(Mapping {
            range: ExecAddr::new(executable.start)..ExecAddr::new(executable.start + len),
            writable: AtomicU64::new(writable.start),
            dumped: AtomicU64::new(FIRST_DUMPED),
            views: Mutex::new(Views { executable, writable: Some(writable), is_memfd }),
            options,
        })
    }

    fn views(&self) -> MutexGuard<'_, Views> {
        self.views.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The writable alias of `len` bytes at `at`.
    #[inline]
    fn alias(&self, at: ExecAddr, len: u64) -> Option<WritableAddr> {
        assert!(self.range.start <= at && at.get().saturating_add(len) <= self.range.end.get());
        let view = self.writable.load(Ordering::Relaxed);
        (view != 0).then(|| WritableAddr::new((view + (at - self.range.start)) as *mut u8))
    }

    /// Copies the `used` pages, end to end, to memory that a forked child will inherit.
    pub fn snapshot(&self, used: &[Range<ExecAddr>]) -> Result<Pages, Error> {
        // The child inherits the old view too, or another fork handler might map over its place.
        self.views().executable.set_inherited(true)?;
        let len = used.iter().map(|pages| pages.end - pages.start).sum::<u64>().max(page_size());
        let copy = Pages::map(0, len, READ_WRITE, PRIVATE | libc::MAP_POPULATE, -1)?;
        let mut to = copy.start;
        for &Range { start, end } in used {
            let Some(alias) = self.alias(start, end - start) else { break };
            // SAFETY: the copy is new, and has room for all the pages.
            unsafe { alias.as_ptr().copy_to_nonoverlapping(to as *mut u8, (end - start) as usize) };
            to += end - start;
        }
        Ok(copy)
    }

    /// In the parent, after a fork.
    pub fn resume(&self) {
        // If this fails a raw clone can run our code, but still has no view to write it through.
        let _ = self.views().executable.set_inherited(false);
    }

    /// In a forked child: puts `snapshot` in place of the parent's code.
    pub fn adopt(
        &self,
        snapshot: Result<Pages, Error>,
        used: &[Range<ExecAddr>],
    ) -> Result<(), Error> {
        let mut views = self.views();
        let Some(writable) = views.writable.take() else { return Ok(()) };
        // Those addresses are no longer ours to unmap.
        std::mem::forget(writable);
        self.writable.store(0, Ordering::Relaxed);
        let adopted = snapshot.and_then(|snapshot| {
            let options = HostOptions { files: views.is_memfd, ..self.options };
            let mut from = snapshot.start;
            let pieces = used.iter().map(|&Range { start, end }| {
                let at = from;
                from += end - start;
                // SAFETY: the snapshot has these pages end to end, and nothing writes to it.
                let code =
                    unsafe { std::slice::from_raw_parts(at as *const u8, (end - start) as usize) };
                (start - self.range.start, code)
            });
            let mut pieces = pieces.peekable();
            let first =
                pieces.next_if(|&(offset, _)| offset == 0).map_or(&[][..], |(_, code)| code);
            let Backing { writable, is_memfd } = Backing::new(&views.executable, first, options)?;
            for (offset, code) in pieces {
                // SAFETY: the view is new, and as long as the one that the pages came from.
                unsafe {
                    code.as_ptr()
                        .copy_to_nonoverlapping((writable.start + offset) as *mut u8, code.len())
                };
            }
            views.is_memfd = is_memfd;
            Ok(writable)
        });
        // Old pointers must fault, and not run whatever is mapped here next.
        let writable = adopted.inspect_err(|_| views.executable.fence_off())?;
        self.writable.store(views.writable.insert(writable).start, Ordering::Relaxed);
        views
            .executable
            .set_dumped(self.dumped.load(Ordering::Relaxed)..views.executable.len, false);
        used.iter().for_each(|pages| self.flush(pages.clone()));
        Ok(())
    }
}

impl CodeMapping for Mapping {
    #[inline]
    fn range(&self) -> Range<ExecAddr> {
        self.range.clone()
    }

    fn read(&self, at: ExecAddr, bytes: &mut [u8]) {
        if let Some(alias) = self.alias(at, bytes.len() as u64) {
            for (offset, byte) in bytes.iter_mut().enumerate() {
                // SAFETY: in bounds, and whoever else writes there does so atomically.
                *byte = unsafe { AtomicU8::from_ptr(alias.as_ptr().add(offset)) }
                    .load(Ordering::Relaxed);
            }
        }
    }

    #[inline]
    unsafe fn write(&self, at: ExecAddr, bytes: &[u8]) {
        if let Some(alias) = self.alias(at, bytes.len() as u64) {
            // SAFETY: in bounds, and the caller has the bytes to itself.
            unsafe { alias.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) }
        }
    }

    unsafe fn fill(&self, Range { start, end }: Range<ExecAddr>, byte: u8) {
        if let Some(alias) = self.alias(start, end - start) {
            // SAFETY: in bounds, and the caller has the bytes to itself.
            unsafe { alias.as_ptr().write_bytes(byte, (end - start) as usize) }
        }
    }

    #[inline]
    unsafe fn store_patch(&self, at: ExecAddr, word: u32) {
        if let Some(alias) = self.alias(at, 4) {
            // SAFETY: in bounds, and a branch's word is aligned as the ISA needs.
            unsafe { Host::store_patch(alias, word) }
        }
    }

    #[inline]
    fn flush(&self, range: Range<ExecAddr>) {
        // Where there is nothing to flush, there is nothing to check.
        if cfg!(target_arch = "x86_64")
            || self.alias(range.start, range.end - range.start).is_some()
        {
            // SAFETY: the range is mapped and readable.
            unsafe { Host::flush(range) }
        }
    }

    fn prepare_up_to(&self, end: ExecAddr) -> Result<(), Error> {
        let used = end - self.range.start;
        if used > self.dumped.load(Ordering::Relaxed) {
            let dumped = used.next_power_of_two().min(self.range.end - self.range.start);
            self.views().executable.set_dumped(0..dumped, true);
            self.dumped.store(dumped, Ordering::Relaxed);
        }
        Ok(())
    }

    unsafe fn discard(&self, Range { start, end }: Range<ExecAddr>) -> bool {
        // SAFETY: in bounds, and no reference points into either view.
        let remove = |alias: WritableAddr| unsafe {
            libc::madvise(alias.as_ptr().cast(), (end - start) as usize, libc::MADV_REMOVE) == 0
        };
        self.alias(start, end - start).is_some_and(remove)
    }
}
