//! A call site, as the VM holds it.
//!
//! The handle points to the site's *cell*, from which a lookup reads its cases with no lock. The
//! rest of the site is in its shard. There are three ways into a site: `site/lookup.rs` has
//! lookups, this file has the entry, and `jit/attachment.rs` has attached calls.
//!
//! Inside the engine, these types name a site or hold a part of it:
//!
//! | type | what it is |
//! |---|---|
//! | `SiteIndex` | its place in its shard, which a later site may take |
//! | `SiteId` | its public name, which never repeats |
//! | `SiteRef` | its shard, index and id, to find it again after a lock was let go |
//! | `SiteCell` | the pointer to its cases, which is read with no lock |
//! | `SiteRecord` | the rest of what it knows, under the shard's lock |
//! | `SiteRules` | what the VM chose for it: its selector, limit and route |
//! | `MissSite` | a copy of what a resolver may ask about it |

mod dump;
mod lookup;

pub use lookup::{given_one_word, hit_or};

use std::fmt;
use std::ptr::NonNull;

use crate::address::CodePtr;
use crate::cache::{Input, SiteCell, SiteSpec};
use crate::describe::SiteOptions;
use crate::engine::After;
use crate::error::Error;
use crate::family::{Family, Shard};
use crate::id::SiteId;
use crate::invalidate::Report;
use crate::link::Relink;
use crate::observe::Profile;
use crate::sync::Locked;

/// A call site: the cases and profile that its [attachments](Self::attach), its
/// [entry](Self::entry) and its [lookups](Self::lookup) share.
///
/// It is one pointer, for an interpreter to keep in an instruction. Dropping it ends its entry. Its
/// attachments and slots go on working until they are dropped too.
#[repr(transparent)]
pub struct Site {
    /// The site's [`Family`] is kept in the cell, for as long as this `Site` lasts.
    cell: NonNull<SiteCell>,
}

// SAFETY: the cell is made of atomics and constants, and the family in it keeps it alive.
unsafe impl Send for Site {}
// SAFETY: as for `Send`.
unsafe impl Sync for Site {}

const _: () = assert!(size_of::<Family>() == size_of::<*mut ()>());

impl Site {
    pub(crate) fn new(family: &Family, selector: u64, options: &SiteOptions) -> Site {
        let mut made = None;
        let specs = [options.spec(selector)];
        family.core().create_sites(family.engine_core(), &specs, |cell| made = Some(cell));
        // SAFETY: the site has just been made.
        unsafe { Site::with_cell(family, made.expect("a site for each spec")) }
    }

    pub(crate) fn several(family: &Family, specs: &[SiteSpec]) -> Vec<Site> {
        let mut cells = Vec::with_capacity(specs.len());
        family.core().create_sites(family.engine_core(), specs, |cell| cells.push(cell));
        // SAFETY: each site has just been made.
        cells.into_iter().map(|cell| unsafe { Site::with_cell(family, cell) }).collect()
    }

    /// # Safety
    /// `cell` is that of a site of `family` that has had no handle yet.
    unsafe fn with_cell(family: &Family, cell: NonNull<SiteCell>) -> Site {
        // SAFETY: the cell is alive, and its `family` field is the new handle's alone.
        unsafe { cell.as_ref().family.as_ptr().cast::<Family>().write(family.clone()) };
        Site { cell }
    }

    /// The address that a peek starts from, for generated code: the manual's page on interpreters
    /// has the layout. It is the same for as long as the site lasts.
    #[inline]
    pub fn as_ptr(&self) -> *const () {
        self.cell.as_ptr().cast()
    }

    /// Takes back a site that was [forgotten](std::mem::forget), as a binding for another language
    /// does.
    ///
    /// # Safety
    /// `pointer` is from [`as_ptr`](Self::as_ptr). Of all the handles to that site, at most one is
    /// dropped, and none is used afterwards.
    #[inline]
    pub unsafe fn from_ptr(pointer: *const ()) -> Site {
        // SAFETY: a site's pointer is not null.
        Site { cell: unsafe { NonNull::new_unchecked(pointer.cast_mut()) }.cast() }
    }

    #[inline]
    pub(crate) fn cell(&self) -> &SiteCell {
        // SAFETY: cells never move, and last as long as their site, which this handle keeps alive.
        unsafe { self.cell.as_ref() }
    }

