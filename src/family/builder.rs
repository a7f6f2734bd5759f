//! A family's options, and making one.

use std::fmt;

use super::Family;
use super::core::FamilySpec;
use super::resolver::Resolver;
use crate::cache::FamilyRules;
use crate::describe;
use crate::describe::{Convention, Key, Tables};
use crate::engine::Engine;
use crate::error::Error;
use crate::stubs::key::SecondWord;

/// Options for a [`Family`], from [`Engine::family`].
#[must_use]
pub struct FamilyBuilder {
    engine: Engine,
    key: Key,
    second_key: Option<Key>,
    second_word: SecondWord,
    resolver: Resolver,
    has_resolver: bool,
    field_base: Option<Key>,
    convention: Convention,
    tables: Tables,
    relink_limit: u32,
    hashed_limit: usize,
    recovers: bool,
}

impl FamilyBuilder {
    pub(crate) fn new(engine: Engine, key: Key, resolver: Resolver) -> FamilyBuilder {
        FamilyBuilder {
            engine,
            key,
            second_key: None,
            second_word: SecondWord::Absent,
            resolver,
            has_resolver: true,
            field_base: None,
            convention: Convention::c(),
            tables: Tables::new(),
            relink_limit: 16,
            hashed_limit: 1 << 20,
            recovers: true,
        }
    }

    /// Guards compare a second word too, so that `a + b` can depend on both operands' classes. An
    /// answer is then for the selector and both keys, and [`Scope::key`](crate::Scope::key) matches
    /// either.
    pub fn second_key(self, key: Key) -> FamilyBuilder {
        FamilyBuilder { second_key: Some(key), second_word: SecondWord::Key, ..self }
    }

    /// As [`second_key`](Self::second_key), for a selector that arrives in a register, as in
    /// `object[name]`. [`Scope::selector`](crate::Scope::selector) matches it as well as the site's
    /// own, and [`Scope::key`](crate::Scope::key) does not. The resolver finds it in
    /// [`Miss::second_key`](crate::Miss::second_key).
    pub fn second_selector(self, selector: Key) -> FamilyBuilder {
        FamilyBuilder { second_key: Some(selector), second_word: SecondWord::Selector, ..self }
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

    /// A site that has linked and been invalidated this many times in a row, each time with no
    /// [reclaim](Engine::reclaim) in between, goes megamorphic rather than relink for ever. It is up
    /// to 255, and the default is 16. Zero means no limit.
    pub fn relink_limit(self, invalidations: u32) -> FamilyBuilder {
        FamilyBuilder { relink_limit: invalidations, ..self }
    }

    /// The most answers that the family's hashed tables hold together, from 1 to 2²⁸. The default
    /// is 2²⁰, but the [budget](crate::EngineBuilder::budget) limits them too. Full tables evict
    /// an answer for one that is asked for twice.
    pub fn hashed_limit(self, answers: usize) -> FamilyBuilder {
        FamilyBuilder { hashed_limit: answers, ..self }
    }

    /// Whether caches forget what is no longer in use. The default is on.
    ///
    /// A polymorphic or megamorphic site then finds out, every so many [reclaims](Engine::reclaim),
    /// which receivers it still meets, and keeps only those. An answer in the hashed tables that no
    /// call has needed for many reclaims is evicted. Off, a site loses cases only by an
    /// invalidation or a [reset](crate::Site::reset), and tables evict only when they are full.
    pub fn recovery(self, on: bool) -> FamilyBuilder {
        FamilyBuilder { recovers: on, ..self }
    }

    /// Says that the resolver only reports a lookup that brought none, as in
    /// [`Engine::family_without_resolver`]. It is public only for the C API, whose lookups must not
    /// panic, and may change in any release.
    #[doc(hidden)]
    pub fn resolver_is_stand_in(self) -> FamilyBuilder {
        FamilyBuilder { has_resolver: false, ..self }
    }

    /// Makes the family, unless its description is impossible. An engine holds up to 65,535
    /// families, and keeps each until it is [retired](Family::retire) and reclaimed.
    pub fn build(self) -> Result<Family, Error> {
        let layout = describe::layout(
            &self.key,
            self.second_key.as_ref(),
            self.field_base.as_ref(),
            &self.convention,
            &self.tables,
        )?;
        Error::check_range("the relink limit", self.relink_limit.into(), 0..=u8::MAX.into())?;
        Error::check_range("the hashed limit", self.hashed_limit as u64, 1..=1 << 28)?;
        let relink_limit =
            if self.relink_limit == 0 { None } else { Some(self.relink_limit as u8) };
        let rules =
            FamilyRules { relink_limit, recovers: self.recovers, second_word: self.second_word };
        let spec = FamilySpec {
            layout,
            resolver: self.resolver,
            has_resolver: self.has_resolver,
            rules,
            hashed_limit: self.hashed_limit,
        };
        let core = self.engine.core.add_family(spec)?;
        Ok(Family::new(self.engine, core))
    }
}

impl fmt::Debug for FamilyBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FamilyBuilder").field("key", &self.key).finish_non_exhaustive()
    }
}
