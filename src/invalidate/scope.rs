//! The VM's way to say which answers an invalidation removes.

use std::fmt;

use crate::address::CodePtr;
use crate::observe::{Case, Cause};
use crate::selection::Selection;
use crate::site::Site;

/// Which of a family's cached answers to remove.
#[derive(Clone)]
pub struct Scope<'a>(pub(super) ScopeKind<'a>);

#[derive(Clone)]
pub(super) enum ScopeKind<'a> {
    /// The answers that an index can find, and the cause to report for them.
    Indexed(Selection, Cause),
    Site(&'a Site),
    Matching(&'a dyn Fn(&Case) -> bool),
}

impl<'a> Scope<'a> {
    /// Every answer.
    pub fn all() -> Scope<'a> {
        Scope(ScopeKind::Indexed(Selection::All, Cause::All))
    }

    /// The answers for `key`: a class that changed, moved or died. With
    /// [two keys](crate::FamilyBuilder::second_key), it may be either.
    pub fn key(key: u64) -> Scope<'a> {
        Scope(ScopeKind::Indexed(Selection::Key(key), Cause::Key))
    }

    /// The answers for `selector`. This covers subclasses that inherit a changed method, and
    /// a selector that [came in a register](crate::FamilyBuilder::second_selector).
    pub fn selector(selector: u64) -> Scope<'a> {
        Scope(ScopeKind::Indexed(Selection::Selector(selector), Cause::Selector))
    }

    /// The answers that both [`selector`](Self::selector) and [`key`](Self::key) would remove.
    pub fn pair(selector: u64, key: u64) -> Scope<'a> {
        Scope(ScopeKind::Indexed(Selection::Pair { selector, key }, Cause::Pair))
    }

    /// The answers that call `code`, with any data word or none, or have it as an operand
    /// whose role is [code](crate::Role::Code).
    pub fn target(code: impl Into<CodePtr>) -> Scope<'a> {
        Scope(ScopeKind::Indexed(Selection::Target(code.into().0), Cause::Target))
    }

    /// The answers that [depend on](crate::Action::depends_on) `token`.
    pub fn token(token: u64) -> Scope<'a> {
        Scope(ScopeKind::Indexed(Selection::Token(token), Cause::Token))
    }

    /// The cases of `site`, and what the hashed table has for its selector: if the site is
    /// [bound to a key](crate::SiteOptions::bound_to_key), for that key only.
    ///
    /// Every other site keeps its own cases. That includes a megamorphic site, which may use its
    /// cases again when it counts or is reordered. So if a method has changed, and another site may
    /// have met it, use [`selector`](Self::selector) or [`pair`](Self::pair).
    pub fn site(site: &'a Site) -> Scope<'a> {
        Scope(ScopeKind::Site(site))
    }

    /// The answers for each selector and key that `predicate` accepts a case of. It is shown what
    /// [`Family::visit`](crate::Family::visit) shows, with no lock held, so this costs in
    /// proportion to all that is cached.
    pub fn matching(predicate: &'a dyn Fn(&Case) -> bool) -> Scope<'a> {
        Scope(ScopeKind::Matching(predicate))
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            ScopeKind::Indexed(selection, _) => selection.fmt(f),
            ScopeKind::Site(site) => site.fmt(f),
            ScopeKind::Matching(_) => f.write_str("Matching"),
        }
    }
}
