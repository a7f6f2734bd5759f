//! What optimised code has assumed, and the gates that stop it once that no longer holds.

mod core;
mod watches;

pub use core::WatchCore;
pub use watches::Watches;

use std::fmt;
use std::sync::Arc;

use crate::address::{CodePtr, ExecAddr};
use crate::arch::host::site::BRANCH_BYTES;
use crate::engine::Engine;
use crate::error::Error;
use crate::family::Family;
use crate::jit::{Code, Home};
use crate::memory::CodeWriter;
use crate::observe::Case;
use crate::site::Site;

/// Answers and tokens, of any of an engine's families, that the VM has built upon. Clones are handles
/// to the same watch.
///
/// The first invalidation that matches one of them *fires* it, for good: its
/// [report](crate::Report::watches) names the watch, and its [watchpoints](Self::attach) close. That
/// is so whatever has become of the sites. A [reset](Site::reset) fires nothing.
#[derive(Clone)]
pub struct Watch(Arc<WatchCore>);

impl Engine {
    /// A watch that holds nothing yet. A report knows it by `user_word`.
    pub fn watch(&self, user_word: u64) -> Watch {
        Watch(Arc::new(WatchCore::new(Arc::clone(&self.core), user_word)))
    }
}

impl Watch {
    /// Watches a case from the [profile](Site::profile) of `site`, with the tokens that it depends on.
    ///
    /// No redefinition since the profile was read is lost: either this gives [`Error::StaleCase`] and
    /// adds nothing, or the watch fires. It errs towards stale, so add a case soon after reading it.
    /// Any token's invalidation makes one stale, as do a [visit](Family::visit), `Scope::matching`, a
    /// reset for its selector, 256 invalidations of any kind, and at a bound site that of any key.
    pub fn add_case(&self, site: &Site, case: &Case) -> Result<(), Error> {
        self.check_engine(site.family())?;
        self.0.add_case(site.family().core(), site.cell(), case)
    }

    /// Fires when `family` invalidates [`Scope::token`](crate::Scope::token) for `token`, or
    /// everything. Add it first, and only then read what the token stands for.
    pub fn add_token(&self, family: &Family, token: u64) -> Result<(), Error> {
        self.check_engine(family)?;
        self.0.add_token(family.core(), token);
        Ok(())
    }

    /// Whether it has fired. This is one load.
    #[inline]
    pub fn has_fired(&self) -> bool {
        self.0.state().has_fired()
    }

    /// Makes a watchpoint of the gate at `offset` in `code`: one from
    /// [`Sequence::gate`](crate::Sequence::gate). It falls through until the watch fires, and then
    /// jumps to `target`, which is in branch range. Either way it changes no register and no flag.
    ///
    /// Attach before the code can run, then [publish](Code::publish) it. Once the invalidation has
    /// returned, no thread passes the gate; one that is already past it goes on.
    pub fn attach(
        &self,
        code: &Code,
        offset: usize,
        target: impl Into<CodePtr>,
    ) -> Result<Watchpoint, Error> {
        code.check_engine(self.0.engine())?;
        let at = code.address(offset, BRANCH_BYTES)?;
        // SAFETY: the gate is in the block.
        unsafe { self.attach_at(at, target.into(), &Home::Block(code.block)) }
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
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.attach_at(
                ExecAddr::new(gate as u64),
                target.into(),
                &Home::Foreign(writer.clone()),
            )
        }
    }

    /// # Safety
    /// The gate is in the block, or else is as `attach_foreign` requires.
    unsafe fn attach_at(
        &self,
        at: ExecAddr,
        target: CodePtr,
        home: &Home,
    ) -> Result<Watchpoint, Error> {
        // SAFETY: the caller's promise is the same.
        let serial = unsafe {
            self.0.engine().attach_watchpoint(&self.0, (at, ExecAddr::new(target.0)), home)
        }?;
        Ok(Watchpoint { watch: self.clone(), at, serial })
    }

    fn check_engine(&self, family: &Family) -> Result<(), Error> {
        let why = "the family belongs to another engine";
        Arc::ptr_eq(self.0.engine(), family.engine_core())
            .then_some(())
            .ok_or(Error::WrongOwner { why })
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.state().fmt(f)
    }
}

/// A gate that a [`Watch`] closes, and that keeps the watch alive. Drop it before the code is freed or
/// moved. That closes it too, since nothing would afterwards.
#[must_use = "dropping a watchpoint closes it"]
pub struct Watchpoint {
    watch: Watch,
    at: ExecAddr,
    serial: u64,
}

impl Drop for Watchpoint {
    fn drop(&mut self) {
        self.watch.0.engine().drop_watchpoint(self.at, self.serial);
    }
}

impl fmt::Debug for Watchpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watchpoint").field("at", &self.at).field("watch", &self.watch).finish()
    }
}
