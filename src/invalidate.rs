//! Invalidation: removing or changing cached answers, with a point at which that is complete.
//!
//! It has two halves (rule `invalidation-completes`):
//!
//! 1. A *sweep* takes the answers out of everything that holds them, and patches each affected call
//!    so that it misses. It is in `invalidate/sweep.rs`.
//! 2. A *barrier* makes every core drop the instructions that it has already fetched. Until then
//!    another thread could still follow an old branch into an old stub.
//!
//! A [`Batch`] is any number of sweeps and at most one barrier: none is needed if no code has been
//! edited since the last. Nothing is freed here: the old stubs and case sets become garbage, for
//! `engine/reclaim.rs`.

mod scope;
mod sweep;

pub use scope::Scope;
pub use sweep::Sweep;

use std::fmt;
use std::sync::Arc;

use crate::address::CodePtr;
use crate::engine::{After, EngineCore};
use crate::error::Error;
use crate::family::Family;
use crate::observe::{Affected, Case, Cause};
use crate::selection::{Replacement, Selection};
use crate::site::Site;
use crate::stubs::action::Action;
use scope::ScopeKind;
use sweep::list_answers;

impl Family {
    /// Removes the cached answers in `scope`. Update the VM's own classes and tables first.
    ///
    /// Once it returns, no call that starts later, on any thread, runs a removed action. It needs
    /// no code memory, and costs in proportion to what it removes. For a [pair](Scope::pair), the
    /// cost follows the number of answers for its key or for its selector, whichever is smaller.
    /// See [`Batch`] for the errors, and to share one barrier among several.
    pub fn invalidate(&self, scope: Scope<'_>) -> Result<Report, Error> {
        let mut batch = self.engine().batch();
        batch.invalidate(self, scope)?;
        batch.finish()
    }

    /// Sends every cached call of `old` to `new`, keeping cases, other operands, tokens and
    /// profiles. It completes as [`invalidate`](Self::invalidate) does. While unreclaimed memory is
    /// over the [budget](crate::EngineBuilder::budget) it removes the cases instead.
    pub fn retarget(
        &self,
        old: impl Into<CodePtr>,
        new: impl Into<CodePtr>,
    ) -> Result<Report, Error> {
        let mut batch = self.engine().batch();
        batch.retarget(self, old, new)?;
        batch.finish()
    }

    /// As [`retarget`](Self::retarget), for one exact action: a method that leaves the shared
    /// interpreter entry, or a constant that has moved.
    pub fn replace(&self, old: Action, new: Action) -> Result<Report, Error> {
        let mut batch = self.engine().batch();
        batch.replace(self, old, new)?;
        batch.finish()
    }

    /// Shows a collector each distinct cached or [watched](crate::Watch) answer, with its keys and
    /// operands.
    ///
    /// No lock is held while `visitor` runs. An answer that is being resolved meanwhile is not
    /// shown, and so will not be cached.
    pub fn visit(&self, mut visitor: impl FnMut(&Case)) {
        let cases = list_answers(self.core());
        // A site may just have forgotten an answer, and another core still have its old branch. If
        // the host refuses the barrier, the next invalidation or epoch says so.
        _ = safeguard!("visit-with-no-barrier", self.core().shared().settle_all(), mutant = Ok(()));
        for case in cases {
            visitor(&case);
        }
    }
}

/// What an invalidation changed, so that a JIT that inlined from a profile can deoptimise.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Each site whose profile had a case that was removed or changed, once. That includes a case
    /// which the VM has read there, and which the site has since forgotten.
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
    /// What has changed so far. A site may be in it more than once.
    report: Report,
    /// A sweep has begun since the last barrier.
    must_settle: bool,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(engine: &'a Arc<EngineCore>) -> Batch<'a> {
        Batch {
            engine,
            report: Report { sites: Vec::new(), watches: Vec::new() },
            must_settle: false,
        }
    }

    /// Adds a [`Family::invalidate`].
    pub fn invalidate(&mut self, family: &Family, scope: Scope<'_>) -> Result<(), Error> {
        match scope.0 {
            ScopeKind::Indexed(selection, cause) => {
                self.sweep(family, |sweep| sweep.invalidate(&selection, cause))
            }
            ScopeKind::Site(site) => {
                if !std::ptr::eq(site.family().core(), family.core()) {
                    return Err(Error::WrongOwner { why: "the site belongs to another family" });
                }
                self.sweep(family, |sweep| sweep.invalidate_site(site.cell()))
            }
            ScopeKind::Matching(predicate) => self.sweep(family, |sweep| {
                // The predicate is the VM's code, so it is shown a list, with no lock held. The
                // sweep then goes by selector and key, so that an answer which is retargeted
                // meanwhile does not escape.
                let matching = list_answers(family.core()).into_iter().filter(predicate);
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
        let CodePtr(old) = old.into();
        let CodePtr(new) = new.into();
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

    /// Has `run` sweep the family. Then it adds what changed to the report, and tells the event
    /// hook.
    pub(crate) fn sweep(
        &mut self,
        family: &Family,
        run: impl FnOnce(&mut Sweep<'_>),
    ) -> Result<(), Error> {
        if !Arc::ptr_eq(self.engine, family.engine_core()) {
            return Err(Error::WrongOwner { why: "the family belongs to another engine" });
        }
        // The batch must settle all edits so far, even if the sweep finds nothing. Another thread
        // may have removed the same answers, and not yet waited for its own barrier.
        safeguard!("batch-with-no-barrier", self.must_settle = true);
        let mut sweep = Sweep::new(family.core());
        run(&mut sweep);

        self.report.sites.append(&mut sweep.affected());
        self.report.watches.append(&mut sweep.fired);
        self.engine.shared.notify(&sweep.events);
        Ok(())
    }

    /// Waits until no call that starts later, on any thread, can run a removed action.
    ///
    /// The only error is a host that has begun to refuse the barrier. The answers are removed all
    /// the same, but other threads may not have noticed yet. There is then no report, and a later
    /// one does not name these sites and watches. So take any site to be affected, and ask each
    /// watch whether it [has fired](crate::Watch::has_fired).
    pub fn finish(mut self) -> Result<Report, Error> {
        self.settle()?;
        self.engine.tidy_if_due(After::Edit);
        let mut sites = std::mem::take(&mut self.report.sites);
        sites.sort_unstable();
        sites.dedup();
        Ok(Report { sites, watches: std::mem::take(&mut self.report.watches) })
    }

    fn settle(&mut self) -> Result<(), Error> {
        mutant!("no-barrier-if-nothing-removed", {
            self.must_settle &= !self.report.sites.is_empty()
        });
        if std::mem::take(&mut self.must_settle) { self.engine.shared.settle_all() } else { Ok(()) }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        // A thread that is unwinding already knows that its work is incomplete, and a second panic
        // would abort. The next invalidation or epoch tries the barrier again.
        if let Err(error) = self.settle()
            && !std::thread::panicking()
        {
            panic!("picache: a batch was dropped, and could not be completed: {error}");
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("affected", &self.report.sites).finish_non_exhaustive()
    }
}
