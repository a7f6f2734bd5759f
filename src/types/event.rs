//! Changes to sites, as the event hook and reports give them.

use super::id::SiteId;
use super::profile::SiteState;

/// A site's cases or stub changed. See [`EngineBuilder::on_event`](crate::EngineBuilder::on_event).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Its [`Site::id`](crate::Site::id).
    pub site: SiteId,
    /// Its [user word](crate::SiteOptions::user_word).
    pub user_word: u64,
    /// Its selector.
    pub selector: u64,
    /// Its state before.
    pub from: SiteState,
    /// Its state after, which may be the same.
    pub to: SiteState,
    /// Why it changed.
    pub reason: Reason,
}

/// Why a site changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// It met a new receiver.
    Miss,
    /// An invalidation removed cases.
    Invalidated(Cause),
    /// An invalidation took it to its [relink limit](crate::FamilyBuilder::relink_limit).
    Storm,
    /// [`Family::retarget`](crate::Family::retarget) or [`replace`](crate::Family::replace).
    Retarget,
    /// [`Site::reset`](crate::Site::reset).
    Reset,
    /// [`Site::reorder`](crate::Site::reorder).
    Reorder,
    /// [`Site::set_counting`](crate::Site::set_counting).
    Counting,
}

/// The kind of [`Scope`](crate::Scope) that an invalidation had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// [`Scope::all`](crate::Scope::all).
    All,
    /// [`Scope::key`](crate::Scope::key).
    Key,
    /// [`Scope::selector`](crate::Scope::selector).
    Selector,
    /// [`Scope::pair`](crate::Scope::pair).
    Pair,
    /// [`Scope::target`](crate::Scope::target).
    Target,
    /// [`Scope::token`](crate::Scope::token).
    Token,
    /// [`Scope::site`](crate::Scope::site).
    Site,
    /// [`Scope::matching`](crate::Scope::matching).
    Matching,
}

pub(crate) const CAUSES: usize = Cause::Matching as usize + 1;

/// A site whose cases an invalidation changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Affected {
    /// Its [`Site::id`](crate::Site::id).
    pub site: SiteId,
    /// Its [user word](crate::SiteOptions::user_word).
    pub user_word: u64,
}
