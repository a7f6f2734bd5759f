//! Finding address space for code memory on Linux: within branch range of an address, or out of
//! the way.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use super::page_size;
use super::pages::Pages;
use crate::arch::host::site::REACH;
use crate::error::Error;
use crate::os::{Placement, hints};

/// How many multiples of a mapping's length are tried on each side of an address.
const NEARBY_STEPS: u64 = 8;
/// How many addresses are tried across all that is in branch range, as a last resort.
const SPREAD_STEPS: u64 = 64;
/// The lowest address that is used, so that null pointers with large offsets still fault.
const LOWEST: u64 = 1 << 20;
/// How much is left free above the heap, for `brk` to grow into. Linux may start the heap 1 GiB
/// above the program, and this still leaves addresses within an x86-64 branch of both.
const HEAP_ROOM: u64 = 768 << 20;

/// Reserves from `needed` to `wanted` inaccessible bytes. Both sizes are whole pages.
pub fn reserve(needed: u64, wanted: u64, placement: Placement) -> Result<Pages, Error> {
    let wanted = affordable(needed, wanted);
    match placement {
        Placement::Near(address) => {
            let pages = Window::around(address.get()).search(needed, wanted)?;
            hints::note_near(pages.start..pages.start + pages.len);
            Ok(pages)
        }
        Placement::NearProgram => {
            // This function is as good a part of the program as any. Being near it is only a
            // preference, and not worth a slow search.
            let window = Window::around(reserve as *const () as u64);
            match window.reserve_at_any(window.nearby(wanted), wanted) {
                Ok(Some(pages)) => Ok(pages),
                Ok(None) | Err(_) => reserve_remote(needed, wanted),
            }
        }
        Placement::Remote => reserve_remote(needed, wanted),
    }
}

fn reserve_remote(needed: u64, wanted: u64) -> Result<Pages, Error> {
    Pages::reserve(remote_hint(wanted), wanted).or_else(|_| Pages::reserve(0, needed))
}

/// An address for `len` bytes that is far from the host's own mappings.
pub fn remote_hint(len: u64) -> u64 {
    // `AT_RANDOM` points into the first thread's stack, which is at the top of the address space.
    // SAFETY: the call takes no pointer and changes no memory.
    let top = unsafe { libc::getauxval(libc::AT_RANDOM) };
    hints::remote(len, top)
}

/// Halves `wanted`, but not below `needed`, until two views of that length take at most half of
/// what `RLIMIT_AS` or `RLIMIT_MEMLOCK` has left. The heap needs the rest, and so does the copy for
/// a fork.
fn affordable(needed: u64, wanted: u64) -> u64 {
    let mut len = wanted;
    while len > needed && Pages::reserve(0, 4 * len).is_err() {
        len = page_floor(len / 2).max(needed);
    }
    len
}

fn page_floor(address: u64) -> u64 {
    address - address % page_size()
}

/// The addresses that are within branch range of one address.
struct Window {
    centre: u64,
    range: Range<u64>,
    /// The addresses that the heap may grow into, which are avoided if there is a choice.
    heap_room: Range<u64>,
}

impl Window {
    fn around(centre: u64) -> Window {
        let start = page_floor(centre.saturating_sub(REACH).max(LOWEST)) + page_size();
        let end = page_floor(centre.saturating_add(REACH));
        // SAFETY: an increment of zero only reads the break.
        let heap_end = unsafe { libc::sbrk(0) } as u64;
        Window {
            centre,
            range: start..end,
            heap_room: heap_end..heap_end.saturating_add(HEAP_ROOM),
        }
    }

    fn contains(&self, start: u64, len: u64) -> bool {
        self.range.start <= start && start + len <= self.range.end
    }

    fn blocks_heap(&self, start: u64, len: u64) -> bool {
        start < self.heap_room.end && self.heap_room.start < start + len
    }

