//! The mutable words of one shard's sites: one for each attachment and each entry (rule `one-store`).

use super::generator::{Generator, StubPlace};
use super::stubs::StubRef;
use super::{CodeHeap, FamilyCode, LockLinker};
use crate::address::ExecAddr;
use crate::arch::Branch;
use crate::arch::host::site::{self, THUNK_ORIGIN};
use crate::error::Error;
use crate::id::{ArenaId, Id, PatchPointId, SiteIndex, StubId};
use crate::memory::CodeWriter;
use crate::observe::Stats;
use crate::stubs::plan::{Origin, Plan};
use crate::sync::Tick;
use crate::util::shrink::trim;
use crate::util::slab::{Listed, Node, Slab};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PatchPointKind {
    /// The word is in the VM's own call.
    Call,
    /// The word is in the VM's own jump, which follows a load of its origin.
    Jump,
    /// The VM's branch goes to a thunk that has the word.
    Thunked,
    Entry,
}

impl PatchPointKind {
    pub fn is_in_place(self) -> bool {
        matches!(self, PatchPointKind::Call | PatchPointKind::Jump)
    }

    #[inline]
    fn convention(self) -> (Branch, Origin) {
        match self {
            PatchPointKind::Call => (Branch::Call, Origin::ReturnAddress),
            PatchPointKind::Jump | PatchPointKind::Thunked | PatchPointKind::Entry => {
                (Branch::Jump, Origin::Register)
            }
        }
    }
}

/// Where a word goes. That may lack cases that its site has, but never has one that the site lacks.
#[derive(Clone, Copy)]
pub enum Target {
    MissEntry,
    /// With its entry.
    Stub(StubRef, ExecAddr),
    /// Straight to a bound site's callee.
    Callee(ExecAddr),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goes {
    /// Whatever the VM emitted.
    Unknown,
    ToMissEntry,
    ToStub,
    ToCallee,
}

struct PatchPoint {
    /// The address just past the word.
    origin: ExecAddr,
    /// Writes the VM's branch, unless that is in our memory. It may own that memory, so a link
    /// whose word is in a thunk keeps it too.
    writer: Option<CodeWriter>,
    /// `None` once detached.
    site: Option<SiteIndex>,
    /// Among the links of the same site.
    node: Node<PatchPointId>,
    /// From the origin to the end of the VM's branch.
    to_branch: i32,
    /// The stub's index, or for a callee the word itself. An enum would take 8 bytes more.
    detail: u32,
    goes: Goes,
    stripe: u8,
    way: PatchPointKind,
    /// Has its miss entry, and its thunk if any.
    arena: ArenaId,
}

impl PatchPoint {
    #[inline]
    fn stub(&self) -> Option<StubRef> {
        let stub = || StubRef { stripe: self.stripe, id: StubId::at(self.detail as usize) };
        (self.goes == Goes::ToStub).then(stub)
    }

    fn miss_entry(&self, generator: Option<&Generator>) -> ExecAddr {
        let known =
            generator.and_then(|it| it.known_miss_entry(self.arena, self.way.convention().1));
        known.expect("made with the link")
    }

    #[inline]
    fn view(&self) -> PatchPointView {
        let branch_end = self.origin.get().wrapping_add_signed(self.to_branch.into());
        PatchPointView {
            site: self.site,
            way: self.way,
            origin: self.origin,
            branch_end: (self.way != PatchPointKind::Entry).then_some(ExecAddr::new(branch_end)),
            thunk: (!self.way.is_in_place()).then(|| self.origin - THUNK_ORIGIN as u64),
        }
    }
}

impl Listed<PatchPointId> for PatchPoint {
    fn node(&self) -> Node<PatchPointId> {
        self.node
    }

    fn node_mut(&mut self) -> &mut Node<PatchPointId> {
        &mut self.node
    }
}

/// What others may know of a link.
#[derive(Clone, Copy)]
pub struct PatchPointView {
    /// `None` once detached.
    pub site: Option<SiteIndex>,
    pub way: PatchPointKind,
    pub origin: ExecAddr,
    /// The end of the VM's branch, if there is one.
    pub branch_end: Option<ExecAddr>,
    /// The thunk, if the word is in one.
    pub thunk: Option<ExecAddr>,
}

/// Where a link's word goes, for a dump.
pub enum Destination {
    MissEntry(ExecAddr),
    Callee(ExecAddr),
    Stub(StubRef),
}

/// What a link needs in order to follow a plan.
pub struct Step {
    /// Unless it needs a stub.
    pub target: Result<Target, StubPlace>,
    /// The one that it has now.
    pub stub: Option<StubRef>,
    /// The next link of its site.
    pub next: Option<PatchPointId>,
}

#[derive(Default)]
pub struct PatchPoints {
    all: Slab<PatchPointId, PatchPoint>,
    /// The first link of each site. If a site has an entry, that is its first link.
    firsts: Vec<Option<PatchPointId>>,
    /// Made with the first link.
    generator: Option<Box<Generator>>,
    attached: u64,
    patches: u64,
    table_patches: u64,
}

impl PatchPoints {
    #[inline]
    pub fn first(&self, site: SiteIndex) -> Option<PatchPointId> {
        *self.firsts.get(site.index())?
    }

