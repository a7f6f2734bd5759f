//! Lookups: a site's ways in for an interpreter, which give the action as data.
//!
//! A *peek* only searches the site's view, in line. A *lookup* is a peek that goes on to a miss.
//!
//! # Rule `lock-free-lookups`
//!
//! **Lookups and peeks take no lock.** They follow pointers that are stored with release and loaded
//! with acquire, and the views and answers that those lead to never change.
//!
//! - A site's pointer leads to the *view* of its present case set (`cache/view.rs`), or else to the
//!   view of an unlinked site, in which every lookup misses.
//! - A bucket of a selector's table leads to an answer, to a tombstone or nowhere
//!   (`table/buckets.rs`). It is changed by one store.
//! - A table that fills is replaced, and the old one never changes again. The old one may keep an
//!   answer that is later invalidated, but a lookup that starts after that loads the new one.
//!
//! All of this is freed only after a grace period (rule `grace-period`), so **the middle of a peek
//! is not a safepoint**. A case set that no site's pointer has ever led to needs no grace period.
//!
//! Stubs do not read these tables. They have copies of their own (rule `table-generations`).

use super::Site;
use crate::answer::Answer;
use crate::cache::CaseSet;
use crate::host_memory::HostMemory;
use crate::miss::{self, Miss, Source, ask_family};
use crate::stubs::action::Action;
use crate::stubs::eval;
use crate::stubs::eval::Keyed;
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::table::TableCell;

/// The action of `hit`, or else what `miss` gives.
///
/// Both ways end in a reference, which is then read. If they ended in values, the compiler would
/// copy a hit through the place on the stack to which the miss returns its action.
#[inline(always)]
pub fn hit_or(hit: Option<&CachedCase>, miss: impl FnOnce() -> Action) -> Action {
    let missed;
    *match hit {
        Some(case) => &case.action,
        None => {
            missed = miss();
            &missed
        }
    }
}

/// Wraps the resolver of a lookup that was given one word. If the family's keys have two, the
/// resolver is asked about a made-up zero for the second, so its answer must not be cached.
#[inline(always)]
pub fn given_one_word(
    resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
) -> impl FnOnce(&mut Miss<'_>) -> Answer {
    |miss| {
        let mut answer = resolver(miss);
        if miss.has_second_key() {
            answer.cache = false;
        }
        answer
    }
}

impl Site {
    /// The action for `key` if the site has it cached, and is not counting. It is always
    /// inlined, and makes no call and no store. Otherwise use
    /// [`lookup`](Self::lookup), which starts with this. It is [`peek2`](Self::peek2) with a second
    /// word of zero.
    #[inline(always)]
    pub fn peek(&self, key: u64) -> Option<Action> {
        self.peek2(key, 0)
    }

    /// As [`peek`](Self::peek), for a key of two words.
    #[inline(always)]
    pub fn peek2(&self, key: u64, second_key: u64) -> Option<Action> {
        self.cached(key, second_key).map(|case| case.action)
    }

    /// The action for a receiver with `key`, as data. A hit takes no lock. A miss asks the
    /// resolver, and links the site as a call would.
    ///
    /// A family with [two words](crate::Family::has_second_key) needs [`lookup2`](Self::lookup2).
    /// There this gives the action for a second word of zero, and never caches it.
    #[inline(always)]
    pub fn lookup(&self, key: u64) -> Action {
        self.lookup_or(key, 0, given_one_word(ask_family))
    }

    /// As [`lookup`](Self::lookup), for a key of two words.
    #[inline(always)]
    pub fn lookup2(&self, key: u64, second_key: u64) -> Action {
        self.lookup_or(key, second_key, ask_family)
    }

    /// As [`lookup`](Self::lookup), with `resolver` standing in for the family's own. It can
    /// borrow the interpreter's state.
    #[inline(always)]
    pub fn lookup_with<A: Into<Answer>>(
        &self,
        key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup_or(key, 0, given_one_word(|miss| resolver(miss).into()))
    }

    /// As [`lookup_with`](Self::lookup_with), for a key of two words.
    #[inline(always)]
    pub fn lookup2_with<A: Into<Answer>>(
        &self,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.lookup_or(key, second_key, |miss| resolver(miss).into())
    }

