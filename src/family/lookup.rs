//! Lookups that have no site, and so use only the family's hashed tables.

use super::Family;
use crate::answer::Answer;
use crate::miss::{self, Miss, Source, ask_family};
use crate::site::{given_one_word, hit_or};
use crate::stubs::action::Action;
use crate::stubs::key::Keys;

impl Family {
    /// The action for a send that has no site, such as a reflective one, from the hashed table or
    /// else the resolver. A hit takes no lock.
    ///
    /// A family with [two words](Self::has_second_key) needs [`lookup2`](Self::lookup2). There this
    /// gives the action for a second word of zero, and never caches it.
    #[inline]
    pub fn lookup(&self, selector: u64, key: u64) -> Action {
        self.lookup_or(selector, key.into(), given_one_word(ask_family))
    }

    /// As [`lookup`](Self::lookup), for a key of two words.
    #[inline]
    pub fn lookup2(&self, selector: u64, key: u64, second_key: u64) -> Action {
        self.lookup_or(selector, self.core().keys(key, second_key), ask_family)
    }

    /// As [`lookup`](Self::lookup), with `resolver` standing in for the family's own.
    #[inline]
    pub fn lookup_with<A: Into<Answer>>(
        &self,
        selector: u64,
        key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup_or(selector, key.into(), given_one_word(|miss| resolver(miss).into()))
    }

    /// As [`lookup_with`](Self::lookup_with), for a key of two words.
    #[inline]
    pub fn lookup2_with<A: Into<Answer>>(
        &self,
        selector: u64,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup_or(selector, self.core().keys(key, second_key), |miss| resolver(miss).into())
    }

    #[inline]
    fn lookup_or(
        &self,
        selector: u64,
        key: Keys,
        resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
    ) -> Action {
        let family = self.core();
        // SAFETY: `reclaim` may not free the tables during a lookup.
        let hit = unsafe { family.directory().lookup(selector, key) };
        hit_or(hit, || miss::from_lookup(family, Source::Family { selector }, key, resolver))
    }
}
