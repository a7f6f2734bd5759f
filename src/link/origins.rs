//! The map from an address to the patch point whose branch ends there.
//!
//! A stub is shared, so it cannot say which site missed. Instead a miss brings its *origin*, the
//! address just past the patch point, which for a call is simply the return address.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::address::ExecAddr;
use crate::arch::host::site::{BRANCH_BYTES, ORIGIN_LOAD_BYTES};
use crate::id::{FamilyId, MissSite, PatchPointId, ShardId};
use crate::sync::{Garbage, Tick, Waiting};
use crate::util::shrink::{shrink_list, shrink_map};
use crate::words::WordMapper;

/// Branches are grouped by the block of this many bytes in which they end. A miss then needs one
/// hash lookup and a short search, and freeing code can still ask for a range of addresses.
const GROUP_BYTES: u64 = 1024;
/// About the heap memory that remembering one detached call takes.
const DETACHED_BYTES: usize = size_of::<MissSite>() + 3 * size_of::<(Tick, FamilyId, ExecAddr)>();

/// Names a patch point among all of an engine's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PatchPointRef {
    pub shard: ShardId,
    pub id: PatchPointId,
}

/// What a miss finds at its origin.
pub enum AtOrigin {
    /// A patch point that was attached when the map was read.
    Attached(PatchPointRef),
    /// A call that has been detached since the last reclaim, with the site that it had.
    Detached(MissSite),
}

/// One attached branch, or the jump of a thunk.
#[derive(Clone, Copy)]
struct GroupedBranch {
    /// The branch's end, as an offset in its group.
    end: u16,
    /// The branch's length, with the load that starts a tail call.
    len: u8,
    point: PatchPointRef,
}

/// The branches of all of an engine's patch points, by address.
#[derive(Default)]
pub struct Origins {
    /// By the number of the group, its branches in order of address. A thunked patch point has two:
    /// the VM's branch and the thunk's.
    groups: FxHashMap<u64, Vec<GroupedBranch>>,
    /// The sites of detached calls. A call may be on its way to a miss when it is detached, and the
    /// resolver still needs its selector. They are in order of family, so that a relocation finds
    /// its own without passing the others.
    detached: BTreeMap<(FamilyId, ExecAddr), MissSite>,
    /// When each of those was detached.
    waiting: Waiting<(FamilyId, ExecAddr), ()>,
}

/// The number of the group that `address` is in, and its offset there.
fn split(address: ExecAddr) -> (u64, u16) {
    (address.get() / GROUP_BYTES, (address.get() % GROUP_BYTES) as u16)
}

impl Origins {
    /// The call of `family` that ends at `origin`. The patch point `except` is passed over.
    #[inline]
    pub fn find(
        &self,
        family: FamilyId,
        origin: ExecAddr,
        except: Option<PatchPointRef>,
    ) -> Option<AtOrigin> {
        match self.patch_point_at(origin) {
            Some(point) if point.shard.family == family && Some(point) != except => {
                Some(AtOrigin::Attached(point))
            }
            _ => self.detached.get(&(family, origin)).copied().map(AtOrigin::Detached),
        }
    }

    #[inline]
    fn patch_point_at(&self, origin: ExecAddr) -> Option<PatchPointRef> {
        let (group, offset) = split(origin);
        let branches = self.groups.get(&group)?;
        // Calls are spread fairly evenly over code, so the branch is often just where its offset
        // suggests.
        let guess = usize::from(offset) * branches.len() / GROUP_BYTES as usize;
        if branches[guess].end == offset {
            return Some(branches[guess].point);
        }
        let index = branches.binary_search_by_key(&offset, |branch| branch.end).ok()?;
        Some(branches[index].point)
    }

    /// The bytes and the patch point of each branch with a byte in `range`, in order of address.
    pub fn overlapping(
        &self,
        range: Range<ExecAddr>,
    ) -> impl Iterator<Item = (Range<ExecAddr>, PatchPointRef)> {
        // A branch that starts in the range may end past it.
        let (first_group, first_offset) = split(range.start);
        let (last_group, _) = split(range.end + (ORIGIN_LOAD_BYTES + BRANCH_BYTES) as u64);
        let branches = (first_group..=last_group).flat_map(move |group| {
            let branches = self.groups.get(&group).map_or(&[][..], Vec::as_slice);
            let ended_before = branches
                .partition_point(|branch| group == first_group && branch.end <= first_offset);
            branches[ended_before..].iter().map(move |branch| {
                let end = ExecAddr::new(group * GROUP_BYTES + u64::from(branch.end));
                (end - u64::from(branch.len)..end, branch.point)
            })
        });
        branches.take_while(move |(branch, _)| branch.start < range.end && !range.is_empty())
    }

    pub fn insert(&mut self, branch: Range<ExecAddr>, point: PatchPointRef) {
        let (group, end) = split(branch.end);
        let branches = self.groups.entry(group).or_default();
        let index = branches.partition_point(|other| other.end < end);
        branches
            .insert(index, GroupedBranch { end, len: (branch.end - branch.start) as u8, point });
    }

    /// Forgets the branch that ends at `end`.
    pub fn remove(&mut self, end: ExecAddr) {
        let (group, offset) = split(end);
        let Some(branches) = self.groups.get_mut(&group) else { return };
        if let Ok(index) = branches.binary_search_by_key(&offset, |branch| branch.end) {
            branches.remove(index);
            shrink_list(branches);
        }
        if branches.is_empty() {
            self.groups.remove(&group);
        }
    }

    /// Forgets the branch that ends at `origin`, but remembers its site until the tick `now` is
    /// reclaimed.
    pub fn detach(
        &mut self,
        family: FamilyId,
        origin: ExecAddr,
        site: MissSite,
        now: Tick,
        garbage: &Garbage,
    ) {
        self.remove(origin);
        if self.detached.insert((family, origin), site).is_none() {
            garbage.count(DETACHED_BYTES);
        }
        self.waiting.insert((family, origin), now, ());
    }

    /// Maps the VM's words in the sites of the family's detached calls.
    pub fn map_words(&mut self, family: FamilyId, mapper: &mut WordMapper<'_>) {
        let own = (family, ExecAddr::new(0))..=(family, ExecAddr::new(u64::MAX));
        for (_, site) in self.detached.range_mut(own) {
            *site = mapper.miss_site(*site);
        }
    }

    /// Forgets the calls that were detached before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        let before = self.detached.len();
        self.waiting.take_due(epoch, |call, ()| {
            self.detached.remove(&call);
        });
        garbage.subtract((before - self.detached.len()) * DETACHED_BYTES);
        shrink_map(&mut self.groups);
    }
}