    /// Does what the site's stub would do for `receiver`, up to the action: it computes the key,
    /// and reads the VM's vtables and itables, which [`lookup`](Self::lookup) never does.
    ///
    /// A family with [two words](crate::Family::has_second_key) needs
    /// [`dispatch2`](Self::dispatch2). There this gives the action for a second word of zero, and
    /// never caches it.
    ///
    /// # Safety
    /// `receiver` is as the family's [`Key`](crate::Key) and [`Tables`](crate::Tables) describe.
    #[inline]
    pub unsafe fn dispatch(&self, receiver: u64) -> Action {
        // SAFETY: the caller vouches for the loads of the key and of the tables.
        unsafe { self.evaluate(self.key_of(receiver), given_one_word(ask_family)) }
    }

    /// As [`dispatch`](Self::dispatch), for a key of two words. `other` is the argument that the
    /// second comes from.
    ///
    /// # Safety
    /// As for `dispatch`, and `other` is as the family's second key describes.
    #[inline]
    pub unsafe fn dispatch2(&self, receiver: u64, other: u64) -> Action {
        // SAFETY: the caller vouches for the loads of both keys and of the tables.
        unsafe {
            let mut keyed = self.key_of(receiver);
            keyed.key.second = self.family().second_key_of(other);
            self.evaluate(keyed, ask_family)
        }
    }

    /// # Safety
    /// `receiver` is as the family's key describes.
    #[inline(always)]
    unsafe fn key_of(&self, receiver: u64) -> Keyed {
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::key(&self.family().core().layout().key, receiver, &unsafe { HostMemory::new() })
    }

    /// The case for a key, if a peek finds one. Read it at once: it may be freed as soon as the
    /// peek or lookup is over.
    #[inline(always)]
    fn cached(&self, key: u64, second_key: u64) -> Option<&CachedCase> {
        // SAFETY: `reclaim` may not free the view or its table during a peek or a lookup.
        unsafe { self.cell().view().peek(Keys { first: key, second: second_key }) }
    }

    #[inline(always)]
    fn lookup_or(
        &self,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
    ) -> Action {
        hit_or(self.cached(key, second_key), || self.after_peek(key, second_key, resolver))
    }

    /// The rest of a lookup whose peek found nothing. It is out of line, to keep an interpreter's
    /// loop small.
    #[cold]
    #[inline(never)]
    fn after_peek(
        &self,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
    ) -> Action {
        let family = self.family().core();
        let key = family.keys(key, second_key);
        // The peek proves nothing if it had a second word that the family ignores, or if the site
        // does not allow peeks, as when it is counting.
        // SAFETY: `reclaim` may not free the view during a lookup.
        let is_miss = key.second == second_key && unsafe { self.cell().view().allows_peeking() };
        if is_miss {
            return miss::from_lookup(family, self.as_source(), key, resolver);
        }
        // SAFETY: a key with no class leads to no load from the VM's memory.
        unsafe { self.evaluate(Keyed { key, has_class: false }, resolver) }
    }

    /// The site, as a miss of one of its lookups names it.
    #[inline]
    fn as_source(&self) -> Source {
        Source::Site { shard: self.cell().shard(), index: self.cell().index() }
    }

    /// Does in Rust what the site's stub would do, and misses if that would.
    ///
    /// # Safety
    /// If `receiver` has a class, its tables are as the family describes.
    #[inline(always)]
    unsafe fn evaluate(
        &self,
        receiver: Keyed,
        resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
    ) -> Action {
        let family = self.family();
        // SAFETY: this is a lookup, during which `reclaim` may not free the cases, their table or
        // their counters; they are not used once the resolver has been called.
        let hit = unsafe {
            let set = CaseSet::borrow(self.cell().view());
            let memory = HostMemory::new();
            let cases = set.cases();
            if let Some(action) = eval::guarded(cases.plan().cases, receiver.key, &memory) {
                return action;
            }
            let probe = |key| {
                let table = &*(cases.table()?.get() as *const TableCell);
                table.find(key).map(|case| case.action)
            };
            eval::after_guards(family.core().layout(), cases.plan(), probe, receiver, &memory)
        };
        hit.unwrap_or_else(|| {
            miss::from_lookup(family.core(), self.as_source(), receiver.key, resolver)
        })
    }
}
