//! A call site: one record, and its way in by entry.

mod dump;
mod lookup;

pub use lookup::hit_or;

use std::fmt;
use std::ptr::NonNull;

use crate::address::CodePtr;
use crate::cache::SiteCell;
use crate::describe::SiteOptions;
use crate::error::Error;
use crate::family::Family;
use crate::id::SiteId;
use crate::invalidate::Report;
use crate::observe::Profile;

/// A call site: the cases and profile that its [attachments](Self::attach), its
/// [entry](Self::entry) and its [lookups](Self::lookup) share.
///
/// It is one pointer, for an interpreter to keep in an instruction. Dropping it ends its entry. Its
/// attachments and slots go on working until they are dropped too.
#[repr(transparent)]
pub struct Site {
    /// While the site has this handle, the cell's `handle` word holds its [`Family`].
    cell: NonNull<SiteCell>,
}

// SAFETY: the cell is made of atomics and constants, and the family in it keeps it alive.
unsafe impl Send for Site {}
// SAFETY: as for `Send`.
unsafe impl Sync for Site {}

const _: () = assert!(size_of::<Family>() == size_of::<*mut ()>());

impl Site {
    pub(crate) fn new(family: &Family, selector: u64, options: &SiteOptions) -> Site {
        let cell = family.core().create_site(family.engine_core(), &options.spec(selector));
        // SAFETY: the cell is alive, and its word is the new handle's alone.
        unsafe { cell.as_ref().handle.as_ptr().cast::<Family>().write(family.clone()) };
        Site { cell }
    }

    /// The address that a peek starts from, for generated code: the manual's page on interpreters
    /// has the layout. It is the same for as long as the site lasts.
    #[inline]
    pub fn as_ptr(&self) -> *const () {
        self.cell.as_ptr().cast()
    }

    /// Takes back a site that was [forgotten](std::mem::forget), as a binding for another language does.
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

    /// The name by which misses, events and reports know the site.
    pub fn id(&self) -> SiteId {
        self.cell().id()
    }

    /// The family that made the site.
    #[inline]
    pub fn family(&self) -> &Family {
        // SAFETY: `new` put it there, and only `drop` takes it out.
        unsafe { &*self.cell().handle.as_ptr().cast() }
    }

    /// A function pointer that dispatches through the site, the same each time. It can be
    /// [cast](CodePtr::cast) to the signature of the site's callees, and lasts as long as `self`.
    ///
    /// It fails if the engine is not [patching](crate::Engine::patching) or its budget is full.
    pub fn entry(&self) -> Result<CodePtr, Error> {
        Ok(CodePtr(self.family().core().entry(self.family().engine_core(), self.cell())?.get()))
    }

    /// What the site has seen so far.
    pub fn profile(&self) -> Profile {
        self.family().core().profile(self.cell())
    }

    /// Starts or pauses counting calls by receiver, for the [profile](Self::profile).
    ///
    /// A counting site has a stub of its own, which computes the key even if the site is bound.
    /// When off it costs nothing, and the counts so far are kept.
    pub fn set_counting(&self, on: bool) {
        self.family().core().set_counting(self.family().engine_core(), self.cell(), on);
    }

    /// Puts the site's guards in order of their counts. A megamorphic site gets a guard in front
    /// of its table for each case that had a quarter of its calls. With no counts, or with
    /// unreclaimed memory over the [budget](crate::EngineBuilder::budget), it does nothing.
    pub fn reorder(&self) {
        self.family().core().reorder(self.family().engine_core(), self.cell());
    }

    /// Makes the site unlinked again, with no counts. Only this brings back a megamorphic one.
    /// It completes as [`Family::invalidate`] does, but leaves the family's hashed table alone.
    pub fn reset(&self) -> Result<Report, Error> {
        self.family().in_batch(|batch| batch.reset(self))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // SAFETY: it is taken out once, and before another site can have the cell.
        let family = unsafe { std::ptr::read(self.family()) };
        family.core().drop_site(family.engine_core(), self.cell().shard(), self.cell().slot());
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Site").field(&self.id()).finish()
    }
}
