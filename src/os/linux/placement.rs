//! Finding address space within branch range.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use super::page_size;
use super::pages::Pages;
use crate::arch::host::site::REACH;
use crate::error::Error;
use crate::os::{Placement, hints};

/// Hints tried on each side of an address before the process's map is searched.
const HINTS: u64 = 8;
/// Hints spread over all that is in range, as a last resort.
const SWEEP: u64 = 64;
/// Low addresses are left alone, so that null pointers with large offsets still fault.
const LOWEST: u64 = 1 << 20;
/// Left for `brk` to grow into. Linux may start the heap 1 GiB above the program, and this still
/// leaves addresses within an x86-64 branch of both.
const HEAP_ROOM: u64 = 768 << 20;

/// Reserves from `needed` to `wanted` inaccessible bytes. Both are whole pages.
pub fn reserve(needed: u64, wanted: u64, placement: Placement) -> Result<Pages, Error> {
    let wanted = affordable(needed, wanted);
    let remote =
        || Pages::reserve(remote_hint(wanted), wanted).or_else(|_| Pages::reserve(0, needed));
    match placement {
        Placement::Near(address) => {
            let pages = reserve_near(address.get(), wanted, Some(needed))?;
            hints::note_near(pages.start..pages.start + pages.len);
            Ok(pages)
        }
        Placement::NearProgram => {
            reserve_near(reserve as *const () as u64, wanted, None).or_else(|_| remote())
        }
        Placement::Remote => remote(),
    }
}

/// An address for `len` bytes that is far from the host's own mappings.
pub fn remote_hint(len: u64) -> u64 {
    // SAFETY: it only reads a value. This one points into the first thread's stack, which the kernel
    // puts at the top of the address space.
    hints::remote(len, unsafe { libc::getauxval(libc::AT_RANDOM) })
}

/// A length whose two views take at most half of what `RLIMIT_AS` or `RLIMIT_MEMLOCK` has left. The
/// heap needs the rest, and so does the copy for a fork.
fn affordable(needed: u64, wanted: u64) -> u64 {
    let mut len = wanted;
    while len > needed && Pages::reserve(0, 4 * len).is_err() {
        len = floor(len / 2).max(needed);
    }
    len
}

fn floor(address: u64) -> u64 {
    address - address % page_size()
}

/// Reading the process's map is slow, so that is done only for a `least` that must be found.
fn reserve_near(address: u64, wanted: u64, least: Option<u64>) -> Result<Pages, Error> {
    let window = floor(address.saturating_sub(REACH).max(LOWEST)) + page_size()
        ..floor(address.saturating_add(REACH));
    // SAFETY: an increment of zero only reads the break.
    let heap_end = unsafe { libc::sbrk(0) } as u64;
    let heap_room = heap_end..heap_end.saturating_add(HEAP_ROOM);
    let blocks_heap = |start: u64, len: u64| start < heap_room.end && heap_room.start < start + len;

    // Below first: above a program lies its heap, and above its libraries the stack.
    let below = (2..HINTS).filter_map(|step| floor(address).checked_sub(step * wanted));
    let above = (1..HINTS).rev().filter_map(|step| floor(address).checked_add(step * wanted));
    // A program that is not position-independent has nothing below it.
    let past_heap = (1..HINTS).filter(|_| window.contains(&heap_end));
    let past_heap = past_heap.filter_map(|step| window.end.checked_sub(step * wanted));
    let beside_last = least.into_iter().flat_map(|_| hints::beside_last_near(wanted));
    let hints = beside_last
        .chain(below)
        .chain(past_heap)
        .chain(above)
        .filter(|&hint| !blocks_heap(hint, wanted));
    let gap = least.into_iter().map(|_| widest_gap(&window)).map(|gap| {
        let (start, end) = (gap.start.next_multiple_of(page_size()), floor(gap.end));
        let len = end.saturating_sub(start).min(wanted);
        (if blocks_heap(start, len) { end - len } else { start }, len)
    });
    // An emulator's own mappings are not in that map, so what seems free may not be.
    let stride = floor((window.end - window.start) / SWEEP);
    let sweep = least.into_iter().flat_map(|_| 0..SWEEP);
    let sweep = sweep.map(|step| (window.start + step * stride, stride.min(wanted)));
    let is_in_window = |start: u64, len| window.start <= start && start + len <= window.end;
    for (hint, len) in hints.map(|hint| (hint, wanted)).chain(gap).chain(sweep) {
        if len >= least.unwrap_or(wanted) && is_in_window(hint, len) {
            let pages = Pages::reserve(hint, len)?;
            if is_in_window(pages.start, len) {
                return Ok(pages);
            }
        }
    }
    Err(Error::OutOfReach { address: address as usize })
}

/// The widest unmapped range in `window`: all of it if the process's map cannot be read.
fn widest_gap(window: &Range<u64>) -> Range<u64> {
    let used = mapped_ranges().take_while(|range| range.start < window.end);
    let (mut widest, mut cursor) = (0..0, window.start);
    for range in used.chain(std::iter::once(window.end..window.end)) {
        if range.start.saturating_sub(cursor) > widest.end - widest.start {
            widest = cursor..range.start;
        }
        cursor = cursor.max(range.end);
    }
    widest
}

/// In ascending order. Lines are read as bytes, since a file's name can be any.
fn mapped_ranges() -> impl Iterator<Item = Range<u64>> {
    let map = File::open("/proc/self/maps").into_iter();
    let lines = map.flat_map(|file| BufReader::new(file).split(b'\n')).map_while(Result::ok);
    lines.filter_map(|line| {
        let fields = line.split(|byte| b"- ".contains(byte));
        let mut numbers = fields.map(|hex| u64::from_str_radix(str::from_utf8(hex).ok()?, 16).ok());
        Some(numbers.next()??..numbers.next()??)
    })
}
