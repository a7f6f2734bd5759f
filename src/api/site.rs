//! A call site: one record, and its ways in by entry and by lookup.

use std::fmt;
use std::ptr::NonNull;

use crate::cache::{Cell, HostMemory};
use crate::runtime::{Call, Question};
use crate::stubs::eval::{self, Keyed};
use crate::stubs::key::Keys;
use crate::{Action, Answer, CodePtr, Error, Family, Miss, Profile, Report, SiteId, SiteOptions};

/// A call site: the cases and profile that its [attachments](Self::attach), its
/// [entry](Self::entry) and its [lookups](Self::lookup) share.
///
/// Dropping it ends its entry. Its attachments and slots go on working until they are dropped too.
pub struct Site {
    family: Family,
    cell: NonNull<Cell>,
}

// SAFETY: the cell is made of atomics and a constant, and `family` keeps it alive.
unsafe impl Send for Site {}
// SAFETY: as for `Send`.
unsafe impl Sync for Site {}

impl Site {
    pub(super) fn new(family: &Family, selector: u64, options: &SiteOptions) -> Site {
        let cell = family.core().create_site(family.engine_core(), &options.spec(selector));
        Site { family: family.clone(), cell }
    }

    #[inline]
    pub(super) fn cell(&self) -> &Cell {
        // SAFETY: cells never move, and last as long as the engine, which `family` keeps alive.
        unsafe { self.cell.as_ref() }
    }

    /// The name by which misses, events and reports know the site.
    pub fn id(&self) -> SiteId {
        self.cell().id()
    }

    /// The family that made the site.
    pub fn family(&self) -> &Family {
        &self.family
    }

    /// A function pointer that dispatches through the site, the same each time. It can be
    /// [cast](CodePtr::cast) to the signature of the site's callees, and lasts as long as `self`.
    ///
    /// It fails if the engine is not [patching](crate::Engine::patching) or its budget is full.
    pub fn entry(&self) -> Result<CodePtr, Error> {
        Ok(CodePtr(self.family.core().entry(self.family.engine_core(), self.cell())?.get()))
    }

    /// The action for a receiver with `key`, as data. A hit takes no lock. A miss asks the
    /// resolver, and links the site as a call would.
    #[inline]
    pub fn lookup(&self, key: u64) -> Action {
        self.lookup_or(key.into(), self.own_resolver())
    }

    /// As [`lookup`](Self::lookup), for a guard of two words.
    #[inline]
    pub fn lookup2(&self, key: u64, second_key: u64) -> Action {
        self.lookup_or(self.family.core().keys(key, second_key), self.own_resolver())
    }

    /// As [`lookup`](Self::lookup), with `resolver` standing in for the family's own. It can
    /// borrow the interpreter's state.
    #[inline]
    pub fn lookup_with<A: Into<Answer>>(
        &self,
        key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup_or(key.into(), self.stand_in(resolver))
    }

    /// As [`lookup_with`](Self::lookup_with), for a guard of two words.
    #[inline]
    pub fn lookup2_with<A: Into<Answer>>(
        &self,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup_or(self.family.core().keys(key, second_key), self.stand_in(resolver))
    }

    /// Does what the site's stub would do for `receiver`, up to the action: it computes the key,
    /// and reads the VM's vtables and itables, which [`lookup`](Self::lookup) never does.
    ///
    /// # Safety
    /// `receiver` is as the family's [`Key`](crate::Key) and [`Tables`](crate::Tables) describe.
    #[inline]
    pub unsafe fn dispatch(&self, receiver: u64) -> Action {
        // SAFETY: the caller vouches for the loads of the key and of the tables.
        unsafe { self.evaluate(self.key_of(receiver), self.own_resolver()) }
    }

    /// As [`dispatch`](Self::dispatch), for a guard of two words. `other` is the argument that the
    /// second comes from.
    ///
    /// # Safety
    /// As for `dispatch`, and `other` is as the family's second key describes.
    #[inline]
    pub unsafe fn dispatch2(&self, receiver: u64, other: u64) -> Action {
        // SAFETY: the caller vouches for the loads of both keys and of the tables.
        unsafe {
            let mut keyed = self.key_of(receiver);
            keyed.key.second = self.family.second_key_of(other);
            self.evaluate(keyed, self.own_resolver())
        }
    }

    /// # Safety
    /// `receiver` is as the family's key describes.
    #[inline(always)]
    unsafe fn key_of(&self, receiver: u64) -> Keyed {
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::key(&self.family.core().layout().key, receiver, &unsafe { HostMemory::new() })
    }

    #[inline(always)]
    fn own_resolver(&self) -> impl FnOnce(&Question, Call<'_>) -> Answer {
        |question, call| self.family.core().resolver()(self.family.core(), question, call)
    }

    #[inline(always)]
    fn stand_in<A: Into<Answer>>(
        &self,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> impl FnOnce(&Question, Call<'_>) -> Answer {
        |question, call| resolver(&mut Miss::new(self.family.core(), question, call)).into()
    }

    #[inline(always)]
    fn lookup_or(&self, key: Keys, resolver: impl FnOnce(&Question, Call<'_>) -> Answer) -> Action {
        // SAFETY: a key with no class leads to no load from the VM's memory.
        unsafe { self.evaluate(Keyed { key, has_class: false }, resolver) }
    }

    /// # Safety
    /// If `receiver` has a class, its tables are as the family describes.
    #[inline(always)]
    unsafe fn evaluate(
        &self,
        receiver: Keyed,
        resolver: impl FnOnce(&Question, Call<'_>) -> Answer,
    ) -> Action {
        let family = &self.family;
        // SAFETY: this is a lookup, during which `reclaim` may not free the cases, their table or
        // their counters; they are not used once the resolver has been called.
        let hit = unsafe {
            let (set, memory) = (self.cell().cases(), HostMemory::new());
            let cases = set.cases();
            if let Some(exit) = eval::guarded(cases.plan().guards, receiver.key, &memory) {
                return Action(exit);
            }
            let table = cases.table().and_then(|table| memory.generation(table));
            let tables = table.map_or(&[][..], std::slice::from_ref);
            eval::unguarded(family.core().layout(), cases.plan(), tables, receiver, &memory)
        };
        Action(hit.unwrap_or_else(|| {
            family.core().lookup_missed(family.engine_core(), self.cell(), receiver.key, resolver)
        }))
    }

    /// What the site has seen so far.
    pub fn profile(&self) -> Profile {
        self.family.core().profile(self.cell())
    }

    /// Starts or pauses counting calls by receiver, for the [profile](Self::profile).
    ///
    /// A counting site has a stub of its own, which computes the key even if the site is bound.
    /// When off it costs nothing, and the counts so far are kept.
    pub fn set_counting(&self, on: bool) {
        self.family.core().set_counting(self.family.engine_core(), self.cell(), on);
    }

    /// Puts the site's guards in order of their counts. A megamorphic site gets a guard in front
    /// of its table for each case that had a quarter of its calls. With no counts, or with
    /// unreclaimed memory over the [budget](crate::EngineBuilder::budget), it does nothing.
    pub fn reorder(&self) {
        self.family.core().reorder(self.family.engine_core(), self.cell());
    }

    /// Makes the site unlinked again, with no counts. Only this brings back a megamorphic one.
    /// It completes as [`Family::invalidate`] does, but leaves the family's hashed table alone.
    pub fn reset(&self) -> Result<Report, Error> {
        self.family.in_batch(|batch| batch.reset(self))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.family.core().drop_site(self.family.engine_core(), self.cell());
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Site").field(&self.id()).finish()
    }
}
