//! What a site has seen: the input for an optimising tier.

use std::fmt;

use crate::stubs::action::Action;
use crate::stubs::key::Keys;

/// How a site dispatches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SiteState {
    /// It has no cases, so the next call misses.
    Unlinked,
    /// One guard.
    Monomorphic,
    /// Two or more guards.
    Polymorphic,
    /// One action for every receiver.
    Bound,
    /// Megamorphic, through the receiver's vtable.
    Vtable,
    /// Megamorphic, through the receiver's itable.
    Itable,
    /// Megamorphic, through the family's hashed table.
    Hashed,
}

/// The number of states.
pub const STATES: usize = SiteState::Hashed as usize + 1;

impl SiteState {
    /// Whether the site has met too many receivers, or invalidations, for guards.
    pub fn is_megamorphic(self) -> bool {
        matches!(self, SiteState::Vtable | SiteState::Itable | SiteState::Hashed)
    }
}

impl fmt::Display for SiteState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            SiteState::Unlinked => "unlinked",
            SiteState::Monomorphic => "monomorphic",
            SiteState::Polymorphic => "polymorphic",
            SiteState::Bound => "bound",
            SiteState::Vtable => "vtable",
            SiteState::Itable => "itable",
            SiteState::Hashed => "hashed",
        })
    }
}

/// A cached answer.
#[derive(Clone, Copy, Debug, Eq)]
#[non_exhaustive]
pub struct Case {
    /// The selector that it answers.
    pub selector: u64,
    /// The key that it answers.
    pub key: u64,
    /// The second word that it answers, or zero in a family with one.
    pub second_key: u64,
    /// The answer.
    pub action: Action,
    /// In the profile of a site that has counted, its calls with this key. Racing threads may lose
    /// some.
    pub calls: Option<u64>,
    /// The family's count of invalidations when the case was read, for
    /// [`Watch::add_case`](crate::Watch::add_case). It is no part of equality. Only the C API names
    /// it, and it may change in any release.
    #[doc(hidden)]
    pub stamp: u64,
}

impl Case {
    /// A case with no calls and the earliest stamp. It is only for the C API, and it may change in
    /// any release.
    #[doc(hidden)]
    pub fn new(selector: u64, key: u64, second_key: u64, action: Action) -> Case {
        Case { selector, key, second_key, action, calls: None, stamp: 0 }
    }

    pub(crate) fn of(selector: u64, key: Keys, action: Action) -> Case {
        Case::new(selector, key.first, key.second, action)
    }

    pub(crate) fn keys(&self) -> Keys {
        Keys { first: self.key, second: self.second_key }
    }
}

impl PartialEq for Case {
    fn eq(&self, other: &Case) -> bool {
        let parts = |case: &Case| (case.selector, case.keys(), case.action, case.calls);
        parts(self) == parts(other)
    }
}

/// What a site has seen. The same calls give the same profile by every way in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// How it dispatches now.
    pub state: SiteState,
    /// Its cases, in the order of their guards. A megamorphic site has those that it met first,
    /// up to its limit, and while it counts a common receiver takes the place of a rare one. A
    /// bound site has the receivers that it counted, or else its binding.
    pub cases: Vec<Case>,
    /// If the site has counted, the calls that no case accounts for.
    pub other_calls: Option<u64>,
    /// How often it asked the resolver before it was megamorphic. Later questions fill a table
    /// that sites share, and are in [`Stats::misses`](crate::Stats::misses) only.
    pub misses: u64,
    /// How often its dispatch changed.
    pub patches: u64,
}
