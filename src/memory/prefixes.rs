//! The state of a *prefix*: the bytes in front of one of the VM's blocks, where a stub with one
//! guard can go and fall through into the block. HotSpot calls such a guard an unverified entry.
//!
//! ```text
//!              a miss claims it                 the block is freed
//! ──▶ Empty ─────────────────────▶ Guarded ─────────────────────────▶ Orphaned
//!       │   ◀─────────────────────                                       │
//!       │     the guard is freed                                         │ the guard is freed
//!       └───────────────────────────▶ Freed ◀────────────────────────────┘
//!             the block is freed
//! ```
//!
//! A miss claims a prefix with no lock. Every other change is made under the code heap's lock. The
//! state is kept in the [granule byte](super::granules) of the prefix's last 16 bytes.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use super::GRANULE;
use super::granules::{COUNT_SHIFT, Granules, LONG_PREFIX, PREFIX_STATE};
use crate::address::ExecAddr;
use crate::os::{Host, Os};

/// Who owns a prefix, and what is in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrefixState {
    /// The prefix holds only traps, and any miss may claim it.
    Empty,
    /// The last `guard_len` bytes of the prefix are a guard, which falls through into the block.
    Guarded { guard_len: u8 },
    /// The block has been freed, and the guard has not been yet.
    Orphaned { guard_len: u8 },
    /// There is no longer a prefix here.
    Freed,
}

/// The prefix in front of one block, and the way to read and change its state.
#[derive(Clone, Copy)]
pub struct BlockPrefix<'a> {
    /// The granule byte that holds the state.
    byte: &'a AtomicU8,
    /// The start of the block, which is the end of the prefix.
    callee: ExecAddr,
    /// The length of the prefix, which is one granule or two.
    len: u8,
}

impl<'a> BlockPrefix<'a> {
    /// Records an empty prefix of `len` bytes in front of `callee`, in memory that the caller has
    /// taken.
    pub(super) fn create(granules: &Granules, callee: ExecAddr, len: u8) {
        let byte = granules.byte(callee - GRANULE).expect("a resident page");
        let prefix = BlockPrefix { byte, callee, len };
        byte.store(prefix.encode(PrefixState::Empty), Ordering::Release);
    }

    /// The prefix that ends at `callee`, if there is one.
    #[inline]
    pub(super) fn find(granules: &'a Granules, callee: ExecAddr) -> Option<BlockPrefix<'a>> {
        if !callee.get().is_multiple_of(GRANULE) {
            return None;
        }
        let byte = granules.byte(callee - GRANULE)?;
        let bits = byte.load(Ordering::Relaxed);
        if bits & PREFIX_STATE == 0 {
            return None;
        }
        let len = if bits & LONG_PREFIX == 0 { GRANULE } else { 2 * GRANULE };
        Some(BlockPrefix { byte, callee, len: len as u8 })
    }

    #[inline]
    pub fn range(self) -> Range<ExecAddr> {
        self.callee - u64::from(self.len)..self.callee
    }

    /// The state at this moment. Another thread may change it at once.
    #[inline]
    pub fn state(self) -> PrefixState {
        let bits = self.byte.load(Ordering::Relaxed);
        let guard_len = (bits >> COUNT_SHIFT) + 1;
        match bits & PREFIX_STATE {
            0 => PrefixState::Freed,
            1 => PrefixState::Empty,
            2 => PrefixState::Guarded { guard_len },
            _ => PrefixState::Orphaned { guard_len },
        }
    }

    /// Changes the state to `to` if it is `from`, atomically, and returns whether it did. A thread
    /// that changes it from `Empty` owns the prefix's bytes.
    #[inline]
    pub fn change(self, from: PrefixState, to: PrefixState) -> bool {
        // Granule bytes are too many to be loom's atomics, so loom must be told of this one.
        Host::let_model_switch();
        let from = self.encode(from);
        let to = self.encode(to);
        self.byte.compare_exchange(from, to, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// The granule byte for this prefix in `state`.
    #[inline]
    fn encode(self, state: PrefixState) -> u8 {
        let long = if u64::from(self.len) > GRANULE { LONG_PREFIX } else { 0 };
        match state {
            PrefixState::Freed => 0,
            PrefixState::Empty => 1 | long,
            PrefixState::Guarded { guard_len } => 2 | long | (guard_len - 1) << COUNT_SHIFT,
            PrefixState::Orphaned { guard_len } => 3 | long | (guard_len - 1) << COUNT_SHIFT,
        }
    }
}

/// Whether `at` is in a guard that is in a prefix.
pub fn is_in_guard(granules: &Granules, at: ExecAddr) -> bool {
    // A prefix has at most two granules, so one that has `at` ends at one of the next two
    // boundaries.
    let next_boundary = at + (GRANULE - at.get() % GRANULE);
    [next_boundary, next_boundary + GRANULE].into_iter().any(|callee| {
        match BlockPrefix::find(granules, callee).map(BlockPrefix::state) {
            Some(PrefixState::Guarded { guard_len } | PrefixState::Orphaned { guard_len }) => {
                callee - at <= guard_len.into()
            }
            _ => false,
        }
    })
}
