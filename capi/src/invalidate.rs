//! Removes and changes cached answers, one change at a time or in a batch.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use picache::{Batch, Case, Engine, Error, Report, Scope};

use crate::Address;
use crate::action::picache_action;
use crate::boundary::{catch_panics, create};
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::number::check_reserved;
use crate::observe::picache_case;
use crate::pointer::{code_at, required};
use crate::resolver::PICACHE_NO_SITE;
use crate::site::{borrow_site, picache_site};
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
/// The cases of `site`, and what the hashed table has for its selector. Every other site keeps its own
/// cases, even a megamorphic one, so this is not enough when a method changes.
pub const PICACHE_SCOPE_SITE: u32 = 7;
/// The answers that `predicate` accepts. It is shown every one, with no lock held.
pub const PICACHE_SCOPE_MATCHING: u32 = 8;
/// The answers whose action held a reference that died in picache_family_relocate. Events and
/// statistics report it, but no invalidation can ask for it.
pub const PICACHE_SCOPE_REFERENCE: u32 = 9;

pub type picache_predicate_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, answer: *const picache_case) -> bool>;

/// Told once of each site whose cases changed, when the change is complete and no lock is held.
/// That includes a case which the VM has read in the site's profile, and which the site has forgotten.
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

// SAFETY: `size` comes first, and the other fields are integers and nullable pointers.
unsafe impl Growable for picache_scope {}

/// Changes that share one barrier. One thread may use it at a time.
pub struct picache_batch {
    // The batch borrows the engine, so its true lifetime is that of the next field. Fields are dropped
    // in order, so the batch must stay first.
    batch: Batch<'static>,
    engine: PinnedEngine,
}

/// A handle to an engine, kept at a fixed address on the heap so that a batch can borrow it. It is a
/// raw pointer because moving a `Box` would invalidate the batch's reference.
struct PinnedEngine(*mut Engine);

impl PinnedEngine {
    fn new(engine: Engine) -> PinnedEngine {
        PinnedEngine(Box::into_raw(Box::new(engine)))
    }
}

