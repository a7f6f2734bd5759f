//! A family: sites that share a key, a convention, a resolver and a hashed table.

mod add_handler;
mod core;
mod handlers;
mod names;
mod relink;
mod resolver;
mod retire;
mod shard;
mod stub_names;

pub use core::{FamilyCore, FamilySpec, FamilyState};
pub use handlers::Ending;
pub use handlers::find as find_handler;
pub use relink::Relink;
pub use retire::NotRetired;
pub use shard::{Editor, Shard};

use std::fmt;
use std::sync::Arc;

use crate::address::CodePtr;
use crate::answer::Answer;
use crate::cache::FamilyRules;
use crate::describe;
use crate::describe::{Convention, Key, SiteOptions, Tables};
use crate::engine::{Engine, EngineCore};
use crate::error::Error;
use crate::host_memory::HostMemory;
use crate::invalidate::{Report, Scope};
use crate::miss::{Call, Miss, Question};
use crate::observe::Case;
use crate::site::Site;
use crate::stubs::action::Action;
use crate::stubs::eval;
use crate::stubs::key::{Keys, SecondWord};
use crate::words::WordRole;
use core::Resolver;

/// Sites that share a [`Key`], a [`Convention`], a resolver and a hashed table: a VM's methods,
/// say, or its properties. Clones are handles to the same family.
#[derive(Clone)]
#[repr(transparent)]
pub struct Family(Arc<Handles>);

/// Behind one pointer, which is all that a site's cell has room for.
struct Handles {
    engine: Engine,
    core: Arc<FamilyCore>,
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.core.drop_handle();
    }
}

impl Family {
    pub(crate) fn new(engine: Engine, core: Arc<FamilyCore>) -> Family {
        core.add_handle();
        Family(Arc::new(Handles { engine, core }))
    }

    pub(crate) fn has_clones(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_none()
    }

    #[inline]
    pub(crate) fn core(&self) -> &FamilyCore {
        &self.0.core
    }

    pub(crate) fn engine_core(&self) -> &Arc<EngineCore> {
        &self.0.engine.core
    }

    /// The engine that owns the family.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// A new, unlinked site for `selector`, with the default options. It generates no code.
    pub fn site(&self, selector: u64) -> Site {
        Site::new(self, selector, &SiteOptions::new())
    }

    /// As [`site`](Self::site), unless `options` are out of range or need tables that the family
    /// does not describe.
    pub fn site_with(&self, selector: u64, options: SiteOptions) -> Result<Site, Error> {
        options.check(self.core().layout())?;
        Ok(Site::new(self, selector, &options))
    }

    /// Whether guards have a second word, from [`second_key`](FamilyBuilder::second_key) or
    /// [`second_selector`](FamilyBuilder::second_selector). Lookups must then give both words.
    #[inline]
    pub fn has_second_key(&self) -> bool {
        self.core().second_word() != SecondWord::Absent
    }

    /// The key of `receiver`, as a stub computes it.
    ///
    /// # Safety
    /// Unless `receiver` is an immediate, the memory that the family's [`Key`] loads is readable.
    #[inline]
    pub unsafe fn key_of(&self, receiver: u64) -> u64 {
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::key(&self.core().layout().key, receiver, &unsafe { HostMemory::new() }).key.first
    }

    /// The second word of the guard for the argument `value`, or zero in a family with one word.
    ///
    /// # Safety
    /// As for [`key_of`](Self::key_of), with the family's [second key](FamilyBuilder::second_key).
    #[inline]
    pub unsafe fn second_key_of(&self, value: u64) -> u64 {
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::second_key(self.core().layout(), |_| value, &unsafe { HostMemory::new() })
    }

    /// The action for a send that has no site, such as a reflective one, from the hashed table or
    /// else the resolver. A hit takes no lock.
    ///
    /// A family with [two words](Self::has_second_key) needs [`lookup2`](Self::lookup2). There this
    /// gives the action for a second word of zero, and never caches it.
    #[inline]
    pub fn lookup(&self, selector: u64, key: u64) -> Action {
        let core = self.core();
        self.lookup_or(selector, key.into(), |question, call| {
            self.answer_to_one_word(core.resolver()(core, question, call))
        })
    }

    /// As [`lookup`](Self::lookup), for a guard of two words.
    #[inline]
    pub fn lookup2(&self, selector: u64, key: u64, second_key: u64) -> Action {
        let (core, key) = (self.core(), self.core().keys(key, second_key));
        self.lookup_or(selector, key, |question, call| core.resolver()(core, question, call))
    }

