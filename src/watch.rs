//! Watches: what optimised code has assumed, and the gates that stop it once that no longer holds.
//!
//! A watch holds answers and tokens. Each of them is a *condition* in some family.
//!
//! # Rule `watches`
//!
//! **An invalidation fires every watch that holds something which it matches.**
//!
//! - A sweep comes to the conditions last. The exception is a sweep that edits only one shard, and
//!   holds that shard's lock throughout.
//! - To *fire* a watch is to close its gates, the *watchpoints*. The sweep does so before it
//!   unlocks the family. A watch that has fired stays fired, and its gates never open again.
//! - An answer is added to a watch only while a site or a table still has it, and with the lock of
//!   that site or table held.
//! - An answer is refused if any invalidation that could have matched it has begun since the VM
//!   read it. That allows for whatever tokens or binding the answer had when it was read.
//! - The VM watches a token *before* it reads what the token stands for.
//!
//! ## Why a watch loses no redefinition
//!
//! Suppose that the VM reads an answer and then adds it to a watch, and that an invalidation
//! matches the answer. The invalidation began at one of three times:
//!
//! - Before the reading. Then it had not yet swept the site. If it has done so by the adding, the
//!   answer is gone or has been resolved afresh. If not, it comes to the watches later.
//! - Between the reading and the adding. Then the history shows it, and the answer is refused.
//!   After more than the 256 invalidations that the history keeps, the answer is refused anyway.
//! - After the adding. Then it finds the watch.
//!
//! A second invalidation of the same answer may find nothing left to fire. But the first closed the
//! gates under a lock that the second then took, so the second's barrier covers the closing.

mod conditions;

pub use conditions::{Assumer, Conditions};

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use crate::address::{CodePtr, ExecAddr};
use crate::arch::host::site::BRANCH_BYTES;
use crate::cache::Cases;
use crate::engine::{Engine, EngineCore, FamilyRef};
use crate::error::Error;
use crate::family::{Family, FamilyCore, FamilyState};
use crate::id::ConditionId;
use crate::jit::Code;
use crate::link::{AttachPlace, WatchState};
use crate::memory::CodeWriter;
use crate::observe::Case;
use crate::selection::Selection;
use crate::site::Site;
use conditions::Assumption;

/// Answers and tokens, of any of an engine's families, that the VM has built upon. Clones are
/// handles to the same watch.
///
/// The first invalidation that matches one of them *fires* it, for good: its
/// [report](crate::Report::watches) names the watch, and its [watchpoints](Self::attach) close.
/// That is so whatever has become of the sites and the tables. A [reset](Site::reset) fires nothing,
/// and nor does an answer's being forgotten or evicted.
#[derive(Clone)]
pub struct Watch(Arc<WatchCore>);

/// What a [`Watch`] is a handle to. Dropping it takes its conditions out of their families.
struct WatchCore {
    engine: Arc<EngineCore>,
    state: Arc<WatchState>,
    /// Each condition, with the family that has it. That family may be retired first (rule
    /// `retiring-families`). This is locked only under a family's lock, so a fork never finds it
    /// held.
    conditions: Mutex<Vec<(FamilyRef, ConditionId)>>,
}

impl WatchCore {
    /// Adds a condition to `family`, whose locked state is `state`.
    fn add(&self, family: &FamilyCore, state: &mut FamilyState, assumption: Assumption) {
        let id = state.conditions.add(Assumer::Watch(Arc::clone(&self.state)), assumption);
        self.conditions
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((family.reference(), id));
    }
}

impl Drop for WatchCore {
    fn drop(&mut self) {
        let conditions = self.conditions.get_mut().unwrap_or_else(PoisonError::into_inner);
        for &(family, id) in conditions.iter() {
            let family = self.engine.lock_families().find(family);
            if let Some(family) = family {
                family.lock().conditions.remove(id);
            }
        }
    }
}

impl Engine {
    /// A watch that holds nothing yet. A report knows it by `user_word`.
    pub fn watch(&self, user_word: u64) -> Watch {
        Watch(Arc::new(WatchCore {
            engine: Arc::clone(&self.core),
            state: Arc::new(WatchState::new(user_word)),
            conditions: Mutex::default(),
        }))
    }
}

impl Watch {
    /// Watches a case from the [profile](Site::profile) of `site`, with the tokens that it depends
    /// on.
    ///
    /// No redefinition since the profile was read is lost: either this gives [`Error::StaleCase`]
    /// and adds nothing, or the watch fires. It errs towards stale, so add a case soon after
    /// reading it. Any token's invalidation makes one stale, as do a [visit](Family::visit), a
    /// [relocation](Family::relocate), `Scope::matching`, a reset for its selector, 256
    /// invalidations of any kind, and at a site that has ever been bound that of any key. So is a
    /// case that the site has [forgotten](crate::FamilyBuilder::recovery) since.
    pub fn add_case(&self, site: &Site, case: &Case) -> Result<(), Error> {
        self.check_engine(site.family())?;
        let family = site.family().core();
        let index = site.cell().index();
        // Both stay locked while the answer is copied to the watch, so a sweep finds it in one or
        // the other.
        let shard = site.lock_shard();
        let mut state = family.lock();
        let assumptions =
            assumptions_of(case, family, shard.cache.case_set(index).cases(), &state)?;

        // The answer is cached now. But since the profile was read it may have been removed and
        // resolved again, with other tokens or another binding, and the case does not say which it
        // had.
        let may_have_removed = |selection: &Selection| match selection {
            Selection::Token(_) => true,
            Selection::Key(_) | Selection::Pair { .. } if shard.cache.has_been_bound(index) => true,
            _ => assumptions.iter().any(|assumption| assumption.is_in(selection)),
        };
        if safeguard!(
            "watch-ignores-history",
            state.history.any_since(case.stamp, may_have_removed)
        ) {
            return Err(Error::StaleCase);
        }
        for assumption in assumptions {
            self.0.add(family, &mut state, assumption);
        }
        Ok(())
    }

