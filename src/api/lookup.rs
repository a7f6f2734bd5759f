//! A site's ways in for an interpreter, which give the action as data.

use crate::cache::HostMemory;
use crate::published::{CaseSet, TableCell};
use crate::runtime::{Call, Question};
use crate::stubs::eval::{self, Keyed};
use crate::stubs::key::Keys;
use crate::{Action, Answer, Miss, Site};

impl Site {
    /// The action for `key` if the site has it cached, and is not counting. It is always
    /// inlined, and makes no call and no store. Otherwise use
    /// [`lookup`](Self::lookup), which starts with this.
    #[inline(always)]
    pub fn peek(&self, key: u64) -> Option<Action> {
        // SAFETY: `reclaim` may not free the view or its table during a peek.
        unsafe { self.cell().view().peek(key.into(), true) }.map(Action)
    }

    /// As [`peek`](Self::peek), for a guard of two words.
    #[inline(always)]
    pub fn peek2(&self, key: u64, second_key: u64) -> Option<Action> {
        // SAFETY: as for `peek`.
        unsafe { self.cell().view().peek(Keys { first: key, second: second_key }, false) }
            .map(Action)
    }

    /// The action for a receiver with `key`, as data. A hit takes no lock. A miss asks the
    /// resolver, and links the site as a call would.
    #[inline]
    pub fn lookup(&self, key: u64) -> Action {
        self.peek(key).unwrap_or_else(|| self.look_further(key, 0, self.own_resolver()))
    }

    /// As [`lookup`](Self::lookup), for a guard of two words.
    #[inline]
    pub fn lookup2(&self, key: u64, second_key: u64) -> Action {
        self.peek2(key, second_key)
            .unwrap_or_else(|| self.look_further(key, second_key, self.own_resolver()))
    }

    /// As [`lookup`](Self::lookup), with `resolver` standing in for the family's own. It can
    /// borrow the interpreter's state.
    #[inline]
    pub fn lookup_with<A: Into<Answer>>(
        &self,
        key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.peek(key).unwrap_or_else(|| self.look_further(key, 0, self.stand_in(resolver)))
    }

    /// As [`lookup_with`](Self::lookup_with), for a guard of two words.
    #[inline]
    pub fn lookup2_with<A: Into<Answer>>(
        &self,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> Action {
        self.peek2(key, second_key)
            .unwrap_or_else(|| self.look_further(key, second_key, self.stand_in(resolver)))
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
            keyed.key.second = self.family().second_key_of(other);
            self.evaluate(keyed, self.own_resolver())
        }
    }

    /// # Safety
    /// `receiver` is as the family's key describes.
    #[inline(always)]
    unsafe fn key_of(&self, receiver: u64) -> Keyed {
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::key(&self.family().core().layout().key, receiver, &unsafe { HostMemory::new() })
    }

    #[inline(always)]
    fn own_resolver(&self) -> impl FnOnce(&mut Question, Call<'_>) -> Answer {
        |question, call| self.family().core().resolver()(self.family().core(), question, call)
    }

    #[inline(always)]
    fn stand_in<A: Into<Answer>>(
        &self,
        resolver: impl FnOnce(&mut Miss<'_>) -> A,
    ) -> impl FnOnce(&mut Question, Call<'_>) -> Answer {
        |question, call| resolver(&mut Miss::new(self.family().core(), question, call)).into()
    }

    /// Out of line, to keep an interpreter's loop small.
    #[cold]
    #[inline(never)]
    fn look_further(
        &self,
        key: u64,
        second_key: u64,
        resolver: impl FnOnce(&mut Question, Call<'_>) -> Answer,
    ) -> Action {
        let key = self.family().core().keys(key, second_key);
        // SAFETY: a key with no class leads to no load from the VM's memory.
        unsafe { self.evaluate(Keyed { key, has_class: false }, resolver) }
    }

    /// # Safety
    /// If `receiver` has a class, its tables are as the family describes.
    #[inline(always)]
    unsafe fn evaluate(
        &self,
        receiver: Keyed,
        resolver: impl FnOnce(&mut Question, Call<'_>) -> Answer,
    ) -> Action {
        let family = self.family();
        // SAFETY: this is a lookup, during which `reclaim` may not free the cases, their table or
        // their counters; they are not used once the resolver has been called.
        let hit = unsafe {
            let (set, memory) = (CaseSet::borrow(self.cell().view()), HostMemory::new());
            let cases = set.cases();
            if let Some(exit) = eval::guarded(cases.plan().guards, receiver.key, &memory) {
                return Action(exit);
            }
            let probe = |key| (*(cases.table()? as *const TableCell)).find(key);
            eval::unguarded(family.core().layout(), cases.plan(), probe, receiver, &memory)
        };
        Action(hit.unwrap_or_else(|| {
            family.core().lookup_missed(family.engine_core(), self.cell(), receiver.key, resolver)
        }))
    }
}
