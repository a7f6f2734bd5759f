//! The bytes in front of each of the VM's blocks, where a guard can fall through into it. HotSpot
//! calls such a guard an unverified entry.
//!
//! ```text
//! absent ──allocate──▶ empty ──a miss claims it──▶ guarded ──the block is freed──▶ orphaned
//!    ◀──the block is freed──┘  ◀──the guard is freed──┘        absent ◀──the guard is freed──┘
//! ```

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use super::free_list::LINE;
use crate::arch::PREFIX_BYTES;
use crate::os::{Host, Os};
use crate::types::address::ExecAddr;

pub const PREFIX: u64 = PREFIX_BYTES as u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefix {
    Absent,
    Empty,
    Guarded,
    Orphaned,
}

/// One arena's. A miss reads this, so it is dense: a byte for each cache line, since every prefix
/// starts one. Only claiming is done without the linker's lock.
pub struct Prefixes {
    start: ExecAddr,
    states: Box<[AtomicU8]>,
}

impl Prefixes {
    pub fn new(Range { start, end }: Range<ExecAddr>) -> Prefixes {
        // SAFETY: zero bits are a valid `AtomicU8`.
        let states =
            unsafe { Box::new_zeroed_slice(((end - start) / LINE) as usize).assume_init() };
        Prefixes { start, states }
    }

    #[inline]
    fn state(&self, callee: ExecAddr) -> Option<&AtomicU8> {
        let offset = callee - self.start;
        self.states.get((offset / LINE) as usize).filter(|_| offset % LINE == PREFIX)
    }

    #[inline]
    pub fn is(&self, callee: ExecAddr, prefix: Prefix) -> bool {
        self.state(callee).is_some_and(|state| state.load(Ordering::Relaxed) == prefix as u8)
    }

    /// Returns whether it was in the state `from`. The bytes then have a new owner.
    #[inline]
    pub fn change(&self, callee: ExecAddr, from: Prefix, to: Prefix) -> bool {
        // Loom could not afford so many atomics of its own.
        Host::step();
        self.state(callee).is_some_and(|state| {
            state
                .compare_exchange(from as u8, to as u8, Ordering::AcqRel, Ordering::Relaxed)
                .is_ok()
        })
    }
}
