//! Addresses at which to try a new mapping, shared by all engines of the process.
//!
//! They are only hints, and the system refuses one that is taken, so races do no harm. There is no
//! lock, since a forked child could inherit it held.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Every hint is a multiple of this, which suits every page size and the granularity of Windows.
const ALIGNMENT: u64 = 64 << 10;
/// The smallest zone that is worth using for remote mappings. In a smaller one, no address would be
/// far from the host's mappings.
const SMALLEST_ZONE_BYTES: u64 = 16 << 30;

/// The start and the end of the last arena that was placed near a call of the VM's.
static LAST_NEAR_START: AtomicU64 = AtomicU64::new(0);
static LAST_NEAR_END: AtomicU64 = AtomicU64::new(0);

/// An address for `len` bytes that need not be near anything, or zero to let the system choose.
///
/// The system would put them next to the host's own mappings. Sixty-four views of an arena are then
/// enough to fill the branch range on one side of the VM's code, and no stub can be placed there.
/// So they go, one after the other, in the second quarter of the address space, which programs,
/// heaps and libraries do not use. `top` is an address near the top of that space.
pub fn remote(len: u64, top: u64) -> u64 {
    static BYTES_GIVEN: AtomicU64 = AtomicU64::new(0);
    let zone = top / 4..top / 2;
    if zone.end - zone.start < SMALLEST_ZONE_BYTES {
        return 0;
    }
    // The program's address is random, and makes the first hint so too.
    let first = remote as *const () as u64;
    // A gap of the same size follows each mapping, for whatever must later be mapped near it.
    let stride = 2 * len.next_multiple_of(ALIGNMENT);
    let offset = first.wrapping_add(BYTES_GIVEN.fetch_add(stride, Relaxed));
    (zone.start + offset % (zone.end - zone.start)).next_multiple_of(ALIGNMENT)
}

/// Addresses for `len` bytes just below and just above the last arena that was placed near a call.
///
/// Engines that attach calls in the same code so pack their arenas together, and each finds room
/// without searching past all those before it.
pub fn beside_last_near(len: u64) -> impl Iterator<Item = u64> {
    let below = LAST_NEAR_START.load(Relaxed).saturating_sub(len) / ALIGNMENT * ALIGNMENT;
    let above = LAST_NEAR_END.load(Relaxed).next_multiple_of(ALIGNMENT);
    [below, above].into_iter().filter(|&hint| hint != 0)
}

/// Records where an arena was placed near a call, for [`beside_last_near`].
pub fn note_near(arena: Range<u64>) {
    LAST_NEAR_START.store(arena.start, Relaxed);
    LAST_NEAR_END.store(arena.end, Relaxed);
}
