//! Giving a site ways in from machine code, and taking them away.

use std::ops::Range;

use crate::address::ExecAddr;
use crate::arch::Branch;
use crate::arch::host::site::{self, BRANCH_BYTES, THUNK_BYTES};
use crate::cache::SiteCell;
use crate::engine::EngineCore;
use crate::error::Error;
use crate::family::{Editor, FamilyCore, Relink};
use crate::id::{PatchPointId, ShardId, SiteIndex};
use crate::link::{
    Destination, PatchPointKind, PatchPointRef, PatchPointView, SlotView, StubView, Target,
};
use crate::memory::{Block, CodeWriter};
use crate::observe::Profile;

/// Whose memory a branch is in.
pub enum Home {
    Block(Block),
    Foreign(CodeWriter),
}

impl Home {
    pub(crate) fn writer(&self) -> Option<&CodeWriter> {
        if let Home::Foreign(writer) = self { Some(writer) } else { None }
    }

    /// Fails if the bytes go past a block's end.
    ///
    /// # Safety
    /// They start in the block, or else are readable. Nothing patches them meanwhile.
    pub(crate) unsafe fn read(
        &self,
        engine: &EngineCore,
        at: ExecAddr,
        bytes: &mut [u8],
    ) -> Option<()> {
        match self {
            Home::Block(block) => (at + bytes.len() as u64 <= block.range().end)
                .then(|| engine.arenas.get(block.arena).read(at, bytes))?,
            // SAFETY: the caller's promise is the same.
            Home::Foreign(_) => unsafe {
                bytes.as_mut_ptr().copy_from_nonoverlapping(at.as_ptr().cast(), bytes.len())
            },
        }
        Some(())
    }
}

/// The address of some code, and its bytes unless it is in the VM's memory.
pub type Bytes = (ExecAddr, Option<Vec<u8>>);

/// A link and the code behind it, for a dump.
pub struct Listing {
    pub link: PatchPointView,
    pub destination: Destination,
    pub stub: Option<StubView>,
    /// The VM's branch, the thunk and the stub, where there is one.
    pub code: [Option<Bytes>; 3],
}

impl FamilyCore {
    /// The branch at `address`, or the jump that follows a load of its origin there, with its end
    /// and the way that it could be patched in place.
    ///
    /// # Safety
    /// As for [`attach`](Self::attach), and the linker is locked.
    unsafe fn decode(
        &self,
        engine: &EngineCore,
        address: ExecAddr,
        home: &Home,
    ) -> Option<(Branch, ExecAddr, Option<PatchPointKind>)> {
        // SAFETY: each read is of an instruction that those before show to be part of the branch.
        let read = |at, bytes: &mut [u8]| unsafe { home.read(engine, at, bytes) };
        let mut bytes = [0; BRANCH_BYTES];
        (address.get() != 0 && site::is_aligned(address.get()))
            .then(|| read(address, &mut bytes))??;
        if let Some(branch) = site::decode(&bytes) {
            // A bare jump leaves nothing that names its site.
            let way = (branch == Branch::Call).then_some(PatchPointKind::Call);
            return Some((branch, address + BRANCH_BYTES as u64, way));
        }
        let expected = self.origin_load();
        let (mut found, jump) = (vec![0; expected.len()], address + expected.len() as u64);
        expected.starts_with(&bytes).then(|| read(address, &mut found))??;
        (found == expected).then(|| read(jump, &mut bytes))??;
        (site::decode(&bytes)? == Branch::Jump).then_some((
            Branch::Jump,
            jump + BRANCH_BYTES as u64,
            Some(PatchPointKind::Jump),
        ))
    }

    /// Takes over the branch at `address`.
    ///
    /// # Safety
    /// The branch starts in the block, or else is as `Site::attach_foreign` requires.
    pub unsafe fn attach(
        &self,
        engine: &EngineCore,
        site: &SiteCell,
        address: ExecAddr,
        home: &Home,
    ) -> Result<PatchPointRef, Error> {
        let shard = ShardId { family: self.id(), number: site.shard() };
        self.edit(engine, shard.number, |editor| {
            let mut linker = engine.linker.lock();
            linker.memory().usable()?;
            self.linkage.check_arguments()?;
            // SAFETY: the caller's promise is the same, and the lock keeps patches away.
            let (branch, end, way) = unsafe { self.decode(engine, address, home) }
                .ok_or(Error::NotACall { address: address.get() as usize })?;
            engine.check_unattached(&mut linker, address..end)?;
            let writer = home.writer();

            // An unaligned word could tear (rule `no-tearing`).
            let way = way.filter(|_| !engine.options.barriers || site::is_patchable(end.get()));
            let (links, family, in_place) = (&mut editor.shard.links, &self.linkage, way.is_some());
            let added = match way {
                // SAFETY: the caller's promise is the same.
                Some(way) => unsafe {
                    links.add_in_place(
                        &mut linker,
                        family,
                        site.slot(),
                        (way, end),
                        writer.cloned(),
                    )
                },
                None => links.add_thunk(&mut linker, family, site.slot(), Some(end)),
            };
            let link = added.map_err(|error| match error {
                Error::OutOfReach { .. } => Error::OutOfReach { address: address.get() as usize },
                other => other,
            })?;
            engine.origins(end).insert(
                end,
                PatchPointRef { shard, link },
                end - address > BRANCH_BYTES as u64,
            );
            if let Some(thunk) = links.get(link).filter(|_| !in_place) {
                engine.origins(thunk.origin).insert(
                    thunk.origin,
                    PatchPointRef { shard, link },
                    false,
                );
            }
            drop(linker);
            editor.reconcile(site.slot(), link, Relink::Replace);
            if !in_place {
                // SAFETY: the caller's promise is the same.
                unsafe {
                    editor
                        .shard
                        .links
                        .lead_to_thunk(family, link, (branch, writer), || engine.linker.lock())
                };
            }
            Ok(PatchPointRef { shard, link })
        })
    }