    /// As [`lookup`](Self::lookup), with `resolver` standing in for the family's own.
    #[inline]
    pub fn lookup_with<A: Into<Answer>>(
        &self,
        selector: u64,
        key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup2_with(selector, key, 0, |miss| self.answer_to_one_word(resolver(miss).into()))
    }

    /// As [`lookup_with`](Self::lookup_with), for a guard of two words.
    #[inline]
    pub fn lookup2_with<A: Into<Answer>>(
        &self,
        selector: u64,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup_or(selector, self.core().keys(key, second_key), |question, call| {
            resolver(&mut Miss::new(self.core(), question, call)).into()
        })
    }

    #[inline]
    fn lookup_or(
        &self,
        selector: u64,
        key: Keys,
        resolver: impl FnOnce(&mut Question, Call<'_>) -> Answer,
    ) -> Action {
        let core = self.core();
        // SAFETY: `reclaim` may not free the tables during a lookup.
        let hit = unsafe { core.directory().lookup(selector, key) };
        let miss = || core.siteless_lookup_missed(self.engine_core(), selector, key, resolver);
        crate::site::hit_or(hit, miss)
    }

    /// Removes the cached answers in `scope`. Update the VM's own classes and tables first.
    ///
    /// Once it returns, no call that starts later, on any thread, runs a removed action. It needs
    /// no code memory, and costs in proportion to what it removes; a [pair](Scope::pair), to what
    /// its key or its selector has, whichever is less. See [`Batch`](crate::Batch)
    /// for the errors, and to share one barrier among several.
    pub fn invalidate(&self, scope: Scope<'_>) -> Result<Report, Error> {
        self.in_batch(|batch| batch.invalidate(self, scope))
    }

    /// Sends every cached call of `old` to `new`, keeping cases, other operands, tokens and profiles.
    /// It completes as [`invalidate`](Self::invalidate) does. While unreclaimed memory is over the
    /// [budget](crate::EngineBuilder::budget) it removes the cases instead.
    pub fn retarget(
        &self,
        old: impl Into<CodePtr>,
        new: impl Into<CodePtr>,
    ) -> Result<Report, Error> {
        self.in_batch(|batch| batch.retarget(self, old, new))
    }

    /// As [`retarget`](Self::retarget), for one exact action: a method that leaves the shared
    /// interpreter entry, or a constant that has moved.
    pub fn replace(&self, old: Action, new: Action) -> Result<Report, Error> {
        self.in_batch(|batch| batch.replace(self, old, new))
    }

    pub(crate) fn in_batch(
        &self,
        fill: impl FnOnce(&mut crate::Batch<'_>) -> Result<(), Error>,
    ) -> Result<Report, Error> {
        let mut batch = self.engine().batch();
        fill(&mut batch)?;
        batch.finish()
    }

    /// Shows a collector each distinct cached or [watched](crate::Watch) answer, with its keys and operands.
    ///
    /// No lock is held while `visitor` runs. An answer that is being resolved meanwhile is not
    /// shown, and so will not be cached.
    pub fn visit(&self, visitor: impl FnMut(&Case)) {
        self.core().answers().iter().for_each(visitor);
    }

    /// Follows a collection that moves objects. `moved` is shown each distinct word of each
    /// [role](WordRole) once, with no lock held, and gives its new value, or `None` if it has died.
    /// Two words may swap.
    ///
    /// Sites keep their state, counts and links. Only what held a dead word is invalidated, and
    /// reported; so is what held one of two keys, or selectors, that become equal. An answer that
    /// is being resolved is not cached, unless its resolver [refreshes](Miss::refresh) the miss.
    /// The errors are those of [`Batch::finish`](crate::Batch::finish).
    ///
    /// The words in a [`Key`], [`Tables`] or a [`Program`](crate::Program) never change. So an
    /// immediate goes on giving its old key: pin that, or choose one that is not an address.
    ///
    /// # Safety
    /// This thread is at a safepoint, and until it returns every other that uses the engine is stopped
    /// at one: in the VM's code, a callee or a resolver. It is not in a peek or an inline slot, nor in
    /// any other callback: the event hook, a visitor, a [predicate](Scope::matching) or a `CodeWriter`.
    ///
    /// Neither `moved` nor the hook calls, looks up, makes or relocates a site of the family, and
    /// `moved` gives it no word, as [`replace`](Self::replace) or a watch would.
    pub unsafe fn relocate(
        &self,
        moved: impl FnMut(WordRole, u64) -> Option<u64>,
    ) -> Result<Report, Error> {
        // SAFETY: the caller's promise is the same.
        self.in_batch(|batch| unsafe { batch.relocate(self, moved) })
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Family").field(&self.core().id().0).finish()
    }
}

/// Options for a [`Family`], from [`Engine::family`].
#[must_use]
pub struct FamilyBuilder {
    engine: Engine,
    key: Key,
    second: Option<(Key, SecondWord)>,
    resolver: Resolver,
    field_base: Option<Key>,
    convention: Convention,
    tables: Tables,
    relink_limit: u32,
    hashed_limit: usize,
}

impl FamilyBuilder {
    pub(crate) fn new(engine: Engine, key: Key, resolver: Resolver) -> FamilyBuilder {
        let (convention, tables) = Default::default();
        FamilyBuilder {
            engine,
            key,
            second: None,
            resolver,
            field_base: None,
            convention,
            tables,
            relink_limit: 16,
            hashed_limit: 1 << 20,
        }
    }

    /// Guards compare a second word too, so that `a + b` can depend on both operands' classes. An
    /// answer is then for the selector and both keys, and [`Scope::key`] matches either.
    pub fn second_key(self, key: Key) -> FamilyBuilder {
        FamilyBuilder { second: Some((key, SecondWord::Key)), ..self }
    }

    /// As [`second_key`](Self::second_key), for a selector that arrives in a register, as in
    /// `object[name]`. [`Scope::selector`] matches it as well as the site's own, and [`Scope::key`]
    /// does not. The resolver finds it in [`Miss::second_key`].
    pub fn second_selector(self, selector: Key) -> FamilyBuilder {
        FamilyBuilder { second: Some((selector, SecondWord::Selector)), ..self }
    }

    /// The calling convention. The default is the platform's C convention.
    pub fn convention(self, convention: Convention) -> FamilyBuilder {
        FamilyBuilder { convention, ..self }
    }

    /// The VM's vtables and itables, for sites that name a slot in them.
    pub fn tables(self, tables: Tables) -> FamilyBuilder {
        FamilyBuilder { tables, ..self }
    }

    /// The address that a field's offset counts from, written as a [`Key`] with no immediates.
    /// The default is the receiver, after the steps of the family's key that come before a load.
    pub fn field_base(self, base: Key) -> FamilyBuilder {
        FamilyBuilder { field_base: Some(base), ..self }
    }

    /// A site that has linked and been invalidated this many times, up to 255, goes megamorphic
    /// rather than relink for ever. The default is 16. Zero turns the guard off.
    pub fn relink_limit(self, invalidations: u32) -> FamilyBuilder {
        FamilyBuilder { relink_limit: invalidations, ..self }
    }

    /// The most answers that the family's hashed tables hold together, from 1 to 2²⁸. The default is 2²⁰.
    /// Past it the resolver is asked on each call that needs another, until an invalidation makes room.
    pub fn hashed_limit(self, answers: usize) -> FamilyBuilder {
        FamilyBuilder { hashed_limit: answers, ..self }
    }

    /// Makes the family, unless its description is impossible. An engine holds up to 65,535
    /// families, and keeps each until it is [retired](Family::retire) and reclaimed.
    pub fn build(self) -> Result<Family, Error> {
        let FamilyBuilder {
            engine,
            key,
            second,
            resolver,
            field_base,
            convention,
            tables,
            relink_limit,
            hashed_limit,
        } = self;
        let layout = describe::layout(
            (&key, second.as_ref().map(|it| &it.0)),
            field_base.as_ref(),
            &convention,
            &tables,
        )?;
        Error::check_range("the relink limit", relink_limit.into(), 0..=u8::MAX.into())?;
        Error::check_range("the hashed limit", hashed_limit as u64, 1..=1 << 28)?;
        let relink_limit = Some(relink_limit as u8).filter(|&limit| limit > 0);
        let rules =
            FamilyRules { relink_limit, second_word: second.map(|it| it.1).unwrap_or_default() };
        let core = engine.core.add_family(FamilySpec { layout, resolver, rules, hashed_limit })?;
        Ok(Family::new(engine, core))
    }
}

impl fmt::Debug for FamilyBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FamilyBuilder").field("key", &self.key).finish_non_exhaustive()
    }
}