    /// Reserves from `needed` to `wanted` bytes in the window, by the cheapest means that works.
    fn search(&self, needed: u64, wanted: u64) -> Result<Pages, Error> {
        let guesses = hints::beside_last_near(wanted).chain(self.nearby(wanted));
        if let Some(pages) = self.reserve_at_any(guesses, wanted)? {
            return Ok(pages);
        }

        // Reading the process's map is slow, which is why the guesses come first.
        let gap = widest_gap(&self.range);
        let gap = gap.start.next_multiple_of(page_size())..page_floor(gap.end);
        let len = gap.end.saturating_sub(gap.start).min(wanted);
        let hint = if self.blocks_heap(gap.start, len) { gap.end - len } else { gap.start };
        if len >= needed
            && let Some(pages) = self.reserve_at(hint, len)?
        {
            return Ok(pages);
        }

        // An emulator's own mappings are not in that map, so what seemed free may not be.
        let stride = page_floor((self.range.end - self.range.start) / SPREAD_STEPS);
        let len = stride.min(wanted);
        if len >= needed {
            for step in 0..SPREAD_STEPS {
                if let Some(pages) = self.reserve_at(self.range.start + step * stride, len)? {
                    return Ok(pages);
                }
            }
        }
        Err(Error::OutOfReach { address: self.centre as usize })
    }

    /// Addresses at which `len` bytes are likely to be free, the best first.
    fn nearby(&self, len: u64) -> Vec<u64> {
        let centre = page_floor(self.centre);
        let mut hints = Vec::new();
        // Lower addresses come first: above a program lies its heap, and above its libraries the
        // stack.
        hints.extend((2..NEARBY_STEPS).filter_map(|step| centre.checked_sub(step * len)));
        // A program that is not position-independent has nothing below it, so try far past its
        // heap.
        if self.range.contains(&self.heap_room.start) {
            hints.extend(
                (1..NEARBY_STEPS).filter_map(|step| self.range.end.checked_sub(step * len)),
            );
        }
        hints.extend((1..NEARBY_STEPS).rev().filter_map(|step| centre.checked_add(step * len)));
        hints
    }

    /// Reserves `len` bytes at the first of `hints` that is free and leaves the heap its room.
    fn reserve_at_any(
        &self,
        hints: impl IntoIterator<Item = u64>,
        len: u64,
    ) -> Result<Option<Pages>, Error> {
        for hint in hints {
            if !self.blocks_heap(hint, len)
                && let Some(pages) = self.reserve_at(hint, len)?
            {
                return Ok(Some(pages));
            }
        }
        Ok(None)
    }

    /// Reserves `len` bytes at `hint`. If that is taken the kernel chooses another place, which is
    /// kept only if it is in the window too.
    fn reserve_at(&self, hint: u64, len: u64) -> Result<Option<Pages>, Error> {
        if !self.contains(hint, len) {
            return Ok(None);
        }
        let pages = Pages::reserve(hint, len)?;
        if self.contains(pages.start, len) { Ok(Some(pages)) } else { Ok(None) }
    }
}

/// The widest unmapped range in `window`. It is all of the window if the process's map cannot be
/// read.
fn widest_gap(window: &Range<u64>) -> Range<u64> {
    let used = mapped_ranges().take_while(|range| range.start < window.end);
    let mut widest = 0..0;
    let mut gap_start = window.start;
    // An empty range at the window's end closes the last gap.
    for range in used.chain(std::iter::once(window.end..window.end)) {
        if range.start.saturating_sub(gap_start) > widest.end - widest.start {
            widest = gap_start..range.start;
        }
        gap_start = gap_start.max(range.end);
    }
    widest
}

/// The process's mappings, in order of address. There are none if its map cannot be read.
fn mapped_ranges() -> impl Iterator<Item = Range<u64>> {
    let map = File::open("/proc/self/maps").into_iter();
    // Lines are read as bytes, since a file's name need not be UTF-8.
    let lines = map.flat_map(|file| BufReader::new(file).split(b'\n')).map_while(Result::ok);
    lines.filter_map(|line| parse_range(&line))
}

/// Reads the `start-end` in hexadecimal with which a line of the process's map begins.
fn parse_range(line: &[u8]) -> Option<Range<u64>> {
    let first_field = line.split(|&byte| byte == b' ').next()?;
    let (start, end) = str::from_utf8(first_field).ok()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}
