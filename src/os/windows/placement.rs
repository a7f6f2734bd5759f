//! Finding address space within branch range.

use std::cmp::Reverse;
use std::ops::Range;

use windows_sys::Win32::Foundation::ERROR_INVALID_ADDRESS;
use windows_sys::Win32::System::Memory::{MEM_FREE, MEMORY_BASIC_INFORMATION, VirtualQuery};

use super::views::Views;
use crate::arch::host::site::REACH;
use crate::error::Error;
use crate::os::dual_mapping::TwoViews;
use crate::os::{Placement, hints};

/// Low addresses are left alone, so that null pointers with large offsets still fault.
const LOWEST: u64 = 1 << 20;
/// A process has the addresses below this, on Windows 8.1 and later.
const TOP: u64 = 1 << 47;
/// Another thread may take a place between our finding it and our mapping it.
const TRIES_PER_GAP: u64 = 16;

/// Maps from `needed` to `wanted` bytes, at a multiple of `granularity`. Both are whole pages.
pub fn map(
    needed: u64,
    wanted: u64,
    placement: Placement,
    granularity: u64,
) -> Result<Views, Error> {
    let near = |address, lens| map_near(address, lens, granularity);
    // Failing that, `needed` may still be within a limit on memory.
    let remote = || {
        Views::new(remote_hint(wanted), wanted)
            .or_else(|_| Views::new(0, wanted))
            .or_else(|_| Views::new(0, needed))
    };
    match placement {
        Placement::Near(address) => {
            let mapping = map_beside_last(address.get(), wanted)
                .map_or_else(|| near(address.get(), (needed, wanted)), Ok)
                .or_else(|_| near(address.get(), (needed, needed)))?;
            let Range { start, end } = mapping.range();
            hints::note_near(start.get()..end.get());
            Ok(mapping)
        }
        Placement::NearProgram => {
            near(map as *const () as u64, (wanted, wanted)).or_else(|_| remote())
        }
        Placement::Remote => remote(),
    }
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

/// Takes the nearest place that has all that is wanted, or else the widest.
fn map_near(address: u64, (needed, wanted): (u64, u64), granularity: u64) -> Result<Views, Error> {
    let window = address.saturating_sub(REACH).max(LOWEST).next_multiple_of(granularity)
        ..address.saturating_add(REACH) / granularity * granularity;
    let mut places = Vec::new();
    for Range { start, end } in gaps(window) {
        let start = start.next_multiple_of(granularity);
        let len = end.saturating_sub(start).min(wanted);
        if len < needed {
            continue;
        }
        let (last, stride) =
            ((end - len) / granularity * granularity, len.next_multiple_of(granularity));
        let offsets = (0..TRIES_PER_GAP).map(|step| step * stride);
        let offsets = offsets.take_while(|&offset| offset <= last - start);
        places.extend(offsets.map(|it| (if end <= address { last - it } else { start + it }, len)));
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

/// The parts of `window` in which nothing is mapped. It starts at a page.
fn gaps(window: Range<u64>) -> Vec<Range<u64>> {
    let (mut gaps, mut start) = (Vec::new(), window.start);
    let mut region = MEMORY_BASIC_INFORMATION::default();
    while start < window.end {
        // SAFETY: `region` is a valid place for the answer. The call fails past the highest address.
        if unsafe { VirtualQuery(start as *const _, &mut region, size_of_val(&region)) } == 0 {
            break;
        }
        let end = (start + region.RegionSize as u64).min(window.end);
        gaps.extend((region.State == MEM_FREE).then_some(start..end));
        start = end;
    }
    gaps
}
