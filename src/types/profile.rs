//! What a site has seen: the input for an optimising tier.

use std::fmt;

use super::action::Action;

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

pub(crate) const STATES: usize = SiteState::Hashed as usize + 1;

impl SiteState {
    /// Whether the site has given up on guards until it is [reset](crate::Site::reset).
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Case {
    /// The selector that it answers.
    pub selector: u64,
    /// The key that it answers.
    pub key: u64,
    /// The answer.
    pub action: Action,
    /// In the profile of a site that has counted, its calls with this key. Racing threads may lose
    /// some.
    pub calls: Option<u64>,
}

/// What a site has seen. The same calls give the same profile by every way in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// How it dispatches now.
    pub state: SiteState,
    /// Its cases, in the order of their guards. A megamorphic site has those that it met first,
    /// up to its limit. A bound site has the receivers that it counted, or else its binding.
    pub cases: Vec<Case>,
    /// If the site has counted, the calls that no case accounts for.
    pub other_calls: Option<u64>,
    /// How often it asked the resolver before it was megamorphic. Later questions fill a table
    /// that sites share, and are in [`Stats::misses`](crate::Stats::misses) only.
    pub misses: u64,
    /// How often its dispatch changed, for which each attachment and entry is patched.
    pub patches: u64,
}