    pub fn entry_of(&self, site: SiteIndex) -> Option<PatchPointId> {
        self.first(site).filter(|&first| self.all[first].way == PatchPointKind::Entry)
    }

    pub fn of(&self, site: SiteIndex) -> impl Iterator<Item = (PatchPointId, PatchPointView)> {
        self.all.list(self.first(site)).map(|id| (id, self.all[id].view()))
    }

    /// `None` if it has been removed.
    #[inline]
    pub fn get(&self, link: PatchPointId) -> Option<PatchPointView> {
        self.all.get(link).map(PatchPoint::view)
    }

    #[inline]
    pub fn generator(&mut self, family: &FamilyCode) -> &mut Generator {
        self.generator.get_or_insert_with(|| Box::new(Generator::new(family)))
    }

    /// Adds a link whose word is in the VM's branch that ends at `end`. That may hold anything until
    /// it is pointed.
    ///
    /// # Safety
    /// Until the link is detached, the branch stays mapped and readable, and nothing else writes it.
    /// It is in an arena, or else has a writer.
    pub unsafe fn add_in_place(
        &mut self,
        linker: &mut CodeHeap,
        family: &FamilyCode,
        site: SiteIndex,
        (way, end): (PatchPointKind, ExecAddr),
        writer: Option<CodeWriter>,
    ) -> Result<PatchPointId, Error> {
        let (generator, (_, origin)) = (self.generator(family), way.convention());
        let arena = linker.memory.in_reach(Some(end), |memory, arena| {
            linker.miss_entries.get_or_make(memory, family, generator, arena, origin)?;
            Some(arena)
        })?;
        let id = self.add(site, end, way, arena);
        self.all[id].writer = writer;
        Ok(id)
    }

    /// Adds a link whose word is in a thunk: for the VM's branch that ends at `end`, or an entry.
    pub fn add_thunk(
        &mut self,
        linker: &mut CodeHeap,
        family: &FamilyCode,
        site: SiteIndex,
        end: Option<ExecAddr>,
    ) -> Result<PatchPointId, Error> {
        let generator = self.generator(family);
        let (arena, thunk) = linker.memory.in_reach(end, |memory, arena| {
            Some((
                arena,
                linker.miss_entries.take_thunk(
                    memory,
                    family,
                    generator,
                    arena,
                    &linker.garbage,
                )?,
            ))
        })?;
        let origin = thunk + THUNK_ORIGIN as u64;
        let id = self.add(
            site,
            origin,
            end.map_or(PatchPointKind::Entry, |_| PatchPointKind::Thunked),
            arena,
        );
        let link = &mut self.all[id];
        link.goes = Goes::ToMissEntry;
        link.to_branch = end.map_or(0, |end| end.get().wrapping_sub(origin.get()) as i32);
        Ok(id)
    }

    /// Points the VM's `branch` at the link's thunk.
    ///
    /// # Safety
    /// The branch is as [`add_in_place`](Self::add_in_place) requires.
    pub unsafe fn lead_to_thunk(
        &mut self,
        family: &FamilyCode,
        id: PatchPointId,
        (branch, writer): (Branch, Option<&CodeWriter>),
        linker: impl LockLinker,
    ) {
        if let PatchPointView { branch_end: Some(end), thunk: Some(thunk), .. } =
            self.all[id].view()
        {
            self.patches += 1;
            self.all[id].writer = writer.cloned();
            // SAFETY: the caller's promise is the same.
            unsafe { store_patch(family, writer, end, word(branch, end, thunk), linker) };
        }
    }

    fn add(
        &mut self,
        site: SiteIndex,
        origin: ExecAddr,
        way: PatchPointKind,
        arena: ArenaId,
    ) -> PatchPointId {
        let id = self.all.insert(PatchPoint {
            origin,
            writer: None,
            site: Some(site),
            node: Node::ALONE,
            to_branch: 0,
            detail: 0,
            goes: Goes::Unknown,
            stripe: 0,
            way,
            arena,
        });
        if self.firsts.len() <= site.index() {
            self.firsts.resize(site.index() + 1, None);
        }
        let entry = self.entry_of(site);
        let first = &mut self.firsts[site.index()];
        self.all.push_front(first, id);
        if let Some(entry) = entry {
            self.all.unlist(first, entry);
            self.all.push_front(first, entry);
        }
        self.attached += 1;
        id
    }

    /// The edit that a barrier must cover before a pointer to the link's thunk is called.
    pub fn thunk_written(&self, linker: &CodeHeap, family: &FamilyCode, id: PatchPointId) -> Tick {
        linker.miss_entries.thunks_written(family.id, self.all[id].arena)
    }

