//! Runs: pieces of free memory that a shard has to itself, so that most misses place their stub
//! without the code heap's lock.
#![forbid(unsafe_code)]

use super::{Block, LINE};
use crate::address::ExecAddr;
use crate::id::ArenaId;

/// The memory that the shortest routines take.
pub const HALF_LINE: u64 = LINE / 2;

/// The memory that a routine of `len` bytes takes: half a cache line, or else whole ones, so that
/// it spans as few lines as it can.
#[inline]
pub fn routine_footprint(len: usize) -> u64 {
    let len = len as u64;
    if len <= HALF_LINE { HALF_LINE } else { len.next_multiple_of(LINE) }
}

/// Free memory, full of traps, that only one shard may take from.
///
/// Whole lines are cut from its start and half lines from its end. So it always starts a cache
/// line, and nothing is lost to alignment.
pub struct Run {
    /// The part that has not been taken yet.
    pub(super) unused: Block,
}

impl Run {
    /// About where the run's next routine will go, if the run is in `arena`.
    #[inline]
    pub fn next_address(&self, arena: ArenaId) -> Option<ExecAddr> {
        if self.unused.arena == arena { Some(self.unused.start) } else { None }
    }

    /// Takes a block for a routine with this [footprint](routine_footprint), if there is room and
    /// `is_suitable` accepts the address at which the block would start.
    #[inline]
    pub fn take_if(
        &mut self,
        footprint: u64,
        is_suitable: impl FnOnce(ExecAddr) -> bool,
    ) -> Option<Block> {
        let mut block = Block { len: footprint as u32, ..self.unused };
        let mut rest = Block { len: self.unused.len.checked_sub(block.len)?, ..self.unused };
        if footprint == HALF_LINE {
            block.start = rest.range().end;
        } else {
            rest.start = block.range().end;
        }
        if !is_suitable(block.start) {
            return None;
        }
        self.unused = rest;
        Some(block)
    }
}
