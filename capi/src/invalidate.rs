//! Removing and changing cached answers, singly or in a batch.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use picache::{Batch, Case, Engine, Family, Report, Scope};

use crate::Address;
use crate::action::picache_action;
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::observe::picache_case;
use crate::pointer::{code_at, create, required};
use crate::resolver::PICACHE_NO_SITE;
use crate::site::{picache_site, site_at};
use crate::sized::{self, Growable};
use crate::status::*;

/// Every answer.
pub const PICACHE_SCOPE_ALL: u32 = 1;
/// The answers for `key`: a class that changed, moved or died. With two keys, it may be either.
pub const PICACHE_SCOPE_KEY: u32 = 2;
/// The answers for `selector`.
pub const PICACHE_SCOPE_SELECTOR: u32 = 3;
/// The answers that both PICACHE_SCOPE_SELECTOR and PICACHE_SCOPE_KEY would remove.
pub const PICACHE_SCOPE_PAIR: u32 = 4;
/// The answers that call `target`, or have it as an operand with PICACHE_ROLE_CODE.
pub const PICACHE_SCOPE_TARGET: u32 = 5;
/// The answers that depend on `token`.
pub const PICACHE_SCOPE_TOKEN: u32 = 6;
/// The cases of `site`, and what the hashed table has for its selector.
pub const PICACHE_SCOPE_SITE: u32 = 7;
/// The answers that `predicate` accepts. It is shown every one, with no lock held.
pub const PICACHE_SCOPE_MATCHING: u32 = 8;
/// The answers whose action held a reference that died in picache_family_relocate. Events and
/// statistics report it, but no invalidation can ask for it.
pub const PICACHE_SCOPE_REFERENCE: u32 = 9;

pub type picache_predicate_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, answer: *const picache_case) -> bool>;

/// Told once of each site whose cases changed, when the change is complete and no lock is held.
/// Then told of each watch that the change fired, with PICACHE_NO_SITE and the watch's user word;
/// no other report names that watch. Wherever one is taken it may be null.
pub type picache_report_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, site_id: u64, user_word: u64)>;

/// Which of a family's cached answers to remove. Fields that its kind does not use are ignored.
#[repr(C)]
pub struct picache_scope {
    pub size: usize,
    /// One of PICACHE_SCOPE_*.
    pub kind: u32,
    /// Zero.
    pub reserved: u32,
    pub selector: u64,
    pub key: u64,
    pub target: Address,
    pub token: u64,
    pub site: *const picache_site,
    pub predicate: picache_predicate_fn,
    pub context: *mut c_void,
}

// SAFETY: integers and nullable pointers after `size`, with no padding.
unsafe impl Growable for picache_scope {}

/// Changes that share one barrier. One thread may use it at a time.
pub struct picache_batch {
    batch: Batch<'static>,
    engine: Lent,
}

