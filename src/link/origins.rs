//! From an address to the link whose branch ends there.
//!
//! A shared stub cannot name its site, so a miss brings its *origin*, the address just past the
//! patched word.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::address::ExecAddr;
use crate::arch::host::site::{BRANCH_BYTES, ORIGIN_LOAD_BYTES};
use crate::id::{FamilyId, MissSite, PatchPointId, ShardId};
use crate::os::{Host, Os};
use crate::sync::{Garbage, Tick, Waiting};
use crate::util::interner::Digest;
use crate::util::shrink::{shrink_list, shrink_map};
use crate::words::Words;

/// Neighbouring calls tend to link together, and freeing code asks for a range.
const GROUP_BYTES: u64 = 1024;
/// This much code has one stripe, whose lock so stays in the cache of the core that runs it.
const STRETCH_BYTES: u64 = 8 * GROUP_BYTES;
pub const ORIGIN_STRIPES: usize = if Host::IS_MODEL { 1 } else { 16 };
const DETACHED_BYTES: usize = size_of::<MissSite>() + 3 * size_of::<(Tick, FamilyId, ExecAddr)>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PatchPointRef {
    pub shard: ShardId,
    pub link: PatchPointId,
}

/// In eight bytes: its offset in the group shares a word with its shard's number and a flag.
#[derive(Clone, Copy)]
struct BranchEnd {
    offset_and_shard: u16,
    family: FamilyId,
    link: PatchPointId,
}

impl BranchEnd {
    const SHARDS: u16 = (u16::MAX as u64 / GROUP_BYTES + 1) as u16;
    /// Added to the shard's number if the branch starts with a load of its origin.
    const HAS_LOAD: u16 = Self::SHARDS / 2;

    fn len(self) -> u64 {
        let has_load = self.offset_and_shard & Self::HAS_LOAD != 0;
        (BRANCH_BYTES + usize::from(has_load) * ORIGIN_LOAD_BYTES) as u64
    }

    fn offset(self) -> u64 {
        (self.offset_and_shard / Self::SHARDS).into()
    }

    fn link(self) -> PatchPointRef {
        let number = (self.offset_and_shard % Self::HAS_LOAD) as u8;
        PatchPointRef { shard: ShardId { family: self.family, number }, link: self.link }
    }
}

/// One stripe.
#[derive(Default)]
pub struct Origins {
    /// The end of each attached branch and of each thunk's, in order within each group.
    groups: FxHashMap<u64, Vec<BranchEnd>>,
    /// A call may be on its way to a miss when its link is detached, and needs a selector. They are
    /// in order of family, so that a relocation finds its own without passing the others.
    detached: BTreeMap<(FamilyId, ExecAddr), MissSite>,
    /// When each of those was detached.
    waiting: Waiting<(FamilyId, ExecAddr), ()>,
}

fn split(address: ExecAddr) -> (u64, u64) {
    (address.get() / GROUP_BYTES, address.get() % GROUP_BYTES)
}

impl Origins {
    #[inline]
    pub fn stripe_for(end: ExecAddr) -> usize {
        Digest::default().with(end.get() / STRETCH_BYTES).bucket(ORIGIN_STRIPES)
    }

    /// Where branches with a byte in `range` could end, in parts that are each in one group.
    pub fn ends_overlapping(range: Range<ExecAddr>) -> impl Iterator<Item = Range<ExecAddr>> {
        let (first, limit) =
            (range.start + 1, range.end + (ORIGIN_LOAD_BYTES + BRANCH_BYTES) as u64);
        let groups = (split(first).0..=split(limit - 1).0).filter(move |_| !range.is_empty());
        let start = |group| ExecAddr::new(group * GROUP_BYTES);
        groups.map(move |group| first.max(start(group))..limit.min(start(group + 1)))
    }

    #[inline]
    pub fn link_at(&self, origin: ExecAddr) -> Option<PatchPointRef> {
        let (group, offset) = split(origin);
        let ends = self.groups.get(&group)?;
        // Calls are spread fairly evenly, and a search of a cold list takes several cache misses.
        let guess = ends.get((offset * ends.len() as u64 / GROUP_BYTES) as usize);
        let searched = || ends.get(ends.binary_search_by_key(&offset, |end| end.offset()).ok()?);
        Some(guess.filter(|end| end.offset() == offset).or_else(searched)?.link())
    }

    pub fn detached_at(&self, family: FamilyId, origin: ExecAddr) -> Option<MissSite> {
        self.detached.get(&(family, origin)).copied()
    }

    /// The bytes and the link of each branch that ends in `part` of one group.
    pub fn ending_in(
        &self,
        part: Range<ExecAddr>,
    ) -> impl Iterator<Item = (Range<ExecAddr>, PatchPointRef)> {
        let (group, offset) = split(part.start);
        let (all, base) = (self.groups.get(&group).map_or(&[][..], |it| it), part.start - offset);
        let from = all[all.partition_point(|end| end.offset() < offset)..].iter();
        from.map(move |end| (base + end.offset() - end.len()..base + end.offset(), end.link()))
            .take_while(move |(branch, _)| branch.end < part.end)
    }

    pub fn insert(
        &mut self,
        end: ExecAddr,
        PatchPointRef { shard, link }: PatchPointRef,
        has_load: bool,
    ) {
        assert!(u16::from(shard.number) < BranchEnd::HAS_LOAD);
        let (group, offset) = split(end);
        let offset_and_shard = offset as u16 * BranchEnd::SHARDS
            + u16::from(shard.number)
            + u16::from(has_load) * BranchEnd::HAS_LOAD;
        let ends = self.groups.entry(group).or_default();
        let index = ends.partition_point(|end| end.offset() < offset);
        ends.insert(index, BranchEnd { offset_and_shard, family: shard.family, link });
    }

    pub fn remove(&mut self, end: ExecAddr) {
        let (group, offset) = split(end);
        let Some(ends) = self.groups.get_mut(&group) else { return };
        if let Ok(index) = ends.binary_search_by_key(&offset, |end| end.offset()) {
            ends.remove(index);
            shrink_list(ends);
        }
        if ends.is_empty() {
            self.groups.remove(&group);
        }
    }

    /// Removes `origin`, and remembers who asked there until the epoch of `now` is reclaimed.
    pub fn detach(
        &mut self,
        family: FamilyId,
        origin: ExecAddr,
        miss_site: MissSite,
        now: Tick,
        garbage: &Garbage,
    ) {
        self.remove(origin);
        if self.detached.insert((family, origin), miss_site).is_none() {
            garbage.count(DETACHED_BYTES);
        }
        self.waiting.insert((family, origin), now, ());
    }

    pub fn relocate(&mut self, family: FamilyId, words: &mut Words) {
        let own = (family, ExecAddr::new(0))..=(family, ExecAddr::new(u64::MAX));
        for (_, miss_site) in self.detached.range_mut(own) {
            *miss_site = words.miss_site(*miss_site);
        }
    }

    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        let before = self.detached.len();
        self.waiting.take_due(epoch, |call, ()| {
            self.detached.remove(&call);
        });
        garbage.subtract((before - self.detached.len()) * DETACHED_BYTES);
        shrink_map(&mut self.groups);
    }
}
