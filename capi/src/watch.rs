//! Watches, which tell the VM when something that its optimised code assumed is invalidated.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};

use picache::{Case, Watch, Watchpoint};

use crate::Address;
use crate::action::convert_action;
use crate::boundary::{catch_panics, create, free, produce};
use crate::code::{code_writer, picache_code, picache_writer_fn};
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::observe::picache_case;
use crate::pointer::{code_at, required};
use crate::site::{borrow_site, picache_site};
use crate::sized;
use crate::status::*;

/// Answers and tokens, of any of an engine's families, that the VM has built upon.
///
/// The first invalidation that matches one of them fires the watch, for good: its report names the
/// watch, and its watchpoints close. That is so whatever has become of the sites and the tables. A reset
/// fires nothing, and nor does an answer's being forgotten or evicted.
pub struct picache_watch(pub(crate) Watch);

/// A gate that a watch closes, and that keeps the watch alive. Free it before the code is freed or
/// moved.
pub struct picache_watchpoint {
    // It is held only to be dropped, which closes the gate.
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

/// Frees the handle. The watch can still fire, and be reported, until its watchpoints are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watch_free(watch: Option<Box<picache_watch>>) {
    free(watch);
}

/// The length of a `picache_case` up to the end of `stamp`. Every header that declares
/// picache_watch_add_case has at least this much of the struct, however it grows later.
const CASE_LEN_THROUGH_STAMP: usize = offset_of!(picache_case, stamp) + size_of::<u64>();

/// Watches a case that picache_site_profile showed for `site`, with the tokens that it depends on.
/// `answer` may be a plain copy: nothing past `stamp` is ever read, whatever its `size`.
///
/// No redefinition since the profile was read is lost: either this gives PICACHE_ERROR_STALE_CASE
/// and adds nothing, or the watch fires. It errs towards stale, so add a case soon after reading it.
/// A case also goes stale after the invalidation of any token, picache_family_visit, an invalidation by
/// a predicate, a reset for its selector, or 256 invalidations of any kind. A bound site's case goes
/// stale after the invalidation of any key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_watch_add_case(
    watch: Option<&picache_watch>,
    site: Option<&picache_site>,
    answer: *const picache_case,
) -> picache_status {
    catch_panics(|| {
        let watch = required("watch", watch)?;
        let site = borrow_site(site)?;
        // SAFETY: the C caller's `answer` is null, or a case that reaches the end of `stamp` unless its
        // `size` says that it is shorter.
        let given = unsafe { sized::read_copy("answer", answer, CASE_LEN_THROUGH_STAMP) }?;
        let find_handler = |kind| site.family().find_handler(kind);
        let action = convert_action("action", Some(&given.action), find_handler)?;
        let mut case = Case::new(given.selector, given.key, given.second_key, action);
        // A struct that is too short for a stamp gives zero. That is the earliest stamp, so at worst the
        // case is refused as stale.
        case.stamp = given.stamp;
        Ok(watch.0.add_case(&site, &case)?)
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
    catch_panics(|| {
        let watch = required("watch", watch)?;
        let family = required("family", family)?;
        Ok(watch.0.add_token(&family.0, token)?)
    })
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
        let watch = required("watch", watch)?;
        let code = required("code", code)?;
        let target = code_at("target", target)?;
        let watchpoint = watch.0.attach(&code.0, offset, target)?;
        Ok(picache_watchpoint { _watchpoint: watchpoint })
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
        let watch = required("watch", watch)?;
        let gate = code_at("gate", gate)?;
        let target = code_at("target", target)?;
        // SAFETY: the C caller keeps `context` valid until the watchpoint is freed, which is the
        // writer's last use.
        let writer = unsafe { code_writer(writer, context) }?;
        // SAFETY: the code is not running yet. Until the watchpoint is freed, the C caller keeps the
        // gate mapped and readable, and lets only the writer change it.
        let watchpoint = unsafe { watch.0.attach_foreign(gate, target, &writer) }?;
        Ok(picache_watchpoint { _watchpoint: watchpoint })
    })
}

/// Frees the watchpoint, and closes its gate, since the watch could no longer close it on firing.
#[unsafe(no_mangle)]
pub extern "C" fn picache_watchpoint_free(watchpoint: Option<Box<picache_watchpoint>>) {
    free(watchpoint);
}
