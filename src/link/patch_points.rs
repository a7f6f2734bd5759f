//! The patch points of one shard's sites: one for each attached call, and one for each entry.
//!
//! A patch point changes by one store of four bytes, so a thread that runs it meanwhile goes either
//! to the old target or to the new one (rule `one-store`).

use std::ops::Index;

use super::attach_place::VmBranch;
use super::machine_code::MachineCode;
use super::miss_entries::Thunk;
use super::stubs::StubPlace;
use crate::address::ExecAddr;
use crate::arch::Branch;
use crate::arch::host::site;
use crate::arch::host::site::THUNK_ORIGIN;
use crate::id::{ArenaId, ColdTableId, Id, PatchPointId, SiteIndex, StubId};
use crate::memory::{CodeMemory, CodeWriter};
use crate::observe::Stats;
use crate::stubs::plan::OriginSource;
use crate::util::shrink::trim;
use crate::util::slab::{ListNode, Listed, Slab};

/// Which branch a patch point is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PatchPointKind {
    /// A call in the VM's code.
    Call,
    /// A jump in the VM's code, after an instruction that loads its origin.
    TailCall,
    /// The jump in a thunk, to which the VM's branch that ends at `branch_end` always goes. That
    /// branch cannot be patched itself: a store could tear it, or it is a jump with no load of its
    /// origin.
    Thunked { branch_end: ExecAddr, instruction: Branch },
    /// The jump in a thunk that the VM calls through a pointer.
    Entry,
}

impl PatchPointKind {
    /// Whether the branch is in the VM's own code, and not in a thunk.
    pub fn is_in_place(self) -> bool {
        matches!(self, PatchPointKind::Call | PatchPointKind::TailCall)
    }

    fn branch(self) -> Branch {
        if self == PatchPointKind::Call { Branch::Call } else { Branch::Jump }
    }

    /// Where a miss finds the origin of a call that came through such a patch point.
    pub(super) fn origin(self) -> OriginSource {
        if self == PatchPointKind::Call {
            OriginSource::ReturnAddress
        } else {
            OriginSource::Register
        }
    }
}

/// What a patch point leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// Whatever the VM emitted. A patch point is so only while it is being attached.
    Unset,
    MissEntry,
    /// The cold stub of this table, which has the patch point's cases.
    Cold(ColdTableId),
    Stub(StubId),
    /// The callee of a bound site, with no stub between.
    Callee(ExecAddr),
}

/// A destination, and the address to branch to for it.
#[derive(Clone, Copy)]
pub struct Target {
    pub destination: Destination,
    pub address: ExecAddr,
}

/// A branch whose target the engine rewrites.
pub struct PatchPoint {
    /// The address just past the branch. A miss brings it, and finds the patch point by it.
    pub origin: ExecAddr,
    pub kind: PatchPointKind,
    /// `None` once it has been detached.
    pub site: Option<SiteIndex>,
    pub(super) destination: Destination,
    /// The arena that has its miss entry, and its thunk if it has one.
    pub(super) arena: ArenaId,
    /// The VM's way to write its branch, if that is in the VM's own memory. The writer may own that
    /// memory, so a thunked patch point keeps it too.
    writer: Option<CodeWriter>,
    /// Its place among the patch points of the same site.
    node: ListNode<PatchPointId>,
}

impl PatchPoint {
    /// The end of the VM's branch. `None` for a site's entry, which is only a thunk.
    pub fn branch_end(&self) -> Option<ExecAddr> {
        match self.kind {
            PatchPointKind::Call | PatchPointKind::TailCall => Some(self.origin),
            PatchPointKind::Thunked { branch_end, .. } => Some(branch_end),
            PatchPointKind::Entry => None,
        }
    }

    /// Where a callee returns to, if the VM's branch is a call.
    pub(super) fn return_address(&self) -> Option<ExecAddr> {
        match self.kind {
            PatchPointKind::Call | PatchPointKind::Thunked { instruction: Branch::Call, .. } => {
                self.branch_end()
            }
            _ => None,
        }
    }

    /// The start of its thunk, if it is in one.
    pub fn thunk(&self) -> Option<ExecAddr> {
        if self.kind.is_in_place() { None } else { Some(self.origin - THUNK_ORIGIN as u64) }
    }

