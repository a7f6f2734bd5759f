//! How large a new arena is, and where it goes.
//!
//! Address space is plentiful, except within branch range of one place: 4 GiB on x86-64, and 256
//! MiB on aarch64. Every engine of the process, and the host too, may want some near the program or
//! near the same code of the VM's. So an engine asks for less there when there are other engines.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::MAX_CODE_BYTES;
use super::arena_space::Purpose;
use super::vm_code::Spacing;
use crate::address::ExecAddr;
use crate::arch::host::site::REACH;
use crate::os::Placement;

/// The usual size of an arena. A small budget makes it less.
const ARENA_BYTES: u64 = 32 << 20;
/// The least that a small budget makes the usual size.
const SMALLEST_USUAL_BYTES: u64 = 1 << 20;
/// The size of the first arena that an engine among many maps near a call of the VM's.
const SMALLEST_SHARE_BYTES: u64 = 64 << 10;
/// The most of an arena that is kept for stubs, which otherwise have a quarter of it to themselves.
/// Without a reserve the VM's blocks could fill the arena. With only ±128 MiB of reach, its next
/// blocks may then take all the address space where an arena for their stubs could have gone.
const STUB_RESERVE: u64 = 8 << 20;

/// How many engines of the process have code memory. It only guides sizes, so it orders nothing.
static ENGINES: AtomicUsize = AtomicUsize::new(0);

/// Counts one engine among those that share the address space, until it is dropped.
pub struct CountedEngine(());

impl CountedEngine {
    pub fn new() -> CountedEngine {
        ENGINES.fetch_add(1, Ordering::Relaxed);
        CountedEngine(())
    }
}

impl Drop for CountedEngine {
    fn drop(&mut self) {
        ENGINES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A request that did not fit the arenas that an engine has.
pub struct Demand {
    /// How many bytes the request needs.
    pub len: u64,
    pub purpose: Purpose,
    /// The branch that must reach the new arena, if any.
    pub from: Option<ExecAddr>,
    /// The total size of the engine's arenas in reach of that branch.
    pub bytes_in_reach: u64,
}

/// What to ask of the OS for a new arena. The sizes are whole pages.
pub struct ArenaSize {
    /// The least that will serve the request.
    pub needed: u64,
    /// The size to map if there is room.
    pub wanted: u64,
    pub placement: Placement,
    /// What would be wanted if no other engine existed.
    wanted_alone: u64,
}

impl ArenaSize {
    /// Sizes and places an arena for `demand`, in an engine whose whole budget is `budget`.
    pub fn choose(demand: &Demand, budget: u64, page_size: u64) -> ArenaSize {
        let other_engines = ENGINES.load(Ordering::Relaxed).saturating_sub(1) as u64;
        // A third as much again as the VM's block leaves a quarter of the arena for stubs.
        let room_for_stubs = match demand.purpose {
            Purpose::VmCode => demand.len.div_ceil(3).min(STUB_RESERVE),
            Purpose::Generated => 0,
        };
        let needed = (demand.len + room_for_stubs).next_multiple_of(page_size);

        // An engine that is alone has arenas of only two sizes, so that
        // an arena that has emptied fits the VM's next block.
        let usual = budget.saturating_mul(4).clamp(SMALLEST_USUAL_BYTES, ARENA_BYTES);
        let largest = Spacing::ROOMY.footprint(MAX_CODE_BYTES) + STUB_RESERVE;
        let alone = if needed <= usual { usual } else { largest }.next_multiple_of(page_size);

        let Some(from) = demand.from else {
            // Engines stop going near the program once their first arenas could have taken a
            // quarter of what a branch there can reach, counting both directions.
            let is_room_near_program = other_engines * ARENA_BYTES < REACH / 2;
            let placement =
                if is_room_near_program { Placement::NearProgram } else { Placement::Remote };
            return ArenaSize { needed, wanted: alone, placement, wanted_alone: alone };
        };
        // Each other engine divides the share by four, so all the shares above the smallest add up
        // to little more than one usual arena. An engine that fills its share triples what it has
        // there.
        let share = (alone >> (2 * other_engines).min(63)).max(SMALLEST_SHARE_BYTES);
        let wanted = share.max(2 * demand.bytes_in_reach).next_multiple_of(page_size);
        let wanted = wanted.clamp(needed, alone);
        ArenaSize { needed, wanted, placement: Placement::Near(from), wanted_alone: alone }
    }

    /// How much of the arena only stubs may have, now that the OS has given `mapped` bytes.
    pub fn stub_reserve(&self, mapped: u64) -> u64 {
        let whole = match self.placement {
            // A small arena near the VM's own code may be all that its stubs will get.
            Placement::Near(_) => self.wanted_alone,
            Placement::NearProgram | Placement::Remote => mapped,
        };
        STUB_RESERVE.min(whole / 4)
    }
}