impl Drop for PinnedEngine {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::into_raw`, and the batch that borrowed the engine has
        // been dropped or finished.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Converts a caller's scope, and passes it to `invalidate`. The scope cannot simply be returned,
/// because it may borrow a site or a predicate from this function's frame.
///
/// # Safety
/// `given` is null or as long as its `size` says. If its kind uses `site`, that is null or a live
/// handle. If its kind uses `predicate`, that is null or can be called with `context`.
unsafe fn with_scope<T>(
    given: *const picache_scope,
    invalidate: impl FnOnce(Scope<'_>) -> std::result::Result<T, Error>,
) -> Result<T> {
    // SAFETY: `given` is null or as long as its `size` says.
    let given = unsafe { sized::read("scope", given) }?;
    check_reserved("`scope->reserved`", given.reserved)?;
    let result = match given.kind {
        PICACHE_SCOPE_ALL => invalidate(Scope::all()),
        PICACHE_SCOPE_KEY => invalidate(Scope::key(given.key)),
        PICACHE_SCOPE_SELECTOR => invalidate(Scope::selector(given.selector)),
        PICACHE_SCOPE_PAIR => invalidate(Scope::pair(given.selector, given.key)),
        PICACHE_SCOPE_TARGET => invalidate(Scope::target(code_at("target", given.target)?)),
        PICACHE_SCOPE_TOKEN => invalidate(Scope::token(given.token)),
        PICACHE_SCOPE_SITE => {
            // SAFETY: this kind uses `site`, so that is null or a live handle.
            let site = borrow_site(unsafe { given.site.as_ref() })?;
            invalidate(Scope::site(&site))
        }
        PICACHE_SCOPE_MATCHING => {
            let predicate = required("predicate", given.predicate)?;
            let context = given.context;
            let accepts = move |case: &Case| {
                // SAFETY: this kind uses `predicate`, so that can be called with `context`.
                unsafe { predicate(context, &picache_case::new(case)) }
            };
            invalidate(Scope::matching(&accepts))
        }
        other => return Err(unknown("kind of scope", other)),
    };
    Ok(result?)
}

/// Tells a caller's report callback, if there is one, of each site and then each watch in `changed`.
///
/// # Safety
/// Unless it is null, `report` can be called with `context`.
pub(crate) unsafe fn send_report(
    changed: &Report,
    report: picache_report_fn,
    context: *mut c_void,
) {
    let Some(report) = report else { return };
    for affected in &changed.sites {
        // SAFETY: `report` is not null, so it can be called with `context`.
        unsafe { report(context, affected.site.into(), affected.user_word) };
    }
    for &user_word in &changed.watches {
        // SAFETY: `report` is not null, so it can be called with `context`.
        unsafe { report(context, PICACHE_NO_SITE, user_word) };
    }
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
    catch_panics(|| {
        let family = required("family", family)?;
        // SAFETY: the C caller's scope has its `size`, and the fields that its kind uses are valid.
        let changed = unsafe { with_scope(scope, |scope| family.0.invalidate(scope)) }?;
        // SAFETY: the C caller passed `context` for `report` to be called with.
        unsafe { send_report(&changed, report, context) };
        Ok(())
    })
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
    catch_panics(|| {
        let family = required("family", family)?;
        let from = code_at("from", from)?;
        let to = code_at("to", to)?;
        let changed = family.0.retarget(from, to)?;
        // SAFETY: the C caller passed `context` for `report` to be called with.
        unsafe { send_report(&changed, report, context) };
        Ok(())
    })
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
    catch_panics(|| {
        let family = required("family", family)?;
        let from = family.convert_action("from", from)?;
        let to = family.convert_action("to", to)?;
        let changed = family.0.replace(from, to)?;
        // SAFETY: the C caller passed `context` for `report` to be called with.
        unsafe { send_report(&changed, report, context) };
        Ok(())
    })
}

/// Makes the site unlinked again, with no counts. It completes as an invalidation does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_reset(
    site: Option<&picache_site>,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    catch_panics(|| {
        let changed = borrow_site(site)?.reset()?;
        // SAFETY: the C caller passed `context` for `report` to be called with.
        unsafe { send_report(&changed, report, context) };
        Ok(())
    })
}

/// Starts a batch, for any of the engine's families. Each change edits sites at once, but another
/// thread may go on running a removed action until the batch is finished.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_new(
    engine: Option<&picache_engine>,
    out: Option<&mut MaybeUninit<*mut picache_batch>>,
) -> picache_status {
    create(out, || {
        let engine = PinnedEngine::new(required("engine", engine)?.0.clone());
        // SAFETY: the engine stays at this address until the handle drops it, after the batch.
        let borrowed: &'static Engine = unsafe { &*engine.0 };
        Ok(picache_batch { batch: borrowed.batch(), engine })
    })
}

/// Adds a picache_family_invalidate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_batch_invalidate(
    batch: Option<&mut picache_batch>,
    family: Option<&picache_family>,
    scope: *const picache_scope,
) -> picache_status {
    catch_panics(|| {
        let handle = required("batch", batch)?;
        let family = required("family", family)?;
        // SAFETY: the C caller's scope has its `size`, and the fields that its kind uses are valid.
        unsafe { with_scope(scope, |scope| handle.batch.invalidate(&family.0, scope)) }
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
    catch_panics(|| {
        let from = code_at("from", from)?;
        let to = code_at("to", to)?;
        let handle = required("batch", batch)?;
        let family = required("family", family)?;
        Ok(handle.batch.retarget(&family.0, from, to)?)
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
    catch_panics(|| {
        let family = required("family", family)?;
        let from = family.convert_action("from", from)?;
        let to = family.convert_action("to", to)?;
        let handle = required("batch", batch)?;
        Ok(handle.batch.replace(&family.0, from, to)?)
    })
}

/// Adds a picache_site_reset.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_reset(
    batch: Option<&mut picache_batch>,
    site: Option<&picache_site>,
) -> picache_status {
    catch_panics(|| {
        let handle = required("batch", batch)?;
        let site = borrow_site(site)?;
        Ok(handle.batch.reset(&site)?)
    })
}

/// Waits until no call that starts later can run a removed action, and frees the batch, even on an
/// error. PICACHE_ERROR_OS means that other threads may not have noticed the changes yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_batch_finish(
    batch: Option<Box<picache_batch>>,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    catch_panics(|| {
        let picache_batch { engine, batch } = *required("batch", batch)?;
        let changed = batch.finish()?;
        // The batch borrowed the engine until now.
        drop(engine);
        // SAFETY: the C caller passed `context` for `report` to be called with.
        unsafe { send_report(&changed, report, context) };
        Ok(())
    })
}

/// Finishes the batch with no report: a deleter for a smart pointer. It cannot return an error, so if
/// the host refuses the barrier the process prints why and aborts. Use picache_batch_finish where the
/// host may.
#[unsafe(no_mangle)]
pub extern "C" fn picache_batch_free(batch: Option<Box<picache_batch>>) {
    let Some(batch) = batch else { return };
    // SAFETY: the report callback is null, so nothing is called with the context.
    let status = unsafe { picache_batch_finish(Some(batch), None, std::ptr::null_mut()) };
    if status != PICACHE_OK {
        eprintln!("picache: a batch was freed, and could not be completed: {}", last_message());
        std::process::abort();
    }
}