    pub(crate) fn lock_shard(&self) -> Locked<'_, Shard> {
        self.family().core().lock_shard(self.cell().shard())
    }

    /// The name by which misses, events and reports know the site.
    pub fn id(&self) -> SiteId {
        self.cell().id()
    }

    /// The family that made the site.
    #[inline]
    pub fn family(&self) -> &Family {
        // SAFETY: `with_cell` put it there, and only `drop` takes it out.
        unsafe { &*self.cell().family.as_ptr().cast() }
    }

    /// A function pointer that dispatches through the site, the same each time. It can be
    /// [cast](CodePtr::cast) to the signature of the site's callees, and lasts as long as `self`.
    ///
    /// It fails if the engine is not [patching](crate::Engine::patching) or its budget is full.
    pub fn entry(&self) -> Result<CodePtr, Error> {
        let family = self.family().core();
        let code = family.linker().machine_code()?;
        let site = self.cell().index();
        let mut shard = self.lock_shard();
        code.check_usable()?;
        family.code().check_arguments()?;
        family.check_resolver()?;
        let entry = match shard.code.patch_points.entry_of(site) {
            Some(entry) => entry,
            None => {
                let entry = code.add_entry(&mut shard.code, site)?;
                shard.relink(family, site, Relink::Start(entry));
                entry
            }
        };
        let thunk = shard.code.patch_points[entry].thunk().expect("an entry is in a thunk");
        let written = code.entry_written(&shard.code, entry);
        drop(shard);
        family.shared().settle(written)?;
        Ok(CodePtr(thunk.get()))
    }

    /// What the site has seen so far.
    ///
    /// An invalidation of any of these cases will [report](Report::sites) the site, even if that has
    /// [forgotten](crate::FamilyBuilder::recovery) the case by then.
    pub fn profile(&self) -> Profile {
        let mut shard = self.lock_shard();
        shard.cache.note_shown_profile(self.cell().index());
        shard.cache.profile(self.cell().index(), self.family().core().invalidations())
    }

    /// Starts or pauses counting calls by receiver, for the [profile](Self::profile).
    ///
    /// A counting site has a stub of its own, which computes the key even if the site is bound.
    /// It has no trials by which to [recover](crate::FamilyBuilder::recovery), but if it is bound or
    /// megamorphic, a common receiver may replace its rarest case. When off, counting costs
    /// nothing, and the counts so far are kept.
    pub fn set_counting(&self, on: bool) {
        let family = self.family().core();
        let event = self.lock_shard().change(family, self.cell().index(), Input::SetCounting(on));
        family.shared().notify(event.as_slice());
        family.tidy_if_due(After::Edit);
    }

    /// Puts the site's guards in order of their counts. A megamorphic site gets a guard in front of
    /// its table for each case that had a quarter of its calls. With no counts, or with more
    /// unreclaimed garbage than the [budget](crate::EngineBuilder::budget) allows, it does nothing.
    pub fn reorder(&self) {
        let family = self.family().core();
        // Each new order leaves a case set behind as garbage.
        if family.shared().garbage.is_over_limit() {
            return;
        }
        let site = self.cell().index();
        let mut shard = self.lock_shard();
        let Some(counts) = shard.cache.call_counts(site) else { return };
        let event = shard.change(family, site, Input::Reorder(&counts));
        drop(shard);
        family.shared().notify(event.as_slice());
        family.tidy_if_due(After::Edit);
    }

    /// Makes the site unlinked again, with no counts. It completes as [`Family::invalidate`] does,
    /// but leaves the family's hashed table alone.
    pub fn reset(&self) -> Result<Report, Error> {
        let mut batch = self.family().engine().batch();
        batch.reset(self)?;
        batch.finish()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // SAFETY: the family is taken out once, and before another site can have the cell.
        let handle = unsafe { std::ptr::read(self.family()) };
        let family = handle.core();
        // The cell is not used after this, since it may be freed with the site.
        let site = self.cell().index();
        let mut shard = family.lock_shard(self.cell().shard());
        if let Some(entry) = shard.code.patch_points.entry_of(site) {
            shard.detach(family, entry);
            let _no_writer = shard.code.patch_points.remove(entry);
        }
        shard.cache.drop_handle(site);
        shard.free_site_if_unused(family, site);
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Site").field(&self.id()).finish()
    }
}
