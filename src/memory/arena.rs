//! What any thread may know of code memory with no lock: where the arenas are, and which of their
//! bytes are generated code.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::granules::Granules;
use super::prefixes::{self, BlockPrefix};
use super::scope::WriteScope;
use crate::address::ExecAddr;
use crate::arch::host::site::REACH;
use crate::id::ArenaId;
use crate::os::{CodeMapping, Mapping};
use crate::sync::Garbage;

/// The most arenas that an engine can have, which is as many as an [`ArenaId`] can name.
pub const MAX_ARENAS: usize = 256;

/// One mapping of code memory. It stays mapped for as long as its engine exists.
///
/// What is free in it is kept apart, in an [`ArenaSpace`](super::arena_space::ArenaSpace), since
/// that needs the code heap's lock.
pub struct Arena {
    id: ArenaId,
    /// The addresses at which its code runs.
    range: Range<ExecAddr>,
    pub(super) mapping: Mapping,
    pub(super) granules: Granules,
    /// The owner of the engine's clock, on which each write scope notes its edit.
    pub(super) garbage: Arc<Garbage>,
}

impl Arena {
    pub(super) fn new(id: ArenaId, mapping: Mapping, garbage: Arc<Garbage>) -> Arena {
        let range = mapping.range();
        Arena { id, granules: Granules::new(range.clone()), range, mapping, garbage }
    }

    pub fn id(&self) -> ArenaId {
        self.id
    }

    pub(super) fn range(&self) -> Range<ExecAddr> {
        self.range.clone()
    }

    /// The bytes of address space that the arena takes in one view.
    pub(super) fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether a branch at `from` can go anywhere in the arena.
    #[inline]
    pub fn is_in_reach(&self, from: ExecAddr) -> bool {
        from.distance(self.range.start).max(from.distance(self.range.end)) <= REACH
    }

    /// Copies the code at `at` into `bytes`.
    pub fn read(&self, at: ExecAddr, bytes: &mut [u8]) {
        self.mapping.read(at, bytes);
    }

    /// Stores a patch and flushes it, which is the second half of rule `flush-before-patch`.
    ///
    /// # Safety
    /// The four bytes at `at` belong to a patch point, and no other thread writes them
    /// meanwhile.
    #[inline]
    pub unsafe fn patch(&self, at: ExecAddr, patch: u32) {
        // SAFETY: no other thread writes the bytes. One may read them, but its reads are atomic,
        // and so is this store.
        let mut scope = unsafe { WriteScope::new(self, at..at + 4) };
        scope.store_patch(patch);
    }

    /// Records that `code` is a generated routine, for [`Arenas::is_stub`]. It must start a
    /// granule, and the caller must own it (rule `granule-bytes`).
    #[inline]
    pub fn mark_generated(&self, code: Range<ExecAddr>) {
        self.granules.mark(code);
    }

    /// The prefix in front of `callee`, if one of the VM's blocks starts there, or did and left a
    /// guard.
    #[inline]
    pub fn prefix_of(&self, callee: ExecAddr) -> Option<BlockPrefix<'_>> {
        BlockPrefix::find(&self.granules, callee)
    }
}

/// An engine's arenas, by their ids. Arenas are only ever added, so a signal handler can read this.
pub struct Arenas([OnceLock<Arc<Arena>>; MAX_ARENAS]);

impl Arenas {
    pub(super) fn new() -> Arenas {
        Arenas([const { OnceLock::new() }; MAX_ARENAS])
    }

    /// Adds an arena, which must have the next id.
    pub(super) fn add(&self, arena: Arc<Arena>) {
        self.0[usize::from(arena.id.0)].get_or_init(|| arena);
    }

    #[inline]
    pub fn get(&self, id: ArenaId) -> &Arena {
        self.0[usize::from(id.0)].get().expect("an arena that was mapped")
    }

    /// The arena that has `address`, if any does.
    #[inline]
    pub fn containing(&self, address: ExecAddr) -> Option<&Arena> {
        let mut all = self.0.iter().map_while(OnceLock::get);
        all.find(|arena| arena.range.contains(&address)).map(Arc::as_ref)
    }

    /// Whether `address` is in generated code: a routine, or a guard in a prefix.
    pub fn is_stub(&self, address: ExecAddr) -> bool {
        let Some(Arena { granules, .. }) = self.containing(address) else { return false };
        granules.is_in_routine(address) || prefixes::is_in_guard(granules, address)
    }
}
