//! Watches, and the gates that they close.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};

use picache::{Case, Watch, Watchpoint};

use crate::Address;
use crate::action::action;
use crate::code::{code_writer, picache_code, picache_writer_fn};
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::observe::picache_case;
use crate::pointer::{code_at, create, free, produce, required};
use crate::site::{picache_site, site_at};
use crate::sized;
use crate::status::*;

/// Answers and tokens, of any of an engine's families, that the VM has built upon.
///
/// The first invalidation that matches one of them fires the watch, for good: its report names the
/// watch, and its watchpoints close. That is so whatever has become of the sites. A reset fires
/// nothing.
pub struct picache_watch(Watch);

/// A gate that a watch closes, and that keeps the watch alive. Free it before the code is freed or
/// moved.
pub struct picache_watchpoint {
    _watchpoint: Watchpoint,
}

/// Makes a watch that holds nothing yet. A report knows it by `user_word`.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watch_new(
    engine: Option<&picache_engine>,
    user_word: u64,
    out: Option<&mut MaybeUninit<*mut picache_watch>>,
) -> picache_status {
    create(out, || Ok(picache_watch(required("engine", engine)?.0.watch(user_word))))
}

/// The watch can still fire, and be reported, until its watchpoints are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watch_free(watch: Option<Box<picache_watch>>) {
    free(watch);
}

/// Watches a case that picache_site_profile showed for `site`, with the tokens that it depends on.
/// `answer` may be a plain copy: nothing past `stamp` is ever read, whatever its `size`.
///
/// No redefinition since the profile was read is lost: either this gives PICACHE_ERROR_STALE_CASE
/// and adds nothing, or the watch fires. It errs towards stale, so add a case soon after reading it.
/// Any token's invalidation makes one stale, as do picache_family_visit, a predicate's scope, a reset
/// for its selector, 256 invalidations of any kind, and at a bound site that of any key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_watch_add_case(
    watch: Option<&picache_watch>,
    site: Option<&picache_site>,
    answer: *const picache_case,
) -> picache_status {
    const THROUGH_STAMP: usize = offset_of!(picache_case, stamp) + size_of::<u64>();
    guard(|| {
        let (watch, site) = (&required("watch", watch)?.0, &*site_at(site)?);
        // SAFETY: the contract.
        let given = unsafe { sized::read_copy("answer", answer, THROUGH_STAMP) }?;
        let action = action("action", Some(&given.action), |it| site.family().find_handler(it))?;
        let mut case = Case::new(given.selector, given.key, given.second_key, action);
        // A missing stamp is zero, the earliest, so it can only make the case stale.
        case.stamp = given.stamp;
        Ok(watch.add_case(site, &case)?)
    })
}

/// Fires when `family` invalidates `token`, or everything. Add it first, and only then read what the
/// token stands for.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watch_add_token(
    watch: Option<&picache_watch>,
    family: Option<&picache_family>,
    token: u64,
) -> picache_status {
    guard(|| Ok(required("watch", watch)?.0.add_token(&required("family", family)?.0, token)?))
}

/// Whether the watch has fired. It takes no lock.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watch_has_fired(
    watch: Option<&picache_watch>,
    out: Option<&mut MaybeUninit<bool>>,
) -> picache_status {
    produce(out, || Ok(required("watch", watch)?.0.has_fired()))
}

/// Makes a watchpoint of the PICACHE_SEQUENCE_GATE whose branch is at `offset` in `code`. It falls
/// through until the watch fires, and then jumps to the address `target`, which is in branch range.
/// Either way it changes no register and no flag.
///
/// Attach before the code can run, then publish it. Once the invalidation has returned, no thread
/// passes the gate; one that is already past it goes on.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watch_attach(
    watch: Option<&picache_watch>,
    code: Option<&picache_code>,
    offset: usize,
    target: Address,
    out: Option<&mut MaybeUninit<*mut picache_watchpoint>>,
) -> picache_status {
    create(out, || {
        let (watch, code) = (required("watch", watch)?, required("code", code)?);
        let _watchpoint = watch.0.attach(&code.0, offset, code_at("target", target)?)?;
        Ok(picache_watchpoint { _watchpoint })
    })
}

/// As picache_watch_attach, in the VM's own memory. Until the watchpoint is freed, the gate and
/// `context` are as picache_site_attach_foreign requires.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_watch_attach_foreign(
    watch: Option<&picache_watch>,
    gate: Address,
    target: Address,
    writer: picache_writer_fn,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut picache_watchpoint>>,
) -> picache_status {
    create(out, || {
        let watch = &required("watch", watch)?.0;
        let (gate, target) = (code_at("gate", gate)?, code_at("target", target)?);
        // SAFETY: the contract.
        let _watchpoint =
            unsafe { watch.attach_foreign(gate, target, &code_writer(writer, context)?) }?;
        Ok(picache_watchpoint { _watchpoint })
    })
}

/// Closes the gate, since nothing would afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watchpoint_free(watchpoint: Option<Box<picache_watchpoint>>) {
    free(watchpoint);
}
