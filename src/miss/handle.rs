//! What a resolver sees of a miss.

use std::fmt;

use super::{Call, Question};
use crate::describe::Register;
use crate::engine::{Caller, Engine};
use crate::family::{Family, FamilyCore};
use crate::id::SiteId;
use crate::stubs::action::Handler;

/// A call or lookup that found nothing cached.
///
/// On a call, every register has been saved on the stack and is reloaded from there. So a moving
/// collector can find the arguments and rewrite them, and the callee gets the new values.
pub struct Miss<'a> {
    family: &'a FamilyCore,
    question: &'a mut Question,
    frame: Call<'a>,
}

impl<'a> Miss<'a> {
    #[inline]
    pub(crate) fn new(
        family: &'a FamilyCore,
        question: &'a mut Question,
        frame: Call<'a>,
    ) -> Miss<'a> {
        Miss { family, question, frame }
    }

    /// The site's selector.
    #[inline]
    pub fn selector(&self) -> u64 {
        self.question.miss_site().selector
    }

    /// The receiver's key, or the key that the site is [bound to](crate::SiteOptions::bound_to_key).
    #[inline]
    pub fn key(&self) -> u64 {
        self.question.key().first
    }

    /// The guard's [second word](crate::FamilyBuilder::second_key), or zero in a family with one.
    #[inline]
    pub fn second_key(&self) -> u64 {
        self.question.key().second
    }

    /// For a resolver that has collected, or waited for a collection: computes a call's keys again
    /// from its saved arguments, and reads the site's selector, user word and bound key again.
    /// An answer that is looked up *after* this is cached under them.
    ///
    /// If the site has gone, [`site`](Self::site) becomes `None`, and its words stay as they were. So
    /// where a collection can drop a site that is in a miss, the resolver must keep them as its own roots.
    ///
    /// A lookup has no arguments, so this does nothing: see [`refresh_with`](Self::refresh_with).
    ///
    /// # Safety
    /// The saved arguments are as the family's keys describe.
    pub unsafe fn refresh(&mut self) {
        // SAFETY: the caller's promise is the same.
        if let Some(key) = self.frame.as_ref().map(|it| unsafe { self.family.keys_in(it) }) {
            self.family.refresh(self.question, key);
        }
    }

    /// As [`refresh`](Self::refresh), with the keys that the receiver has now. A family with one
    /// word ignores `second_key`. A miss that has no site takes the keys but keeps its selector, and
    /// after a collection is not cached.
    pub fn refresh_with(&mut self, key: u64, second_key: u64) {
        self.family.refresh(self.question, self.family.keys(key, second_key));
    }

    /// As [`Family::find_handler`], with no need of a handle.
    pub fn find_handler(&self, number: u32) -> Option<Handler> {
        crate::family::find_handler(self.family, number)
    }

    /// The site that missed. `None` for [`Family::lookup`].
    pub fn site(&self) -> Option<SiteId> {
        self.question.miss_site().site.map(|site| site.id)
    }

    /// The site's [user word](crate::SiteOptions::user_word), or zero.
    pub fn user_word(&self) -> u64 {
        self.question.miss_site().user_word
    }

    /// A new handle to the family, and through it the engine. Drop it before a `longjmp`.
    pub fn family(&self) -> Family {
        let core = self.family.engine().upgrade().expect("an engine outlives calls through it");
        let family = core.family(self.family.id());
        Family::new(Engine { core }, family)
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
        let frame = self.frame.as_mut().filter(|_| register.is_usable())?;
        Some(&mut frame.registers[usize::from(register.0)])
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