/// An engine at a fixed address, for a batch to borrow.
struct Lent(*mut Engine);

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`, and the batch that borrowed it is dropped first.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// # Safety
/// The contract holds for `scope`.
unsafe fn with_scope<T>(
    scope: *const picache_scope,
    invalidate: impl FnOnce(Scope<'_>) -> std::result::Result<T, picache::Error>,
) -> Result<T> {
    // SAFETY: the caller vouches for it.
    let scope = unsafe { sized::read("scope", scope) }?;
    let (accepts, site);
    Ok(invalidate(match scope.kind {
        _ if scope.reserved != 0 => return Err(invalid("`scope->reserved` is not zero")),
        PICACHE_SCOPE_ALL => Scope::all(),
        PICACHE_SCOPE_KEY => Scope::key(scope.key),
        PICACHE_SCOPE_SELECTOR => Scope::selector(scope.selector),
        PICACHE_SCOPE_PAIR => Scope::pair(scope.selector, scope.key),
        PICACHE_SCOPE_TARGET => Scope::target(code_at("target", scope.target)?),
        PICACHE_SCOPE_TOKEN => Scope::token(scope.token),
        PICACHE_SCOPE_SITE => {
            // SAFETY: the caller vouches for the handle.
            site = site_at(unsafe { scope.site.as_ref() })?;
            Scope::site(&site)
        }
        PICACHE_SCOPE_MATCHING => {
            let (predicate, context) = (required("predicate", scope.predicate)?, scope.context);
            // SAFETY: the caller vouches for the predicate.
            accepts = move |case: &Case| unsafe { predicate(context, &picache_case::new(case)) };
            Scope::matching(&accepts)
        }
        other => return Err(unknown("kind of scope", other)),
    })?)
}

/// # Safety
/// Unless it is null, `report` can be called with `context`.
pub(crate) unsafe fn reporting(
    report: picache_report_fn,
    context: *mut c_void,
    change: impl FnOnce() -> Result<Report>,
) -> picache_status {
    guard(|| {
        let Report { sites, watches, .. } = change()?;
        if let Some(report) = report {
            let sites = sites.iter().map(|it| (it.site.into(), it.user_word));
            for (site_id, user_word) in sites.chain(watches.iter().map(|&it| (PICACHE_NO_SITE, it)))
            {
                // SAFETY: the caller vouches for the callback.
                unsafe { report(context, site_id, user_word) };
            }
        }
        Ok(())
    })
}

fn family_of(family: Option<&picache_family>) -> Result<&Family> {
    Ok(&required("family", family)?.0)
}

/// Removes the cached answers in `scope`. Update the VM's own classes and tables first. Once it
/// returns, no call that starts later, on any thread, runs a removed action.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_invalidate(
    family: Option<&picache_family>,
    scope: *const picache_scope,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    // SAFETY: the contract.
    unsafe {
        reporting(report, context, || {
            let family = family_of(family)?;
            with_scope(scope, |scope| family.invalidate(scope))
        })
    }
}

/// Sends every cached call of `from` to `to`, and changes operands with PICACHE_ROLE_CODE likewise.
/// It keeps cases, other operands and profiles, and completes as an invalidation does. While
/// unreclaimed memory is over the budget it removes the cases instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_retarget(
    family: Option<&picache_family>,
    from: Address,
    to: Address,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    let change = || Ok(family_of(family)?.retarget(code_at("from", from)?, code_at("to", to)?)?);
    // SAFETY: the contract.
    unsafe { reporting(report, context, change) }
}

/// As picache_family_retarget, for one exact action.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_replace(
    family: Option<&picache_family>,
    from: Option<&picache_action>,
    to: Option<&picache_action>,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    let change = || {
        let family = required("family", family)?;
        Ok(family.0.replace(family.action("from", from)?, family.action("to", to)?)?)
    };
    // SAFETY: the contract.
    unsafe { reporting(report, context, change) }
}

/// Makes the site unlinked again, with no counts. Only this brings back a megamorphic one. It
/// completes as an invalidation does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_reset(
    site: Option<&picache_site>,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    // SAFETY: the contract.
    unsafe { reporting(report, context, || Ok(site_at(site)?.reset()?)) }
}

/// Starts a batch, for any of the engine's families. Each change edits sites at once, but another
/// thread may go on running a removed action until the batch is finished.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_new(
    engine: Option<&picache_engine>,
    out: Option<&mut MaybeUninit<*mut picache_batch>>,
) -> picache_status {
    create(out, || {
        let engine = Lent(Box::into_raw(Box::new(required("engine", engine)?.0.clone())));
        // SAFETY: the engine stays where it is until after the batch is dropped.
        Ok(picache_batch { batch: unsafe { &*engine.0 }.batch(), engine })
    })
}

/// Adds a picache_family_invalidate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_batch_invalidate(
    batch: Option<&mut picache_batch>,
    family: Option<&picache_family>,
    scope: *const picache_scope,
) -> picache_status {
    guard(|| {
        let (batch, family) = (&mut required("batch", batch)?.batch, family_of(family)?);
        // SAFETY: the contract.
        unsafe { with_scope(scope, |scope| batch.invalidate(family, scope)) }
    })
}

/// Adds a picache_family_retarget.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_retarget(
    batch: Option<&mut picache_batch>,
    family: Option<&picache_family>,
    from: Address,
    to: Address,
) -> picache_status {
    guard(|| {
        let (from, to) = (code_at("from", from)?, code_at("to", to)?);
        Ok(required("batch", batch)?.batch.retarget(family_of(family)?, from, to)?)
    })
}

/// Adds a picache_family_replace.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_replace(
    batch: Option<&mut picache_batch>,
    family: Option<&picache_family>,
    from: Option<&picache_action>,
    to: Option<&picache_action>,
) -> picache_status {
    guard(|| {
        let family = required("family", family)?;
        let (from, to) = (family.action("from", from)?, family.action("to", to)?);
        Ok(required("batch", batch)?.batch.replace(&family.0, from, to)?)
    })
}

/// Adds a picache_site_reset.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_reset(
    batch: Option<&mut picache_batch>,
    site: Option<&picache_site>,
) -> picache_status {
    guard(|| Ok(required("batch", batch)?.batch.reset(&*site_at(site)?)?))
}

/// Waits until no call that starts later can run a removed action, and frees the batch, even on an
/// error. PICACHE_ERROR_OS means that other threads may not have noticed the changes yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_batch_finish(
    batch: Option<Box<picache_batch>>,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    let finish = || {
        let picache_batch { engine: _engine, batch } = *required("batch", batch)?;
        Ok(batch.finish()?)
    };
    // SAFETY: the contract.
    unsafe { reporting(report, context, finish) }
}

/// Finishes the batch with no report: a deleter for a smart pointer. It cannot return an error, so if
/// the host refuses the barrier the process prints why and aborts. Use picache_batch_finish where the
/// host may.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_free(batch: Option<Box<picache_batch>>) {
    let Some(batch) = batch else { return };
    // SAFETY: there is no callback.
    if unsafe { picache_batch_finish(Some(batch), None, std::ptr::null_mut()) } != PICACHE_OK {
        eprintln!("picache: a batch was freed, and could not be completed: {}", last_message());
        std::process::abort();
    }
}
