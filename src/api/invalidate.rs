//! Removing cached answers, with a point at which the removal is complete.

use std::fmt;
use std::sync::Arc;

use crate::cache::index::Filter;
use crate::runtime::engine::Shared;
use crate::runtime::state::State;
use crate::stubs::action::Exit;
use crate::{Action, Case, CodePtr, Error, Family, Site, SiteId};

/// Which of a family's cached answers to remove.
#[derive(Clone)]
pub struct Scope<'a>(Selection<'a>);

#[derive(Clone, Copy)]
enum Selection<'a> {
    Indexed(Filter, Cause),
    Site(&'a Site),
    Matching(&'a dyn Fn(&Case) -> bool),
}

impl<'a> Scope<'a> {
    /// Every answer.
    pub fn all() -> Scope<'a> {
        Scope(Selection::Indexed(Filter::All, Cause::All))
    }

    /// The answers for `key`: a class that changed, moved or died.
    pub fn key(key: u64) -> Scope<'a> {
        Scope(Selection::Indexed(Filter::Key(key), Cause::Key))
    }

    /// The answers for `selector`. This covers subclasses that inherit a changed method.
    pub fn selector(selector: u64) -> Scope<'a> {
        Scope(Selection::Indexed(Filter::Selector(selector), Cause::Selector))
    }

    /// The answer for `selector` and `key`.
    pub fn pair(selector: u64, key: u64) -> Scope<'a> {
        Scope(Selection::Indexed(Filter::Pair { selector, key }, Cause::Pair))
    }

    /// The answers that call `code`, with any data word or none.
    pub fn target(code: impl Into<CodePtr>) -> Scope<'a> {
        Scope(Selection::Indexed(Filter::Target(code.into().0), Cause::Target))
    }

    /// The answers that [depend on](Action::depends_on) `token`.
    pub fn token(token: u64) -> Scope<'a> {
        Scope(Selection::Indexed(Filter::Token(token), Cause::Token))
    }

    /// The cases of `site`, and what the hashed table has for its selector.
    pub fn site(site: &'a Site) -> Scope<'a> {
        Scope(Selection::Site(site))
    }

    /// The answers for each selector and key that `predicate` accepts a case of. It is shown what
    /// [`Family::visit`] shows, with no lock held, so this costs in proportion to all that is cached.
    pub fn matching(predicate: &'a dyn Fn(&Case) -> bool) -> Scope<'a> {
        Scope(Selection::Matching(predicate))
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Selection::Indexed(filter, _) => filter.fmt(f),
            Selection::Site(site) => site.fmt(f),
            Selection::Matching(_) => f.write_str("Matching"),
        }
    }
}

/// The kind of [`Scope`] that an invalidation had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// [`Scope::all`].
    All,
    /// [`Scope::key`].
    Key,
    /// [`Scope::selector`].
    Selector,
    /// [`Scope::pair`].
    Pair,
    /// [`Scope::target`].
    Target,
    /// [`Scope::token`].
    Token,
    /// [`Scope::site`].
    Site,
    /// [`Scope::matching`].
    Matching,
}

pub(crate) const CAUSES: usize = Cause::Matching as usize + 1;

/// A site whose cases an invalidation changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Affected {
    /// Its [`Site::id`].
    pub site: SiteId,
    /// Its [user word](crate::SiteOptions::user_word).
    pub user_word: u64,
}

/// What an invalidation changed, so that a JIT that inlined from a profile can deoptimise.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Each site whose profile had a case that was removed or changed, once.
    pub sites: Vec<Affected>,
}

