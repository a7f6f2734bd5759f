//! Finding address space for code memory on Windows: within branch range of an address, or out of
//! the way.

use std::cmp::Reverse;
use std::ops::Range;

use windows_sys::Win32::Foundation::ERROR_INVALID_ADDRESS;
use windows_sys::Win32::System::Memory::{MEM_FREE, MEMORY_BASIC_INFORMATION, VirtualQuery};

use super::views::Views;
use crate::arch::host::site::REACH;
use crate::error::Error;
use crate::os::dual_mapping::TwoViews;
use crate::os::{Placement, hints};

/// The lowest address that is used, so that null pointers with large offsets still fault.
const LOWEST: u64 = 1 << 20;
/// A process has the addresses below this, on Windows 8.1 and later.
const TOP: u64 = 1 << 47;
/// How many places are tried in each gap. Another thread may take a place after we have found it
/// free.
const TRIES_PER_GAP: u64 = 16;

/// Maps from `needed` to `wanted` bytes, at a multiple of `granularity`. Both sizes are whole
/// pages.
pub fn map(
    needed: u64,
    wanted: u64,
    placement: Placement,
    granularity: u64,
) -> Result<Views, Error> {
    match placement {
        Placement::Near(address) => {
            let address = address.get();
            let views = match map_beside_last(address, wanted) {
                Some(views) => views,
                // If a limit on memory refuses `wanted` bytes, it may still allow `needed`.
                None => map_near(address, needed, wanted, granularity)
                    .or_else(|_| map_near(address, needed, needed, granularity))?,
            };
            let range = views.range();
            hints::note_near(range.start.get()..range.end.get());
            Ok(views)
        }
        Placement::NearProgram => {
            // This function is as good a part of the program as any.
            let program = map as *const () as u64;
            map_near(program, wanted, wanted, granularity).or_else(|_| map_remote(needed, wanted))
        }
        Placement::Remote => map_remote(needed, wanted),
    }
}

/// Maps `wanted` bytes out of the way, or else anywhere, or else only `needed` bytes.
fn map_remote(needed: u64, wanted: u64) -> Result<Views, Error> {
    Views::new(remote_hint(wanted), wanted)
        .or_else(|_| Views::new(0, wanted))
        .or_else(|_| Views::new(0, needed))
}

/// An address for `len` bytes that is far from the host's own mappings.
pub fn remote_hint(len: u64) -> u64 {
    hints::remote(len, TOP)
}

/// Maps `len` bytes beside the last arena that went near a call, if that is in range of `address`.
fn map_beside_last(address: u64, len: u64) -> Option<Views> {
    let is_in_range = |&start: &u64| {
        start >= LOWEST && address.abs_diff(start).max(address.abs_diff(start + len)) <= REACH
    };
    hints::beside_last_near(len).filter(is_in_range).find_map(|start| Views::new(start, len).ok())
}

/// Maps memory in branch range of `address`: at the nearest place that has `wanted` bytes, or else
/// at the widest that has `needed`.
fn map_near(address: u64, needed: u64, wanted: u64, granularity: u64) -> Result<Views, Error> {
    let window_start = address.saturating_sub(REACH).max(LOWEST).next_multiple_of(granularity);
    let window_end = address.saturating_add(REACH) / granularity * granularity;

    // Each place is a start and a length.
    let mut places = Vec::new();
    for gap in gaps(window_start..window_end) {
        let lowest = gap.start.next_multiple_of(granularity);
        let len = gap.end.saturating_sub(lowest).min(wanted);
        if len < needed {
            continue;
        }
        let highest = (gap.end - len) / granularity * granularity;
        for step in 0..TRIES_PER_GAP {
            let offset = step * len.next_multiple_of(granularity);
            if offset > highest - lowest {
                break;
            }
            // Work from the end of the gap that is nearer to the address.
            let start = if gap.end <= address { highest - offset } else { lowest + offset };
            places.push((start, len));
        }
    }

    places.sort_by_key(|&(start, len)| (Reverse(len), start.abs_diff(address)));
    for (start, len) in places {
        match Views::new(start, len) {
            Err(Error::Os { errno, .. }) if errno.cast_unsigned() == ERROR_INVALID_ADDRESS => {}
            outcome => return outcome,
        }
    }
    Err(Error::OutOfReach { address: address as usize })
}

/// The parts of `window` in which nothing is mapped. The window must start at a page boundary.
fn gaps(window: Range<u64>) -> Vec<Range<u64>> {
    let mut gaps = Vec::new();
    let mut start = window.start;
    let mut region = MEMORY_BASIC_INFORMATION::default();
    while start < window.end {
        // SAFETY: `region` is a valid place for the answer. The call fails past the highest
        // address.
        if unsafe { VirtualQuery(start as *const _, &mut region, size_of_val(&region)) } == 0 {
            break;
        }
        let end = (start + region.RegionSize as u64).min(window.end);
        if region.State == MEM_FREE {
            gaps.push(start..end);
        }
        start = end;
    }
    gaps
}
