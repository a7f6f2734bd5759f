//! Removing cached answers, with a point at which the removal is complete.

mod sweep;

pub use sweep::{Sweep, affected};

use std::fmt;
use std::sync::Arc;

use crate::address::CodePtr;
use crate::engine::EngineCore;
use crate::error::Error;
use crate::family::Family;
use crate::observe::{Affected, Case, Cause};
use crate::selection::{Replacement, Selection};
use crate::site::Site;
use crate::stubs::action::Action;
use crate::words::WordRole;
use sweep::Swept;

/// Which of a family's cached answers to remove.
#[derive(Clone)]
pub struct Scope<'a>(ScopeKind<'a>);

#[derive(Clone)]
enum ScopeKind<'a> {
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

    /// The answers that [depend on](Action::depends_on) `token`.
    pub fn token(token: u64) -> Scope<'a> {
        Scope(ScopeKind::Indexed(Selection::Token(token), Cause::Token))
    }

    /// The cases of `site`, and what the hashed table has for its selector: if the site is
    /// [bound to a key](crate::SiteOptions::bound_to_key), for that key only.
    pub fn site(site: &'a Site) -> Scope<'a> {
        Scope(ScopeKind::Site(site))
    }

    /// The answers for each selector and key that `predicate` accepts a case of. It is shown what
    /// [`Family::visit`] shows, with no lock held, so this costs in proportion to all that is cached.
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

/// What an invalidation changed, so that a JIT that inlined from a profile can deoptimise.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Each site whose profile had a case that was removed or changed, once.
    pub sites: Vec<Affected>,
    /// The user word of each [`Watch`](crate::Watch) that it fired. No other report names them.
    pub watches: Vec<u64>,
}

/// Invalidations, of any of one engine's families, that share one barrier.
///
/// They apply in order, so a later `replace` or `retarget` also moves what an earlier one made.
/// Each edits sites at once, but another thread may go on running a removed action until
/// [`finish`](Self::finish) returns. A handle of another engine or family is refused with
/// [`Error::WrongOwner`].
///
/// # Panics
/// Dropping a batch finishes it too. If the host then refuses the barrier, the drop panics, since
/// the VM would otherwise go on as though no thread could run the removed actions. Call `finish` to
/// get that as an error. Do so in any code that may run during a panic, where the drop cannot panic
/// again and so reports nothing.
#[must_use = "a batch is complete only once it is finished"]
pub struct Batch<'a> {
    engine: &'a Arc<EngineCore>,
    swept: Swept,
    is_unsettled: bool,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(engine: &'a Arc<EngineCore>) -> Batch<'a> {
        Batch { engine, swept: Swept::default(), is_unsettled: false }
    }

    /// Adds a [`Family::invalidate`].
    pub fn invalidate(&mut self, family: &Family, scope: Scope<'_>) -> Result<(), Error> {
        match scope.0 {
            ScopeKind::Indexed(selection, cause) => {
                self.sweep(family, |it| it.invalidate(&selection, cause))
            }
            ScopeKind::Site(site) if !std::ptr::eq(site.family().core(), family.core()) => {
                Err(Error::WrongOwner { why: "the site belongs to another family" })
            }
            ScopeKind::Site(site) => self.sweep(family, |it| it.invalidate_site(site.cell())),
            ScopeKind::Matching(predicate) => self.sweep(family, |sweep| {
                // By pair, so that an answer copied or retargeted meanwhile does not escape.
                let matching = family.core().answers().into_iter().filter(predicate);
                let pairs = matching.map(|case| (case.selector, case.keys())).collect();
                sweep.invalidate(&Selection::Pairs(Arc::new(pairs)), Cause::Matching);
            }),
        }
    }

    /// Adds a [`Family::retarget`].
    pub fn retarget(
        &mut self,
        family: &Family,
        old: impl Into<CodePtr>,
        new: impl Into<CodePtr>,
    ) -> Result<(), Error> {
        let (old, new) = (old.into().0, new.into().0);
        self.sweep(family, |sweep| {
            sweep.retarget(&Selection::Target(old), Replacement::Code { old, new })
        })
    }

    /// Adds a [`Family::replace`].
    pub fn replace(&mut self, family: &Family, old: Action, new: Action) -> Result<(), Error> {
        if !family.core().layout().handlers.has(new.handler) {
            return Err(Error::WrongOwner {
                why: "the new action's handler belongs to another family",
            });
        }
        self.sweep(family, |sweep| {
            sweep.retarget(&Selection::Action(old), Replacement::Action(new))
        })
    }

    /// Adds a [`Site::reset`].
    pub fn reset(&mut self, site: &Site) -> Result<(), Error> {
        self.sweep(site.family(), |sweep| sweep.reset(site.cell()))
    }

    /// # Safety
    /// As for [`Family::relocate`].
    pub(crate) unsafe fn relocate(
        &mut self,
        family: &Family,
        moved: impl FnMut(WordRole, u64) -> Option<u64>,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise is the same, and the batch ends with the barrier.
        self.sweep(family, |sweep| unsafe { sweep.relocate(moved) })
    }

    fn sweep(&mut self, family: &Family, run: impl FnOnce(Sweep<'_>)) -> Result<(), Error> {
        if !Arc::ptr_eq(self.engine, family.engine_core()) {
            return Err(Error::WrongOwner { why: "the family belongs to another engine" });
        }
        // Even with nothing to remove: another thread may have removed it and not yet waited.
        self.is_unsettled = !mutant!("batch-with-no-barrier");
        run(Sweep { engine: self.engine, family: family.core(), swept: &mut self.swept });
        Ok(())
    }

    /// Waits until no call that starts later, on any thread, can run a removed action.
    ///
    /// The only error is a host that has begun to refuse the barrier. The answers are removed all
    /// the same, but other threads may not have noticed yet.
    pub fn finish(mut self) -> Result<Report, Error> {
        self.complete()?;
        let Swept { mut sites, watches, .. } = std::mem::take(&mut self.swept);
        sites.sort_unstable();
        sites.dedup();
        Ok(Report { sites, watches })
    }

    fn complete(&mut self) -> Result<(), Error> {
        if mutant!("no-barrier-if-nothing-removed") && self.swept.sites.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut self.is_unsettled) {
            self.engine.settle(self.engine.last_edit())
        } else {
            Ok(())
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        // A thread that is unwinding already knows that its work is incomplete, and a second panic
        // would abort. The next invalidation or epoch tries the barrier again.
        if let Err(error) = self.complete()
            && !std::thread::panicking()
        {
            panic!("picache: a batch was dropped, and could not be completed: {error}");
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("affected", &self.swept.sites).finish_non_exhaustive()
    }
}