/// Invalidations, of any of one engine's families, that share one barrier.
///
/// They apply in order, so a later `replace` or `retarget` also moves what an earlier one made.
/// Each edits sites at once, but another thread may go on running a removed action until
/// [`finish`](Self::finish) returns. Dropping the batch finishes it too, and ignores an error.
/// A handle of another engine or family is refused with [`Error::WrongOwner`].
#[must_use = "a batch is complete only once it is finished"]
pub struct Batch<'a> {
    shared: &'a Arc<Shared>,
    affected: Vec<Affected>,
    /// The latest edit, by any thread, that the barrier has to cover.
    unsettled: Option<u64>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(shared: &'a Arc<Shared>) -> Batch<'a> {
        Batch { shared, affected: Vec::new(), unsettled: None }
    }

    /// Adds a [`Family::invalidate`].
    pub fn invalidate(&mut self, family: &Family, scope: Scope<'_>) -> Result<(), Error> {
        let id = family.core().id;
        match scope.0 {
            Selection::Indexed(filter, cause) => self
                .edit(family, |state, affected| state.invalidate(id, &[filter], cause, affected)),
            Selection::Site(site) if !std::ptr::eq(site.family().core(), family.core()) => {
                Err(Error::WrongOwner { why: "the site belongs to another family" })
            }
            Selection::Site(site) => {
                self.edit(family, |state, affected| state.invalidate_site(site.index(), affected))
            }
            Selection::Matching(predicate) => {
                // By pair, so that an answer copied or retargeted meanwhile does not escape.
                let mut pairs = Vec::new();
                family.visit(|case @ &Case { selector, key, .. }| {
                    pairs.extend(predicate(case).then_some(Filter::Pair { selector, key }));
                });
                self.edit(family, |state, affected| {
                    state.invalidate(id, &pairs, Cause::Matching, affected);
                })
            }
        }
    }

    /// Adds a [`Family::retarget`].
    pub fn retarget(
        &mut self,
        family: &Family,
        old: impl Into<CodePtr>,
        new: impl Into<CodePtr>,
    ) -> Result<(), Error> {
        let (id, filter, code) = (family.core().id, Filter::Target(old.into().0), new.into().0);
        let moved = |exit| match exit {
            Exit::CallWithData { data, .. } => Exit::CallWithData { code, data },
            _ => Exit::Call { code },
        };
        self.edit(family, |state, affected| state.retarget(id, filter, moved, affected))
    }

    /// Adds a [`Family::replace`].
    pub fn replace(&mut self, family: &Family, old: Action, new: Action) -> Result<(), Error> {
        let (id, filter) = (family.core().id, Filter::Exit(old.0));
        self.edit(family, |state, affected| state.retarget(id, filter, |_| new.0, affected))
    }

    /// Adds a [`Site::reset`].
    pub fn reset(&mut self, site: &Site) -> Result<(), Error> {
        self.edit(site.family(), |state, affected| {
            if state.reset(site.index()) {
                affected.push(state.affected(site.index()));
            }
        })
    }

    fn edit(
        &mut self,
        family: &Family,
        edit: impl FnOnce(&mut State, &mut Vec<Affected>),
    ) -> Result<(), Error> {
        if !Arc::ptr_eq(self.shared, family.shared()) {
            return Err(Error::WrongOwner { why: "the family belongs to another engine" });
        }
        self.shared.edit(|state| {
            edit(state, &mut self.affected);
            // Even with nothing to remove: another thread may have removed it and not yet waited.
            self.unsettled = Some(state.space.edits);
        });
        Ok(())
    }

    /// Waits until no call that starts later, on any thread, can run a removed action.
    ///
    /// The only error is a host that has begun to refuse the barrier. The answers are removed all
    /// the same, but other threads may not have noticed yet.
    pub fn finish(mut self) -> Result<Report, Error> {
        self.complete()?;
        let mut sites = std::mem::take(&mut self.affected);
        sites.sort_unstable();
        sites.dedup();
        Ok(Report { sites })
    }

    fn complete(&mut self) -> Result<(), Error> {
        self.unsettled.take().map_or(Ok(()), |edit| self.shared.settle(edit))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let _ = self.complete();
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("affected", &self.affected).finish_non_exhaustive()
    }
}
