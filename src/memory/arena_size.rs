//! How large a new arena is, and where it goes.
//!
//! Address space is plentiful, except within branch range of one place: 4 GiB on x86-64, and 256 MiB
//! on aarch64. Every engine of the process, and the host too, may want some near the program or
//! near the same code of the VM's. So an engine asks for less there when there are other engines.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::MAX_CODE_BYTES;
use super::arena_space::Purpose;
use super::vm_code::Spacing;
use crate::address::ExecAddr;
use crate::arch::host::site::REACH;
use crate::os::Placement;

/// An arena's usual size. A small budget makes it less, down to the second figure.
const ARENA_BYTES: u64 = 32 << 20;
const SMALLEST_USUAL_BYTES: u64 = 1 << 20;
/// What an engine among many first takes near a call of the VM's.
const SMALLEST_SHARE_BYTES: u64 = 64 << 10;
/// The last quarter of each arena, up to this, is left to stubs by the VM's own code. With only
/// ±128 MiB of reach, its next blocks may take all the address space that another arena could have had.
const STUB_RESERVE: u64 = 8 << 20;

/// How many engines of the process have code memory. It only guides sizes, so it orders nothing.
static ENGINES: AtomicUsize = AtomicUsize::new(0);

/// Counts one engine among those that share the address space, until it is dropped.
pub struct Counted(());

impl Counted {
    pub fn new() -> Counted {
        ENGINES.fetch_add(1, Ordering::Relaxed);
        Counted(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        ENGINES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What did not fit the arenas that an engine has.
pub struct Demand {
    pub len: u64,
    pub purpose: Purpose,
    /// The branch that must reach the new arena, if any.
    pub from: Option<ExecAddr>,
    /// The total size of the engine's arenas in reach of that branch.
    pub bytes_in_reach: u64,
}

/// What to ask of the OS. Both sizes are whole pages.
pub struct ArenaSize {
    pub needed: u64,
    pub wanted: u64,
    pub placement: Placement,
    /// What would be wanted if no other engine existed.
    alone: u64,
}

impl ArenaSize {
    pub fn choose(demand: &Demand, budget: u64, page: u64) -> ArenaSize {
        let other_engines = ENGINES.load(Ordering::Relaxed).saturating_sub(1) as u64;
        let room_for_stubs = match demand.purpose {
            Purpose::VmCode => demand.len.div_ceil(3).min(STUB_RESERVE),
            Purpose::Generated => 0,
        };
        let needed = (demand.len + room_for_stubs).next_multiple_of(page);

        // Two sizes only, so that an arena that has emptied fits the VM's next block.
        let usual = budget.saturating_mul(4).clamp(SMALLEST_USUAL_BYTES, ARENA_BYTES);
        let largest = Spacing::ROOMY.footprint(MAX_CODE_BYTES) + STUB_RESERVE;
        let alone = if needed <= usual { usual } else { largest }.next_multiple_of(page);

        let Some(from) = demand.from else {
            // The first arenas of this many engines take a quarter of what a branch there can reach.
            let is_room_near_program = other_engines * ARENA_BYTES < REACH / 2;
            let placement =
                if is_room_near_program { Placement::NearProgram } else { Placement::Remote };
            return ArenaSize { needed, wanted: alone, placement, alone };
        };
        // Each other engine divides the share by four, so all the shares above the smallest add up to
        // little more than one usual arena. An engine that fills its share triples what it has there.
        let share = (alone >> (2 * other_engines).min(63)).max(SMALLEST_SHARE_BYTES);
        let wanted = share.max(2 * demand.bytes_in_reach).next_multiple_of(page);
        let wanted = wanted.clamp(needed, alone);
        ArenaSize { needed, wanted, placement: Placement::Near(from), alone }
    }

    /// How much of the arena only stubs may have, now that the OS has given `mapped` bytes.
    pub fn stub_reserve(&self, mapped: u64) -> u64 {
        let whole = match self.placement {
            // A small arena near the VM's own code may be all that its stubs will get.
            Placement::Near(_) => self.alone,
            Placement::NearProgram | Placement::Remote => mapped,
        };
        STUB_RESERVE.min(whole / 4)
    }
}
