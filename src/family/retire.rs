//! The end of a family.
//!
//! # Rule `retiring-families`
//!
//! **The VM retires a family, and a later reclaim frees it** (rule `grace-period`).
//!
//! A thread in a resolver is at a safepoint, so a grace period does not wait for it to leave. The
//! VM therefore vouches that every call through the family has reached its callee or ended, and
//! that none will start. It also gives up the family's only handle. Each site, attachment and slot
//! holds a handle, so by then all of the family's stubs, thunks and detached calls are garbage
//! already.
//!
//! - Retiring notes the clock's tick, and drops the resolver with no lock held. The family stays in
//!   the engine's list, so `fork`, `stats` and `reclaim` treat it as any other.
//! - The reclaim of a later epoch frees the family's records, miss entries, thunks and handlers'
//!   code, as its last step. **Only then is the family's id free**, since until then a dropped
//!   thunk or a detached call may have that id.
//! - Whoever keeps an id with no handle must expect it to name no family, or another family. So a
//!   watch also keeps the family's serial number, which never repeats. Dropping a `Code` checks the
//!   patch point's address, or the slot's serial number.
//! - Retiring changes no answer, so it fires no watch.

use std::fmt;

use super::Family;
use super::core::FamilyCore;
use crate::error::Error;
use crate::observe::Stats;

/// Why a family was not [retired](Family::retire), and the handle that was given.
#[derive(Debug)]
#[non_exhaustive]
pub struct NotRetired {
    /// It works as before.
    pub family: Family,
    /// An [`Error::FamilyInUse`].
    pub error: Error,
}

impl Family {
    /// Ends the family, which dropping its handles never does. It drops the resolver, with no lock
    /// held. The [reclaim](crate::Engine::reclaim) of a later epoch frees its memory and its place
    /// among the engine's families. Watches lose what they held of it, and do not fire.
    ///
    /// It is refused while the family has another handle, a site, an attachment or an inline slot.
    ///
    /// # Safety
    /// Unless it is refused: each call through the family's entries and attachments, dropped as
    /// they are, has reached its callee or ended, and that happens before this. A call that is in
    /// the resolver has not, though that is a safepoint. No thread starts another.
    pub unsafe fn retire(mut self) -> Result<(), NotRetired> {
        if !self.is_only_handle() {
            let error = Error::FamilyInUse { why: why_in_use(self.core()) };
            return Err(NotRetired { family: self, error });
        }
        let family = self.core();
        // SAFETY: only a call, or a lookup through a handle, uses the resolver. This is the only
        // handle, and the caller vouches for calls.
        let resolver = unsafe { family.resolver.take() };
        self.engine_core().lock_families().retire(family.id(), &family.shared().garbage);
        // Its destructor is the VM's code, so it runs with no lock held.
        drop(resolver);
        Ok(())
    }
}

/// What a family that has more than one handle is still used by, for a person to read.
fn why_in_use(family: &FamilyCore) -> &'static str {
    let mut stats = Stats::default();
    family.freeze().add_stats(&mut stats);
    if stats.sites.iter().any(|&count| count > 0) {
        "it has sites, attachments or slots"
    } else {
        "it has another handle, or an attachment or slot of code that was dropped"
    }
}

impl fmt::Display for NotRetired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for NotRetired {}
