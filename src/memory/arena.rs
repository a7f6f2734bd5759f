//! What is known of code memory with no lock: where the arenas are, and whose code is in them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::granules::Granules;
use super::scope::WriteScope;
use crate::address::ExecAddr;
use crate::arch::host::site::REACH;
use crate::error::Error;
use crate::id::ArenaId;
use crate::os::{CodeMapping, Mapping};
use crate::sync::Garbage;

pub const MAX_ARENAS: usize = 256;

pub struct Arena {
    id: ArenaId,
    range: Range<ExecAddr>,
    mapping: Mapping,
    garbage: Arc<Garbage>,
    pub(super) granules: Granules,
}

impl Arena {
    pub(super) fn new(id: ArenaId, mapping: Mapping, garbage: Arc<Garbage>) -> Arena {
        let range = mapping.range();
        Arena { id, granules: Granules::new(range.clone()), range, mapping, garbage }
    }

    pub fn id(&self) -> ArenaId {
        self.id
    }

    /// The bytes of address space that it takes in one view.
    pub(super) fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether a branch at `from` can go anywhere in it.
    #[inline]
    pub fn is_in_reach(&self, from: ExecAddr) -> bool {
        from.distance(self.range.start).max(from.distance(self.range.end)) <= REACH
    }

    pub fn read(&self, at: ExecAddr, bytes: &mut [u8]) {
        self.mapping.read(at, bytes);
    }

    /// Gets from the system all that `pages` need before they can hold code.
    pub(super) fn prepare(&self, pages: Range<ExecAddr>) -> Result<(), Error> {
        self.mapping.prepare_up_to(pages.end)?;
        self.granules.cover(pages)
    }

    /// # Safety
    /// No other thread reads or writes the range while the scope lasts. It may be running.
    #[inline]
    pub(super) unsafe fn edit(&self, range: Range<ExecAddr>) -> WriteScope<'_> {
        // SAFETY: the caller's promise is the same.
        unsafe { WriteScope::new(&self.mapping, range, &self.garbage.clock) }
    }

    /// The second half of rule `flush-before-patch`: store a branch's word, then flush it.
    ///
    /// # Safety
    /// The word is a branch's, and no other thread writes it meanwhile.
    #[inline]
    pub unsafe fn patch(&self, at: ExecAddr, word: u32) {
        // SAFETY: the store is atomic, as all reads are, and the caller vouches for the rest.
        unsafe { self.edit(at..at + 4) }.store_patch(word);
    }

    /// For giving pages back, and for the OS to carry across a fork.
    pub(super) fn mapping(&self) -> &Mapping {
        &self.mapping
    }
}

/// Arenas are only ever added, so a signal handler can read this.
pub struct Arenas([OnceLock<Box<Arena>>; MAX_ARENAS]);

impl Arenas {
    pub(super) fn new() -> Arenas {
        Arenas([const { OnceLock::new() }; MAX_ARENAS])
    }

    pub(super) fn add(&self, arena: Arena) {
        self.0[usize::from(arena.id.0)].get_or_init(|| Box::new(arena));
    }

    #[inline]
    pub fn get(&self, id: ArenaId) -> &Arena {
        self.0[usize::from(id.0)].get().expect("an arena that was mapped")
    }

    #[inline]
    pub fn containing(&self, address: ExecAddr) -> Option<&Arena> {
        let mut all = self.0.iter().map_while(OnceLock::get);
        all.find(|arena| arena.range.contains(&address)).map(|arena| &**arena)
    }

    pub fn is_stub(&self, address: ExecAddr) -> bool {
        self.containing(address).is_some_and(|arena| arena.granules.is_generated(address))
    }
}