    #[inline]
    pub(super) fn stub(&self) -> Option<StubId> {
        if let Destination::Stub(stub) = self.destination { Some(stub) } else { None }
    }

    #[inline]
    pub(super) fn cold_table(&self) -> Option<ColdTableId> {
        if let Destination::Cold(table) = self.destination { Some(table) } else { None }
    }

    /// Whether `address` is within the branch's range.
    pub(super) fn reaches(&self, address: ExecAddr) -> bool {
        site::patch_for(self.kind.branch(), self.origin.get(), address.get()).is_some()
    }

    #[inline]
    pub(super) fn stub_place(&self) -> StubPlace {
        StubPlace {
            origin: self.kind.origin(),
            from: self.origin,
            arena: self.arena,
            may_use_prefix: self.kind.is_in_place(),
        }
    }
}

impl Listed<PatchPointId> for PatchPoint {
    fn node(&self) -> ListNode<PatchPointId> {
        self.node
    }

    fn node_mut(&mut self) -> &mut ListNode<PatchPointId> {
        &mut self.node
    }
}

/// All of one shard's patch points, in a list for each site.
#[derive(Default)]
pub struct PatchPoints {
    all: Slab<PatchPointId, PatchPoint>,
    /// The head of each site's list, by the site's index. If a site has an entry, that is the head.
    firsts: Vec<Option<PatchPointId>>,
    /// The number that have not been detached.
    attached: u64,
    /// The number of stores, apart from those in `table_patches`.
    patches: u64,
    /// The number of stores that only moved a patch point to a newer generation of its table.
    table_patches: u64,
}

impl PatchPoints {
    /// `None` if the patch point has been removed.
    #[inline]
    pub fn get(&self, id: PatchPointId) -> Option<&PatchPoint> {
        self.all.get(id)
    }

    #[inline]
    pub fn has_any(&self, site: SiteIndex) -> bool {
        self.first_of(site).is_some()
    }

    #[inline]
    pub(super) fn first_of(&self, site: SiteIndex) -> Option<PatchPointId> {
        *self.firsts.get(site.index())?
    }

    /// The next patch point of the same site.
    #[inline]
    pub(super) fn next_after(&self, id: PatchPointId) -> Option<PatchPointId> {
        self.all[id].node.next()
    }

    pub(super) fn of(&self, site: SiteIndex) -> impl Iterator<Item = PatchPointId> {
        self.all.list(self.first_of(site))
    }

    pub fn entry_of(&self, site: SiteIndex) -> Option<PatchPointId> {
        self.first_of(site).filter(|&first| self.all[first].kind == PatchPointKind::Entry)
    }

    /// Adds the patch point of a branch in the VM's code, which is patched where it is.
    pub(super) fn add_in_place(
        &mut self,
        site: SiteIndex,
        branch: &VmBranch<'_>,
        kind: PatchPointKind,
        arena: ArenaId,
    ) -> PatchPointId {
        let id = self.add(site, branch.end(), kind, arena);
        self.all[id].writer = branch.writer().cloned();
        id
    }

    /// Adds the patch point of an unused thunk, and points the VM's branch at that thunk.
    pub(super) fn add_thunked(
        &mut self,
        site: SiteIndex,
        branch: &VmBranch<'_>,
        thunk: Thunk,
    ) -> PatchPointId {
        let kind =
            PatchPointKind::Thunked { branch_end: branch.end(), instruction: branch.instruction() };
        let id = self.add_thunk(site, thunk, kind);
        self.all[id].writer = branch.writer().cloned();
        id
    }

    /// Points the VM's `branch` at the thunk of the patch point `id`, if that has one.
    pub(super) fn divert_to_thunk(
        &mut self,
        id: PatchPointId,
        branch: &VmBranch<'_>,
        memory: &mut CodeMemory,
    ) {
        if let Some(thunk) = self.all[id].thunk() {
            self.patches += 1;
            let patch = patch_for(branch.instruction(), branch.end(), thunk);
            // SAFETY: a `VmBranch` is a branch that the VM has handed over, so only we write it.
            unsafe { memory.patch(branch.writer(), branch.end() - 4, patch) };
        }
    }