    /// Fires when `family` invalidates [`Scope::token`](crate::Scope::token) for `token`, or
    /// everything. Add it first, and only then read what the token stands for.
    pub fn add_token(&self, family: &Family, token: u64) -> Result<(), Error> {
        self.check_engine(family)?;
        let assumption = Assumption { answer: None, tokens: [token].into() };
        self.0.add(family.core(), &mut family.core().lock(), assumption);
        Ok(())
    }

    /// Whether it has fired. This is one load.
    #[inline]
    pub fn has_fired(&self) -> bool {
        self.0.state.has_fired()
    }

    /// Makes a watchpoint of the gate at `offset` in `code`: one from
    /// [`Sequence::gate`](crate::Sequence::gate). It falls through until the watch fires, and then
    /// jumps to `target`. Either way it changes no register and no flag.
    ///
    /// Attach before the code can run, then [publish](Code::publish) it. Once the invalidation has
    /// returned, no thread passes the gate; one that is already past it goes on.
    pub fn attach(
        &self,
        code: &Code,
        offset: usize,
        target: impl Into<JumpTarget>,
    ) -> Result<Watchpoint, Error> {
        let target = match target.into() {
            JumpTarget::Offset(offset) => code.at(offset)?,
            JumpTarget::Address(address) => address,
        };
        self.attach_at(&code.place(&self.0.engine, offset, BRANCH_BYTES)?, target)
    }

    /// As [`attach`](Self::attach), for a gate in the VM's own memory, which `writer` writes.
    /// Afterwards use [`Engine::publish`].
    ///
    /// # Safety
    /// The gate is as [`Site::attach_foreign`] requires of a branch.
    pub unsafe fn attach_foreign(
        &self,
        gate: *const u8,
        target: impl Into<CodePtr>,
        writer: &CodeWriter,
    ) -> Result<Watchpoint, Error> {
        // SAFETY: these are the caller's conditions.
        self.attach_at(&unsafe { AttachPlace::foreign(gate, BRANCH_BYTES, writer) }, target.into())
    }

    fn attach_at(&self, place: &AttachPlace, target: CodePtr) -> Result<Watchpoint, Error> {
        let code = self.0.engine.machine_code()?;
        let serial = code.attach_watchpoint(&self.0.state, place, ExecAddr::new(target.0))?;
        Ok(Watchpoint { watch: self.clone(), at: place.range().start, serial })
    }

    fn check_engine(&self, family: &Family) -> Result<(), Error> {
        if !Arc::ptr_eq(&self.0.engine, family.engine_core()) {
            return Err(Error::WrongOwner { why: "the family belongs to another engine" });
        }
        Ok(())
    }
}

/// What code that was built upon `case` assumes, with the tokens that the answer has now. It fails
/// unless the answer is still in the site's `cases` or in the hashed table.
fn assumptions_of(
    case: &Case,
    family: &FamilyCore,
    cases: Cases<'_>,
    state: &FamilyState,
) -> Result<Vec<Assumption>, Error> {
    let assume = |key, tokens| Assumption {
        answer: Some((family.subject(case.selector, key), case.action)),
        tokens,
    };
    let is_in_site = cases.selector == case.selector
        && cases.answers().any(|answer| answer == (case.keys(), case.action));
    if is_in_site {
        // What a bound site's receivers run is the answer for the key of its binding, so that is
        // assumed too.
        let binding_key = cases.binding().map(|(key, _)| key).filter(|&key| key != case.keys());
        let keys = binding_key.into_iter().chain([case.keys()]);
        return Ok(keys.map(|key| assume(key, cases.tokens_of(key).collect())).collect());
    }
    match state.tables.get(case.selector, case.keys()) {
        Some(answer) if answer.case.action == case.action => {
            Ok(vec![assume(case.keys(), answer.tokens.clone())])
        }
        _ => {
            mutant!("watch-ignores-site", { return Ok(vec![assume(case.keys(), Box::default())]) });
            Err(Error::StaleCase)
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.state.fmt(f)
    }
}

/// Where a [watchpoint](Watch::attach) jumps to. A `usize` converts to an offset, and a pointer to an
/// address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JumpTarget {
    /// An offset in the watchpoint's own [`Code`].
    Offset(usize),
    /// Code elsewhere within branch range, such as a routine that many functions share.
    Address(CodePtr),
}

impl From<usize> for JumpTarget {
    fn from(offset: usize) -> JumpTarget {
        JumpTarget::Offset(offset)
    }
}

impl<T: Into<CodePtr>> From<T> for JumpTarget {
    fn from(address: T) -> JumpTarget {
        JumpTarget::Address(address.into())
    }
}

/// A gate that a [`Watch`] closes, and that keeps the watch alive. Drop it before the code is freed
/// or moved. That closes it too, since nothing would afterwards.
#[must_use = "dropping a watchpoint closes it"]
pub struct Watchpoint {
    watch: Watch,
    at: ExecAddr,
    serial: u64,
}

impl Drop for Watchpoint {
    fn drop(&mut self) {
        let code = self.watch.0.engine.machine_code().expect("an engine that has had a watchpoint");
        code.detach_watchpoint(self.at, self.serial);
    }
}

impl fmt::Debug for Watchpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watchpoint").field("at", &self.at).field("watch", &self.watch).finish()
    }
}
