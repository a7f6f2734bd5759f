//! A site's *cell*: the part of it that the VM's handle points to, and that is read with no lock.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::case_set::CaseSet;
use super::view::View;
use crate::id::{Id, SiteId, SiteIndex};
use crate::os::{Host, Os};
use crate::sync::{AtomicPtr, Ordering};
use crate::util::shrink::trim;

/// A family's sites are divided among this many shards.
pub const SHARDS: usize = if Host::IS_MODEL { 2 } else { 8 };
const CELLS_PER_CHUNK: usize = if Host::IS_MODEL { 2 } else { 64 };

/// A site's pointer to its cases, and what finds the rest of the site. A cell never moves, and
/// lasts at least as long as its site.
#[repr(C)]
pub struct SiteCell {
    /// The view of the site's case set. It comes first, where the C header looks for it.
    view: AtomicPtr<()>,
    /// Room for the `Family` of the site's handle, so that the handle itself can be one pointer.
    pub family: std::sync::atomic::AtomicPtr<()>,
    /// The site's [`SiteId`], or zero while the cell has no site. It includes the number of the
    /// shard.
    id: AtomicU64,
    index: SiteIndex,
    /// The number of misses that the site's profile reports. It leaves out those of a megamorphic
    /// site. Only the holder of the shard's lock uses this. It is here because it fills what would
    /// otherwise be padding.
    misses: AtomicU32,
}

impl SiteCell {
    #[inline]
    pub fn id(&self) -> SiteId {
        SiteId(self.id.load(Ordering::Relaxed))
    }

    /// The number of the site's shard.
    #[inline]
    pub fn shard(&self) -> u8 {
        (self.id().0 % SHARDS as u64) as u8
    }

    /// The site's place in its shard.
    #[inline]
    pub fn index(&self) -> SiteIndex {
        self.index
    }

    /// The site's view now. It stays allocated until the end of the peek or lookup that loads it,
    /// which a grace period waits for (rule `lock-free-lookups`).
    #[inline(always)]
    pub fn view(&self) -> View {
        // SAFETY: only views are stored here, and none is null.
        View(unsafe { NonNull::new_unchecked(self.view.load(Ordering::Acquire)) }.cast())
    }

    /// Whether `cases` is what lookups read. Only the holder of the shard's lock may ask.
    #[inline]
    pub(super) fn shows(&self, cases: &CaseSet) -> bool {
        self.view.load(Ordering::Relaxed) == cases.view().0.as_ptr().cast()
    }

    /// Makes `cases` what lookups read from now on.
    #[inline]
    pub(super) fn publish(&self, cases: &CaseSet) {
        self.view.store(cases.view().0.as_ptr().cast(), Ordering::Release);
    }

    pub(super) fn misses(&self) -> u32 {
        self.misses.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn count_miss(&self) {
        self.misses.store(self.misses().saturating_add(1), Ordering::Relaxed);
    }

    /// Gives the cell to a new site. `serial` is the engine's count of sites, from 1.
    pub(super) fn occupy(&self, serial: u64, shard: u8) {
        self.id.store(serial * SHARDS as u64 + u64::from(shard), Ordering::Relaxed);
    }

    pub(super) fn vacate(&self) {
        self.misses.store(0, Ordering::Relaxed);
        self.id.store(0, Ordering::Relaxed);
    }
}

/// One shard's cells, in chunks, by the index of their site. A chunk is an `Arc` and not a `Box`,
/// which would claim to be the only pointer to cells that handles also point to.
#[derive(Default)]
pub struct SiteCells(Vec<Option<Arc<[SiteCell]>>>);

impl SiteCells {
    /// The cell of a live site.
    #[inline]
    pub fn get(&self, site: SiteIndex) -> &SiteCell {
        self.find(site).expect("a live site's cell")
    }

    /// `None` if the chunk has been freed, which shows that there is no such site.
    #[inline]
    pub fn find(&self, site: SiteIndex) -> Option<&SiteCell> {
        let chunk = self.0.get(site.index() / CELLS_PER_CHUNK)?.as_ref()?;
        chunk.get(site.index() % CELLS_PER_CHUNK)
    }

    /// The cell for a new site. Every vacant cell has the view of `unlinked`.
    pub fn get_or_make(&mut self, site: SiteIndex, unlinked: &CaseSet) -> &SiteCell {
        if self.find(site).is_none() {
            let number = site.index() / CELLS_PER_CHUNK;
            let vacant_cell = |offset| SiteCell {
                view: AtomicPtr::new(unlinked.view().0.as_ptr().cast()),
                family: Default::default(),
                id: AtomicU64::new(0),
                index: SiteIndex::at(number * CELLS_PER_CHUNK + offset),
                misses: AtomicU32::new(0),
            };
            if self.0.len() <= number {
                self.0.resize(number + 1, None);
            }
            self.0[number] = Some((0..CELLS_PER_CHUNK).map(vacant_cell).collect());
        }
        self.get(site)
    }

    /// Frees the chunks that have no site, and so no handle that points to them.
    pub fn shrink(&mut self) {
        for chunk in &mut self.0 {
            chunk.take_if(|cells| cells.iter().all(|cell| cell.id().0 == 0));
        }
        trim(&mut self.0, Option::is_none);
    }
}