    /// The link has been pointed at its miss entry, and its word is never written again.
    pub fn detach(&mut self, linker: &mut CodeHeap, family: &FamilyCode, id: PatchPointId) {
        let link = &mut self.all[id];
        let site = link.site.take().expect("a link that is attached");
        if let Some(thunk) = link.view().thunk {
            linker.miss_entries.retire_thunk(family.id, link.arena, thunk, &linker.garbage);
        }
        self.all.unlist(&mut self.firsts[site.index()], id);
        self.attached -= 1;
    }

    /// Forgets a detached link. Its writer's destructor is the VM's code, so must run under no lock.
    pub fn remove(&mut self, id: PatchPointId) -> Option<CodeWriter> {
        self.all.remove(id).writer
    }

    #[inline]
    pub fn step(&self, id: PatchPointId, plan: Plan<'_>) -> Step {
        let link = &self.all[id];
        let ((branch, origin), from) = (link.way.convention(), link.origin);
        let target = match plan.sole_callee() {
            Some(callee) if site::patch_for(branch, from.get(), callee).is_some() => {
                Ok(Target::Callee(ExecAddr::new(callee)))
            }
            _ if plan.always_misses() => Ok(Target::MissEntry),
            _ => Err(StubPlace {
                origin,
                from,
                arena: link.arena,
                may_use_prefix: link.way.is_in_place(),
            }),
        };
        Step { target, stub: link.stub(), next: link.node.next() }
    }

    /// Patches the word unless it goes there already. Returns the stub that it had, to be released.
    #[inline]
    pub fn point(
        &mut self,
        family: &FamilyCode,
        id: PatchPointId,
        target: Target,
        follows_table: bool,
        linker: impl LockLinker,
    ) -> Option<StubRef> {
        let link = &mut self.all[id];
        let (left, word_for) = (link.stub(), |to| word(link.way.convention().0, link.origin, to));
        let (word, state) = match target {
            Target::MissEntry => {
                (word_for(link.miss_entry(self.generator.as_deref())), (Goes::ToMissEntry, 0, 0))
            }
            Target::Stub(StubRef { stripe, id }, entry) => {
                (word_for(entry), (Goes::ToStub, stripe, id.index() as u32))
            }
            Target::Callee(callee) => (word_for(callee), (Goes::ToCallee, 0, word_for(callee))),
        };
        if state != (link.goes, link.stripe, link.detail) {
            (link.goes, link.stripe, link.detail) = state;
            *if follows_table { &mut self.table_patches } else { &mut self.patches } += 1;
            let writer = link.writer.as_ref().filter(|_| link.way.is_in_place());
            // SAFETY: the word is a thunk's, or `add_in_place` was promised it; and we have the link.
            unsafe { store_patch(family, writer, link.origin, word, linker) };
        }
        left
    }

    /// Follows stubs that have kept their place and changed their name. Returns the links to those
    /// that `rename` has no name for.
    pub fn rename_stubs(
        &mut self,
        mut rename: impl FnMut(&mut Generator, StubRef) -> Option<StubRef>,
    ) -> Vec<PatchPointId> {
        let mut stale = Vec::new();
        let Some(generator) = &mut self.generator else { return stale };
        self.all.for_each_mut(|id, link| match link.stub().map(|stub| rename(generator, stub)) {
            Some(Some(new)) => (link.stripe, link.detail) = (new.stripe, new.id.index() as u32),
            Some(None) => stale.push(id),
            None => {}
        });
        stale
    }

    pub fn destination(&self, id: PatchPointId) -> Destination {
        let link = &self.all[id];
        match (link.stub(), link.goes) {
            (Some(stub), _) => Destination::Stub(stub),
            (_, Goes::ToCallee) => {
                Destination::Callee(ExecAddr::new(site::target(link.detail, link.origin.get())))
            }
            _ => Destination::MissEntry(link.miss_entry(self.generator.as_deref())),
        }
    }

    pub fn reclaim(&mut self, linker: impl LockLinker) {
        self.all.shrink();
        if let Some(generator) = &mut self.generator {
            generator.reclaim(linker);
        }
    }

    /// Gives back the room of sites that have gone. It may go through all of the shard's sites, so it
    /// is for when their records have shrunk.
    pub fn trim_sites(&mut self) {
        trim(&mut self.firsts, Option::is_none);
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.links += self.attached;
        stats.patches += self.patches;
        stats.table_patches += self.table_patches;
    }
}

#[inline]
fn word(branch: Branch, end: ExecAddr, target: ExecAddr) -> u32 {
    site::patch_for(branch, end.get(), target.get()).expect("targets are chosen within reach")
}

/// # Safety
/// The branch that ends at `end` is mapped and readable, and no other thread writes it.
#[inline]
unsafe fn store_patch(
    family: &FamilyCode,
    writer: Option<&CodeWriter>,
    end: ExecAddr,
    word: u32,
    linker: impl LockLinker,
) {
    let at = end - 4;
    // SAFETY: the caller's promise is the same.
    unsafe {
        match writer {
            Some(writer) => linker().memory.patch_foreign(writer, at, word),
            None => family.arenas.containing(at).expect("a branch in our memory").patch(at, word),
        }
    }
}
