//! The patch points of a family's latest misses, by their origins.
//!
//! The map of origins has one lock for the whole engine. A call that misses again and again finds
//! its patch point here instead, with no lock. That is only a guess, which the miss checks once it
//! has locked the shard, as it must for what the map says.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::origins::PatchPointRef;
use crate::address::ExecAddr;
use crate::id::{Id, PatchPointId};
use crate::util::digest::Digest;

/// There are few, since every family has them. They are for a loop that misses at a few calls.
const ENTRIES: usize = 32;

/// Each entry is zero, or else has, from the top down, 24 bits of an origin, the number of a shard,
/// and one more than the index of a patch point.
#[derive(Default)]
pub struct RecentOrigins([AtomicU64; ENTRIES]);

impl RecentOrigins {
    /// The number of a shard that exists, and a patch point that may be the one at `origin`.
    #[inline]
    pub fn guess(&self, origin: ExecAddr) -> Option<(u8, PatchPointId)> {
        let entry = self.entry(origin).load(Acquire);
        let index = (entry as u32).checked_sub(1)?;
        let is_for_origin = entry >> 40 == origin.get() % (1 << 24);
        is_for_origin.then(|| ((entry >> 32) as u8, PatchPointId::at(index as usize)))
    }

    #[inline]
    pub fn note(&self, origin: ExecAddr, point: PatchPointRef) {
        let shard = u64::from(point.shard.number);
        let entry = origin.get() << 40 | shard << 32 | (point.id.index() as u64 + 1);
        self.entry(origin).store(entry, Release);
    }

    #[inline]
    fn entry(&self, origin: ExecAddr) -> &AtomicU64 {
        &self.0[Digest::default().with(origin.get()).bucket(ENTRIES)]
    }
}
