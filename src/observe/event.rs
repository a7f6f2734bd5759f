//! Changes to sites, as the event hook and reports give them.

use super::profile::SiteState;
use crate::id::SiteId;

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
    /// It forgot receivers that it no longer meets, as it [recovered](crate::FamilyBuilder::recovery),
    /// or it is counting and has named a common receiver in place of a rare one.
    Relearn,
}

/// Why answers were invalidated: the kind of [`Scope`](crate::Scope) that the VM gave, or the kind
/// of word that died in a [relocation](crate::Family::relocate).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// [`Scope::all`](crate::Scope::all).
    All,
    /// [`Scope::key`](crate::Scope::key), or a key died.
    Key,
    /// [`Scope::selector`](crate::Scope::selector), or a selector died.
    Selector,
    /// [`Scope::pair`](crate::Scope::pair).
    Pair,
    /// [`Scope::target`](crate::Scope::target).
    Target,
    /// [`Scope::token`](crate::Scope::token), or a token died.
    Token,
    /// [`Scope::site`](crate::Scope::site).
    Site,
    /// [`Scope::matching`](crate::Scope::matching).
    Matching,
    /// A [reference](crate::WordRole::Reference) in an action died. No scope has this cause.
    Reference,
}

/// The number of causes.
pub const CAUSES: usize = Cause::Reference as usize + 1;

/// A site whose cases an invalidation changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Affected {
    /// Its [`Site::id`](crate::Site::id).
    pub site: SiteId,
    /// Its [user word](crate::SiteOptions::user_word).
    pub user_word: u64,
}
