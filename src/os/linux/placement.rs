//! Finding address space within branch range.

use std::ops::Range;

use super::refused;
use crate::arch::host::site::REACH;
use crate::os::Placement;
use crate::types::error::Error;

/// Hints tried on each side of an address before the process's map is searched.
const HINTS: u64 = 8;
/// Hints spread over all that is in range, as a last resort.
const SWEEP: u64 = 64;
/// Low addresses are left alone, so that null pointers with large offsets still fault.
const LOWEST: u64 = 1 << 20;
const RESERVATION: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// Pages of ours, unmapped on drop.
pub struct Pages {
    pub start: u64,
    pub len: u64,
}

impl Pages {
    /// Maps new pages, at `hint` if that is free.
    pub fn map(hint: u64, len: u64, protection: i32, flags: i32, fd: i32) -> Result<Pages, Error> {
        debug_assert_eq!(flags & libc::MAP_FIXED, 0);
        // SAFETY: without MAP_FIXED no existing mapping is touched.
        match unsafe { libc::mmap(hint as *mut _, len as usize, protection, flags, fd, 0) } {
            libc::MAP_FAILED => Err(refused("mmap")),
            start => Ok(Pages { start: start as u64, len }),
        }
    }

    pub fn as_ptr(&self) -> *mut libc::c_void {
        self.start as *mut _
    }

    /// Whether a forked child gets these pages.
    pub fn set_inherited(&self, inherited: bool) -> Result<(), Error> {
        let advice = if inherited { libc::MADV_DOFORK } else { libc::MADV_DONTFORK };
        // SAFETY: the advice changes nothing in this process.
        match unsafe { libc::madvise(self.as_ptr(), self.len as usize, advice) } {
            0 => Ok(()),
            _ => Err(refused("madvise")),
        }
    }

    /// Makes the pages inaccessible, whether or not anything is mapped there now. If even that is
    /// refused they are unmapped.
    pub fn fence_off(&mut self) {
        let (at, flags) = (self.as_ptr(), RESERVATION | libc::MAP_FIXED);
        // SAFETY: the pages that this replaces are ours.
        if unsafe { libc::mmap(at, self.len as usize, libc::PROT_NONE, flags, -1, 0) } != at {
            *self = Pages { start: self.start, len: 0 };
        }
    }

    fn is_within(&self, window: &Range<u64>) -> bool {
        window.start <= self.start && self.start + self.len <= window.end
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours. If the call fails they leak, which harms nothing.
        unsafe { libc::munmap(self.as_ptr(), self.len as usize) };
    }
}

/// Reserves from `needed` to `wanted` inaccessible bytes. Both are whole pages.
pub fn reserve(needed: u64, wanted: u64, placement: Placement) -> Result<Pages, Error> {
    match placement {
        Placement::Near(address) => reserve_near(address.get(), wanted, Some(needed)),
        Placement::Anywhere => reserve_near(reserve as *const () as u64, wanted, None)
            .or_else(|_| reserve_at(0, wanted))
            .or_else(|_| reserve_at(0, needed)),
    }
}

fn reserve_at(hint: u64, len: u64) -> Result<Pages, Error> {
    Pages::map(hint, len, libc::PROT_NONE, RESERVATION, -1)
}

/// Reading the process's map is slow, so that is done only for a `least` that must be found.
fn reserve_near(address: u64, wanted: u64, least: Option<u64>) -> Result<Pages, Error> {
    let page = region::page::size() as u64;
    let floor = |address: u64| address - address % page;
    let window = floor(address.saturating_sub(REACH).max(LOWEST)) + page
        ..floor(address.saturating_add(REACH));

    // Below first: above a program lies its heap, and above its libraries the stack.
    let below = (2..HINTS).filter_map(|step| floor(address).checked_sub(step * wanted));
    let above = (1..HINTS).rev().filter_map(|step| floor(address).checked_add(step * wanted));
    let hints = below.chain(above).map(|hint| (hint, wanted));
    let gap = least.into_iter().map(|_| widest_gap(&window)).map(|gap| {
        let start = gap.start.next_multiple_of(page);
        (start, floor(gap.end).saturating_sub(start).min(wanted))
    });
    // An emulator's own mappings are not in that map, so what seems free may not be.
    let stride = floor((window.end - window.start) / SWEEP);
    let sweep = least.into_iter().flat_map(|_| 0..SWEEP);
    let sweep = sweep.map(|step| (window.start + step * stride, stride.min(wanted)));
    for (hint, len) in hints.chain(gap).chain(sweep) {
        if len >= least.unwrap_or(wanted)
            && hint >= window.start
            && hint.saturating_add(len) <= window.end
        {
            let pages = reserve_at(hint, len)?;
            if pages.is_within(&window) {
                return Ok(pages);
            }
        }
    }
    Err(Error::OutOfReach { address: address as usize })
}

/// The widest unmapped range in `window`: all of it if the process's map cannot be read.
fn widest_gap(window: &Range<u64>) -> Range<u64> {
    let len = (window.end.saturating_sub(window.start)) as usize;
    let regions = region::query_range(window.start as *const u8, len).into_iter().flatten();
    let used = regions.map_while(Result::ok).map(|region| region.as_range());
    let used = used.map(|range| range.start as u64..range.end as u64);
    let (mut widest, mut cursor) = (0..0, window.start);
    for range in used.chain(std::iter::once(window.end..window.end)) {
        if range.start.saturating_sub(cursor) > widest.end - widest.start {
            widest = cursor..range.start;
        }
        cursor = range.end;
    }
    widest
}
