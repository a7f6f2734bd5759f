//! How one site differs from the default.

use crate::cache::{SiteRules, SiteSpec};
use crate::error::Error;
use crate::stubs::dispatch::{MAX_VTABLE_SLOT, Route};
use crate::stubs::plan::{Layout, MAX_GUARDS};

/// Options for [`Family::site_with`](crate::Family::site_with).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SiteOptions {
    limit: usize,
    user_word: u64,
    route: Route,
    fixed_key: Option<u64>,
    binds: bool,
    counting: bool,
}

impl Default for SiteOptions {
    fn default() -> SiteOptions {
        SiteOptions::new()
    }
}

impl SiteOptions {
    /// Up to 8 cases, then the hashed table; no counting.
    pub const fn new() -> SiteOptions {
        SiteOptions {
            limit: 8,
            user_word: 0,
            route: Route::Hashed,
            fixed_key: None,
            binds: false,
            counting: false,
        }
    }

    /// The most cases that the site compares, from 1 to 16. One more makes it megamorphic.
    pub const fn limit(self, cases: usize) -> SiteOptions {
        SiteOptions { limit: cases, ..self }
    }

    /// A word of the VM's own, handed back to the resolver and in events and reports.
    pub const fn user_word(self, word: u64) -> SiteOptions {
        SiteOptions { user_word: word, ..self }
    }

    /// When megamorphic, calls through `slot`, below 2²⁴, of the receiver's vtable.
    pub const fn vtable(self, slot: u32) -> SiteOptions {
        SiteOptions { route: Route::Vtable { slot }, ..self }
    }

    /// When megamorphic, finds `interface`, which is not zero, in the receiver's itable and calls
    /// through its `slot`.
    pub const fn itable(self, interface: u64, slot: u32) -> SiteOptions {
        SiteOptions { route: Route::Itable { interface, slot }, ..self }
    }

    /// The answer for the first receiver serves every receiver, with no guard: a final method.
    ///
    /// The site knows only that first key, so when an override appears, invalidate by selector,
    /// token, target or site. To bind before any call, use [`Site::lookup`](crate::Site::lookup).
    pub const fn bound(self) -> SiteOptions {
        SiteOptions { binds: true, ..self }
    }

    /// The answer for `key` serves every receiver, with no guard: a super send, or a name known up
    /// front. The resolver is asked about `key`, and invalidating that key unbinds the site. A
    /// family with keys of two words refuses this.
    pub const fn bound_to_key(self, key: u64) -> SiteOptions {
        SiteOptions { binds: true, fixed_key: Some(key), ..self }
    }

    /// Starts with [counting](crate::Site::set_counting) on.
    pub const fn counting(self, on: bool) -> SiteOptions {
        SiteOptions { counting: on, ..self }
    }

    /// The site that these options describe. They have been checked, or are the default.
    pub(crate) fn spec(&self, selector: u64) -> SiteSpec {
        // The receiver's tables say nothing of a fixed key.
        let route = self.fixed_key.map_or(self.route, Route::FixedKey);
        let rules = SiteRules { selector, limit: self.limit as u8, binds: self.binds, route };
        SiteSpec { rules, user_word: self.user_word, counting: self.counting }
    }

    /// Fails unless a family with this layout can have such a site.
    pub(crate) fn check(&self, Layout { vm_tables, second_key, .. }: &Layout) -> Result<(), Error> {
        if self.fixed_key.is_some() && second_key.is_some() {
            return Err(Error::InvalidKey { why: "a site cannot be bound to one word of two" });
        }
        Error::check_range("a site's limit", self.limit as u64, 1..=MAX_GUARDS as u64)?;
        let refuse = |why| Err(Error::InvalidTables { why });
        match self.route {
            Route::Hashed | Route::FixedKey(_) => Ok(()),
            Route::Vtable { .. } if vm_tables.vtable.is_none() => {
                refuse("the site names a vtable slot, but its family describes no vtable")
            }
            Route::Itable { .. } if vm_tables.itable.is_none() => {
                refuse("the site names an interface, but its family describes no itable")
            }
            Route::Itable { interface: 0, .. } => refuse("interface 0 marks an itable's end"),
            Route::Vtable { slot } | Route::Itable { slot, .. } => {
                Error::check_range("a slot", slot.into(), 0..=MAX_VTABLE_SLOT.into())
            }
        }
    }
}
