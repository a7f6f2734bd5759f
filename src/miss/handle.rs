//! [`Miss`]: what a resolver sees of a miss.

use std::fmt;

use crate::answer::Answer;
use crate::arch::Frame;
use crate::describe::Register;
use crate::engine::{Caller, Engine};
use crate::family::{Family, FamilyCore, FamilyState};
use crate::host_memory::HostMemory;
use crate::id::{MissSite, PatchPointId, SiteId};
use crate::stubs::action::Handler;
use crate::stubs::eval;
use crate::stubs::key::{Keys, SecondWord};

/// A call or lookup that found nothing cached.
///
/// On a call, every register has been saved on the stack and is reloaded from there. So a moving
/// collector can find the arguments and rewrite them, and the callee gets the new values.
// It is also all that the engine keeps of the miss while the resolver runs. It owns nothing and
// points into no site, so the resolver may drop the site, or never return.
pub struct Miss<'a> {
    pub(super) family: &'a FamilyCore,
    pub(super) site: MissSite,
    pub(super) receiver_key: Keys,
    /// The patch point that a call came through. It may have been detached since, and its id used
    /// again.
    pub(super) patch_point: Option<PatchPointId>,
    /// The family's count of invalidations before the resolver was asked. Any later one may
    /// overtake the answer.
    pub(super) invalidations_seen: u64,
    /// The site must hear of the answer.
    pub(super) is_for_site: bool,
    /// The hashed table wants the answer, if the site does not keep it.
    pub(super) is_for_table: bool,
    /// The saved registers of a call. `None` for a lookup.
    pub(super) frame: Option<&'a mut Frame>,
}

impl<'a> Miss<'a> {
    #[inline]
    pub(super) fn new(
        family: &'a FamilyCore,
        site: MissSite,
        receiver_key: Keys,
        patch_point: Option<PatchPointId>,
    ) -> Miss<'a> {
        Miss {
            family,
            site,
            receiver_key,
            patch_point,
            invalidations_seen: family.invalidations(),
            is_for_site: true,
            is_for_table: true,
            frame: None,
        }
    }

    /// The key that the resolver is asked about: the receiver's, unless the site is bound to
    /// another.
    #[inline]
    pub(super) fn asked_key(&self) -> Keys {
        self.site.fixed_key.map_or(self.receiver_key, Keys::from)
    }

    /// Whether an invalidation has come since the miss began that would have removed `answer`, had
    /// that been cached already.
    pub(super) fn is_overtaken(&self, answer: &Answer, state: &FamilyState) -> bool {
        let subject = self.family.subject(self.selector(), self.asked_key());
        state.history.any_since(self.invalidations_seen, |selection| {
            selection.matches(subject, answer.action, answer.tokens.iter().copied())
        })
    }

    pub(crate) fn has_second_key(&self) -> bool {
        self.family.second_word() != SecondWord::Absent
    }

    /// The site's selector.
    #[inline]
    pub fn selector(&self) -> u64 {
        self.site.selector
    }

    /// The receiver's key, or the key that the site is [bound
    /// to](crate::SiteOptions::bound_to_key).
    #[inline]
    pub fn key(&self) -> u64 {
        self.asked_key().first
    }

    /// The key's [second word](crate::FamilyBuilder::second_key), or zero in a family with one.
    #[inline]
    pub fn second_key(&self) -> u64 {
        self.asked_key().second
    }

    /// For a resolver that has collected, or waited for a collection: computes a call's keys again
    /// from its saved arguments, and reads the site's selector, user word and fixed key again.
    /// An answer that is looked up *after* this is cached under them.
    ///
    /// If the site has gone, [`site`](Self::site) becomes `None`, and its words stay as they were.
    /// So where a collection can drop a site that is in a miss, the resolver must keep them as its
    /// own roots.
    ///
    /// A lookup has no arguments, so this does nothing: see [`refresh_with`](Self::refresh_with).
    ///
    /// # Safety
    /// The saved arguments are as the family's keys describe.
    pub unsafe fn refresh(&mut self) {
        let Some(frame) = &self.frame else { return };
        let layout = self.family.layout();
        let argument = |index| frame.registers[usize::from(layout.registers.arguments[index])];
        // SAFETY: only the keys' loads are made, and the caller vouches for the arguments that they
        // start from.
        let key = eval::keys(layout, argument, &unsafe { HostMemory::new() }).key;
        self.refresh_with(key.first, key.second);
    }

    /// As [`refresh`](Self::refresh), with the keys that the receiver has now. A family with one
    /// word ignores `second_key`. A miss that has no site takes the keys but keeps its selector,
    /// and after a collection is not cached.
    pub fn refresh_with(&mut self, key: u64, second_key: u64) {
        self.receiver_key = self.family.keys(key, second_key);
        // With no site to read a new selector from, `invalidations_seen` stays old, so a relocation
        // still overtakes the answer.
        let Some(site) = self.site.reference else { return };
        let shard = self.family.lock_shard(site.shard);
        match shard.cache.find(site) {
            Some(index) => {
                self.site = shard.cache.miss_site(index);
                self.invalidations_seen = self.family.invalidations();
            }
            None => self.site.reference = None,
        }
    }

    /// As [`Family::find_handler`], with no need of a handle.
    pub fn find_handler(&self, number: u32) -> Option<Handler> {
        self.family.find_handler(number)
    }

    /// The site that missed. `None` for [`Family::lookup`].
    pub fn site(&self) -> Option<SiteId> {
        self.site.reference.map(|site| site.id)
    }

    /// The site's [user word](crate::SiteOptions::user_word), or zero.
    pub fn user_word(&self) -> u64 {
        self.site.user_word
    }

    /// A new handle to the family, and through it the engine. Drop it before a `longjmp`.
    pub fn family(&self) -> Family {
        let engine = self.family.engine();
        let core =
            engine.lock_families().find(self.family.reference()).expect("a family that is in use");
        Family::new(Engine { core: engine }, core)
    }

    /// The call's return address, and the stack pointer above which its stack arguments lie.
    /// On Windows they start after the 32 bytes of home space. `None` for a lookup.
    pub fn caller(&self) -> Option<Caller> {
        self.frame.as_ref().map(|frame| Caller {
            return_address: frame.return_address as usize,
            stack_pointer: frame.caller_stack as usize,
        })
    }

    /// The integer argument at `index`. `None` for a lookup, or past the argument registers.
    pub fn arg(&self, index: usize) -> Option<u64> {
        Some(self.frame.as_ref()?.registers[usize::from(self.arg_register(index)?.0)])
    }

    /// Where the argument is saved until the resolver returns.
    pub fn arg_mut(&mut self, index: usize) -> Option<&mut u64> {
        self.register_mut(self.arg_register(index)?)
    }

    /// Where any register, a callee-saved one say, is saved until the resolver returns. `None` for
    /// a lookup, and for a register that no [`Convention`](crate::Convention) can name.
    pub fn register_mut(&mut self, register: Register) -> Option<&mut u64> {
        if !register.is_usable() {
            return None;
        }
        Some(&mut self.frame.as_mut()?.registers[usize::from(register.0)])
    }

    fn arg_register(&self, index: usize) -> Option<Register> {
        let register = Register(*self.family.layout().registers.arguments.get(index)?);
        register.is_usable().then_some(register)
    }
}

impl fmt::Debug for Miss<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Miss")
            .field("site", &self.site())
            .field("selector", &self.selector())
            .field("key", &self.key())
            .finish_non_exhaustive()
    }
}
