//! The end of a family (rule `retiring-families`).

use std::fmt;

use super::Family;
use crate::error::Error;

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
    /// Ends the family, which dropping its handles never does. It drops the resolver, with no lock held.
    /// The [reclaim](crate::Engine::reclaim) of a later epoch frees its memory and its place among
    /// the engine's families. Watches lose what they held of it, and do not fire.
    ///
    /// It is refused while the family has another handle, a site, an attachment or an inline slot.
    ///
    /// # Safety
    /// Unless it is refused: each call through the family's entries and attachments, dropped as they
    /// are, has reached its callee or ended, and that happens before this. A call that is in the
    /// resolver has not, though that is a safepoint. No thread starts another.
    pub unsafe fn retire(mut self) -> Result<(), NotRetired> {
        let has_clones = self.has_clones();
        if let Err(error) = self.core().check_unused(has_clones) {
            return Err(NotRetired { family: self, error });
        }
        // SAFETY: this is the only handle, and the caller vouches for calls.
        unsafe { self.engine_core().retire_family(self.core()) };
        Ok(())
    }
}

impl fmt::Display for NotRetired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for NotRetired {}