    /// The site's entry, ready to be called.
    pub fn entry(&self, engine: &EngineCore, site: &SiteCell) -> Result<ExecAddr, Error> {
        let (shard, site) = (ShardId { family: self.id(), number: site.shard() }, site.slot());
        let (thunk, written) = self.edit(engine, shard.number, |editor| {
            engine.patching()?;
            self.linkage.check_arguments()?;
            let link = match editor.shard.links.entry_of(site) {
                Some(link) => link,
                None => {
                    let mut linker = engine.linker.lock();
                    let link =
                        editor.shard.links.add_thunk(&mut linker, &self.linkage, site, None)?;
                    let origin = editor.link(link).origin;
                    engine.origins(origin).insert(origin, PatchPointRef { shard, link }, false);
                    drop(linker);
                    editor.reconcile(site, link, Relink::Replace);
                    link
                }
            };
            let written =
                editor.shard.links.thunk_written(&engine.linker.lock(), &self.linkage, link);
            Ok((editor.link(link).thunk.expect("an entry is a thunk"), written))
        })?;
        engine.settle(written)?;
        Ok(thunk)
    }

    /// Detaches the link if it is still attached, and forgets it.
    pub fn drop_link(&self, engine: &EngineCore, PatchPointRef { shard, link }: PatchPointRef) {
        let _writer = self.edit(engine, shard.number, |editor| editor.remove_link(link));
    }

    /// The VM has dropped its handle. The cell is not borrowed, since a reclaim may free it before this returns.
    pub fn drop_site(&self, engine: &EngineCore, shard: u8, slot: SiteIndex) {
        self.edit(engine, shard, |editor| {
            editor.shard.cache.drop_handle(slot);
            match editor.shard.links.entry_of(slot) {
                Some(entry) => (engine.backend().remove_entry)(editor, entry),
                None => editor.free_site_if_unused(slot),
            }
        });
    }

    /// The site's selector, its profile, its links and its slots, at one moment.
    pub fn describe(
        &self,
        engine: &EngineCore,
        site: &SiteCell,
    ) -> (u64, Profile, Vec<Listing>, Vec<(SlotView, Bytes)>) {
        let shard = self.shard(site.shard()).lock();
        let read = |range: Range<ExecAddr>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let was_read =
                engine.arenas.containing(range.start).map(|it| it.read(range.start, &mut bytes));
            (range.start, was_read.and(Some(bytes)))
        };
        let list = |(id, link): (PatchPointId, PatchPointView)| {
            let destination = shard.links.destination(id);
            let branch = link.branch_end.map(|end| end - BRANCH_BYTES as u64..end);
            let thunk = link.thunk.map(|start| start..start + THUNK_BYTES as u64);
            let stub = match destination {
                Destination::Stub(stub) => Some(engine.stubs(stub.stripe).view(stub.id)),
                Destination::MissEntry(_) | Destination::Callee(_) => None,
            };
            let code =
                [branch, thunk, stub.as_ref().map(|stub| stub.code.range())].map(|it| it.map(read));
            Listing { link, destination, stub, code }
        };
        let list_slot = |id| {
            let slot = shard.slots.view(id);
            let code = read(slot.range.clone());
            (slot, code)
        };
        let site = site.slot();
        (
            shard.cache.miss_site(site).selector,
            shard.cache.profile(site, 0),
            shard.links.of(site).map(list).collect(),
            shard.slots.of(site).map(list_slot).collect(),
        )
    }
}

impl EngineCore {
    /// Detaches the calls and gates in a block of the VM's, and retires it.
    pub fn drop_code(&self, block: Block) {
        for (Range { end, .. }, PatchPointRef { shard, link }) in self.attached_in(block.range()) {
            let Some(family) = self.find_family_with(shard) else { continue };
            family.edit(self, shard.number, |editor| {
                // Its attachment may have been dropped meanwhile, and its id used again.
                if editor.shard.links.get(link).is_some_and(|link| link.branch_end == Some(end)) {
                    editor.detach(link);
                }
            });
        }
        self.drop_gates_in(block.range());
        self.linker.lock().retire_code(block);
    }
}

impl Editor<'_> {
    fn link(&self, link: PatchPointId) -> PatchPointView {
        self.shard.links.get(link).expect("a link that has not been removed")
    }

    /// Makes the last write to the link's word, which sends later calls to the resolver. Only then
    /// is its address free for other uses.
    fn detach(&mut self, link: PatchPointId) {
        let PatchPointView { site: Some(site), origin, branch_end, .. } = self.link(link) else {
            return;
        };
        self.point(link, Target::MissEntry, false);
        let (engine, mut linker) = (self.engine, self.engine.linker.lock());
        self.shard.links.detach(&mut linker, &self.family.linkage, link);
        let now = engine.garbage.clock.note_edit();
        let miss_site = self.shard.cache.miss_site(site);
        engine.origins(origin).detach(self.family.id(), origin, miss_site, now, &engine.garbage);
        if let Some(end) = branch_end.filter(|&end| end != origin) {
            engine.origins(end).remove(end);
        }
        drop(linker);
        self.free_site_if_unused(site);
    }

    pub fn remove_link(&mut self, link: PatchPointId) -> Option<CodeWriter> {
        self.detach(link);
        self.shard.links.remove(link)
    }
}
