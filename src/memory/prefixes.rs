//! The bytes in front of each of the VM's blocks, where a guard can fall through into it. HotSpot
//! calls such a guard an unverified entry. Only claiming one is done without the linker's lock.
//!
//! ```text
//! absent ──allocate──▶ empty ──a miss claims it──▶ guarded ──the block is freed──▶ orphaned
//!    ◀──the block is freed──┘  ◀──the guard is freed──┘        absent ◀──the guard is freed──┘
//! ```

use std::sync::atomic::{AtomicU8, Ordering};

use super::GRANULE;
use super::granules::{COUNT_SHIFT, Granules, STATE};
use crate::address::ExecAddr;
use crate::os::{Host, Os};

/// Set if a prefix has two granules, and not one.
const LONG: u8 = 4;

/// A guard comes with its length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefix {
    Absent,
    Empty,
    Guarded(u8),
    Orphaned(u8),
}

impl Prefix {
    #[inline]
    fn encode(self, len: u8) -> u8 {
        let long = if u64::from(len) > GRANULE { LONG } else { 0 };
        match self {
            Prefix::Absent => 0,
            Prefix::Empty => 1 | long,
            Prefix::Guarded(guard) => 2 | long | (guard - 1) << COUNT_SHIFT,
            Prefix::Orphaned(guard) => 3 | long | (guard - 1) << COUNT_SHIFT,
        }
    }

    #[inline]
    fn decode(byte: u8) -> (Prefix, u8) {
        let guard = (byte >> COUNT_SHIFT) + 1;
        let state = match byte & STATE {
            0 => Prefix::Absent,
            1 => Prefix::Empty,
            2 => Prefix::Guarded(guard),
            _ => Prefix::Orphaned(guard),
        };
        (state, GRANULE as u8 * if byte & LONG == 0 { 1 } else { 2 })
    }
}

impl Granules {
    #[inline]
    fn before(&self, callee: ExecAddr) -> Option<&AtomicU8> {
        self.byte(callee - GRANULE).filter(|_| callee.get().is_multiple_of(GRANULE))
    }

    /// Makes an empty one of `len` bytes: one granule or two.
    pub fn add_prefix(&self, callee: ExecAddr, len: u8) {
        let byte = self.before(callee).expect("a page in use");
        byte.store(Prefix::Empty.encode(len), Ordering::Release);
    }

    /// Its state, and its length unless it is absent.
    #[inline]
    pub fn prefix(&self, callee: ExecAddr) -> (Prefix, u8) {
        Prefix::decode(self.before(callee).map_or(0, |byte| byte.load(Ordering::Relaxed)))
    }

    /// If it has `len` bytes and was in the state `from`, they have a new owner.
    #[inline]
    pub fn change_prefix(&self, callee: ExecAddr, len: u8, from: Prefix, to: Prefix) -> bool {
        // Loom could not afford so many atomics of its own.
        Host::let_model_switch();
        let (from, to) = (from.encode(len), to.encode(len));
        let swap =
            |byte: &AtomicU8| byte.compare_exchange(from, to, Ordering::AcqRel, Ordering::Relaxed);
        self.before(callee).is_some_and(|byte| swap(byte).is_ok())
    }

    pub(super) fn is_in_guard(&self, at: ExecAddr) -> bool {
        let next = at + (GRANULE - at.get() % GRANULE);
        [next, next + GRANULE].into_iter().any(|callee| match self.prefix(callee).0 {
            Prefix::Guarded(guard) | Prefix::Orphaned(guard) => callee - at <= guard.into(),
            Prefix::Absent | Prefix::Empty => false,
        })
    }
}