    /// Adds the patch point of an unused thunk, as the site's entry.
    pub(super) fn add_entry(&mut self, site: SiteIndex, thunk: Thunk) -> PatchPointId {
        self.add_thunk(site, thunk, PatchPointKind::Entry)
    }

    fn add_thunk(&mut self, site: SiteIndex, thunk: Thunk, kind: PatchPointKind) -> PatchPointId {
        let id = self.add(site, thunk.start + THUNK_ORIGIN as u64, kind, thunk.arena);
        self.all[id].destination = Destination::MissEntry;
        id
    }

    fn add(
        &mut self,
        site: SiteIndex,
        origin: ExecAddr,
        kind: PatchPointKind,
        arena: ArenaId,
    ) -> PatchPointId {
        let id = self.all.insert(PatchPoint {
            origin,
            kind,
            site: Some(site),
            destination: Destination::Unset,
            arena,
            writer: None,
            node: ListNode::ALONE,
        });
        if self.firsts.len() <= site.index() {
            self.firsts.resize(site.index() + 1, None);
        }
        let entry = self.entry_of(site);
        let first = &mut self.firsts[site.index()];
        self.all.push_front(first, id);
        // The entry stays at the head, so that `entry_of` need not search.
        if let Some(entry) = entry {
            self.all.unlist(first, entry);
            self.all.push_front(first, entry);
        }
        self.attached += 1;
        id
    }

    /// Stores the patch that sends the branch to `target`, unless it goes there already. The
    /// target's code has been flushed, and the store is flushed in its turn (rule
    /// `flush-before-patch`). The store is also noted on the clock, which is how an invalidation
    /// knows that it needs a barrier.
    #[inline]
    pub(super) fn point_at(
        &mut self,
        code: &MachineCode,
        id: PatchPointId,
        target: Target,
        follows_table: bool,
    ) {
        let point = &mut self.all[id];
        if point.destination == target.destination {
            return;
        }
        point.destination = target.destination;
        if follows_table {
            self.table_patches += 1;
        } else {
            self.patches += 1;
        }
        let patch = patch_for(point.kind.branch(), point.origin, target.address);
        let at = point.origin - 4;
        match &point.writer {
            Some(writer) if point.kind.is_in_place() => {
                // SAFETY: the VM keeps its branch mapped until the patch point is detached.
                unsafe { code.heap.lock().memory.patch(Some(writer), at, patch) }
            }
            _ => {
                let arena = code.arenas.containing(at).expect("a branch in our memory");
                // SAFETY: the branch is this patch point's, and `&mut self` keeps other writers
                // away.
                unsafe { arena.patch(at, patch) }
            }
        }
    }

    /// Takes the patch point off its site's list, so that it is never written again.
    pub(super) fn detach(&mut self, id: PatchPointId) {
        let site = self.all[id].site.take().expect("a patch point that is attached");
        self.all.unlist(&mut self.firsts[site.index()], id);
        self.attached -= 1;
    }

    /// Forgets a detached patch point, and returns its writer. The writer's destructor is the VM's
    /// code, so the caller must drop it with no lock held.
    #[must_use]
    pub fn remove(&mut self, id: PatchPointId) -> Option<CodeWriter> {
        self.all.remove(id).writer
    }

    /// Gives back the room of patch points that have gone.
    pub(super) fn shrink(&mut self) {
        self.all.shrink();
    }

    /// Gives back the room of sites that have gone. It may go through all of the shard's sites, so
    /// it is for when their records have shrunk.
    pub fn trim_sites(&mut self) {
        trim(&mut self.firsts, Option::is_none);
    }

    pub(super) fn add_stats(&self, stats: &mut Stats) {
        stats.links += self.attached;
        stats.patches += self.patches;
        stats.table_patches += self.table_patches;
    }
}

impl Index<PatchPointId> for PatchPoints {
    type Output = PatchPoint;

    #[inline]
    fn index(&self, id: PatchPointId) -> &PatchPoint {
        &self.all[id]
    }
}

/// The four bytes that send the branch which ends at `end` to `target`.
fn patch_for(branch: Branch, end: ExecAddr, target: ExecAddr) -> u32 {
    site::patch_for(branch, end.get(), target.get()).expect("targets are chosen within reach")
}
