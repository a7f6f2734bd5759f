//! Shows a C caller what the engine has seen and done: profiles, statistics, events and dumps.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use picache::{Case, Cause, Event, Reason, SiteState};

use crate::action::picache_action;
use crate::boundary::catch_panics;
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::invalidate::*;
use crate::pointer::{fill, required};
use crate::site::{borrow_site, picache_site};
use crate::sized::{self, Growable};
use crate::status::*;

/// No cases, so the next call misses.
pub const PICACHE_STATE_UNLINKED: u32 = 1;
pub const PICACHE_STATE_MONOMORPHIC: u32 = 2;
pub const PICACHE_STATE_POLYMORPHIC: u32 = 3;
/// One action for every receiver.
pub const PICACHE_STATE_BOUND: u32 = 4;
/// Megamorphic, through the receiver's vtable.
pub const PICACHE_STATE_VTABLE: u32 = 5;
/// Megamorphic, through the receiver's itable.
pub const PICACHE_STATE_ITABLE: u32 = 6;
/// Megamorphic, through the family's hashed table.
pub const PICACHE_STATE_HASHED: u32 = 7;

/// The site met a new receiver.
pub const PICACHE_REASON_MISS: u32 = 1;
/// An invalidation removed cases.
pub const PICACHE_REASON_INVALIDATED: u32 = 2;
/// An invalidation took the site to its family's relink limit.
pub const PICACHE_REASON_STORM: u32 = 3;
/// A retarget or a replace.
pub const PICACHE_REASON_RETARGET: u32 = 4;
pub const PICACHE_REASON_RESET: u32 = 5;
pub const PICACHE_REASON_REORDER: u32 = 6;
pub const PICACHE_REASON_COUNTING: u32 = 7;
/// The site forgot receivers that it no longer meets, as it recovered. Or it is counting, and has named a
/// common receiver in place of a rare one.
pub const PICACHE_REASON_RELEARN: u32 = 8;

/// In place of a number of calls that were never counted.
pub const PICACHE_NOT_COUNTED: u64 = 0xffff_ffff_ffff_ffff;

/// Each state of a site, with its constant in C.
const STATES: [(SiteState, u32); 7] = [
    (SiteState::Unlinked, PICACHE_STATE_UNLINKED),
    (SiteState::Monomorphic, PICACHE_STATE_MONOMORPHIC),
    (SiteState::Polymorphic, PICACHE_STATE_POLYMORPHIC),
    (SiteState::Bound, PICACHE_STATE_BOUND),
    (SiteState::Vtable, PICACHE_STATE_VTABLE),
    (SiteState::Itable, PICACHE_STATE_ITABLE),
    (SiteState::Hashed, PICACHE_STATE_HASHED),
];

/// Each cause of an invalidation, with its constant in C, which is that of the kind of scope.
const CAUSES: [(Cause, u32); 9] = [
    (Cause::All, PICACHE_SCOPE_ALL),
    (Cause::Key, PICACHE_SCOPE_KEY),
    (Cause::Selector, PICACHE_SCOPE_SELECTOR),
    (Cause::Pair, PICACHE_SCOPE_PAIR),
    (Cause::Target, PICACHE_SCOPE_TARGET),
    (Cause::Token, PICACHE_SCOPE_TOKEN),
    (Cause::Site, PICACHE_SCOPE_SITE),
    (Cause::Matching, PICACHE_SCOPE_MATCHING),
    (Cause::Reference, PICACHE_SCOPE_REFERENCE),
];

/// The C constant for `value` in [`STATES`] or [`CAUSES`]. The Rust enums can gain variants, and one
/// that the table lacks gives zero, which is no constant's value.
fn constant<T: PartialEq>(table: &[(T, u32)], value: T) -> u32 {
    for (known, constant) in table {
        if *known == value {
            return *constant;
        }
    }
    0
}

/// An array for `picache_stats`, which has the count of each value in `table` at the index of that
/// value's C constant.
fn counts_by_constant<T: Copy>(table: &[(T, u32)], count: impl Fn(T) -> u64) -> [u64; 16] {
    let mut counts = [0; 16];
    for &(value, constant) in table {
        counts[constant as usize] = count(value);
    }
    counts
}

/// A cached answer.
#[repr(C)]
pub struct picache_case {
    pub size: usize,
    pub selector: u64,
    pub key: u64,
    pub action: picache_action,
    /// In a profile, the site's calls with this key, or PICACHE_NOT_COUNTED. Racing threads may
    /// lose some.
    pub calls: u64,
    /// The guard's second word, or zero in a family with one.
    pub second_key: u64,
    /// When it was read, for picache_watch_add_case.
    pub stamp: u64,
}

// SAFETY: `size` comes first, and the other fields are integers and a struct of integers.
unsafe impl Growable for picache_case {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, second_key);
}

impl picache_case {
    /// Converts a case, to be shown to a callback.
    pub(crate) fn new(case: &Case) -> picache_case {
        picache_case {
            size: size_of::<Self>(),
            selector: case.selector,
            key: case.key,
            action: case.action.into(),
            calls: case.calls.unwrap_or(PICACHE_NOT_COUNTED),
            second_key: case.second_key,
            stamp: case.stamp,
        }
    }
}

/// Shown one cached answer, with no lock held.
pub type picache_visitor_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, answer: *const picache_case)>;

/// A site's cases or stub changed.
#[repr(C)]
pub struct picache_event {
    pub size: usize,
    pub site_id: u64,
    pub user_word: u64,
    pub selector: u64,
    /// Its PICACHE_STATE_* before and after, which may be the same.
    pub from: u32,
    pub to: u32,
    /// One of PICACHE_REASON_*.
    pub reason: u32,
    /// For PICACHE_REASON_INVALIDATED, one of PICACHE_SCOPE_*. Otherwise zero.
    pub scope: u32,
}

impl picache_event {
    /// Converts an event for the hook. A reason that has no constant in C becomes zero.
    pub(crate) fn new(event: &Event) -> picache_event {
        let reason = match event.reason {
            Reason::Miss => PICACHE_REASON_MISS,
            Reason::Invalidated(_) => PICACHE_REASON_INVALIDATED,
            Reason::Storm => PICACHE_REASON_STORM,
            Reason::Retarget => PICACHE_REASON_RETARGET,
            Reason::Reset => PICACHE_REASON_RESET,
            Reason::Reorder => PICACHE_REASON_REORDER,
            Reason::Counting => PICACHE_REASON_COUNTING,
            Reason::Relearn => PICACHE_REASON_RELEARN,
            _ => 0,
        };
        let scope = match event.reason {
            Reason::Invalidated(cause) => constant(&CAUSES, cause),
            _ => 0,
        };
        picache_event {
            size: size_of::<Self>(),
            site_id: event.site.into(),
            user_word: event.user_word,
            selector: event.selector,
            from: constant(&STATES, event.from),
            to: constant(&STATES, event.to),
            reason,
            scope,
        }
    }
}

/// Called after each change to a site, on the thread that made it, with no lock held. It may use
/// the engine, but can run in the middle of a call, so it must not move objects or free code.
pub type picache_event_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, event: *const picache_event)>;

/// What a site has seen. Attached calls, the entry and lookups all add to the profile alike.
#[repr(C)]
pub struct picache_profile {
    pub size: usize,
    /// One of PICACHE_STATE_*.
    pub state: u32,
    /// How many cases it has.
    pub cases: u32,
    /// The calls that no case accounts for, or PICACHE_NOT_COUNTED.
    pub other_calls: u64,
    /// How often it asked the resolver before it was megamorphic.
    pub misses: u64,
    /// How often its dispatch changed.
    pub patches: u64,
}

// SAFETY: `size` comes first, and the other fields are integers.
unsafe impl Growable for picache_profile {}

/// An engine's totals at one moment.
#[repr(C)]
pub struct picache_stats {
    pub size: usize,
    /// Live sites, indexed by PICACHE_STATE_*.
    pub sites: [u64; 16],
    /// Invalidations, indexed by PICACHE_SCOPE_*.
    pub invalidations: [u64; 16],
    /// Live attachments and entries.
    pub links: u64,
    /// Stubs in use.
    pub stubs: u64,
    /// Attachments and entries that go to a stub. Divided by `stubs`, it measures sharing.
    pub stub_users: u64,
    /// Answers in the hashed tables.
    pub hashed_answers: u64,
    /// Code memory held by stubs, thunks and miss entries, including those not yet reclaimed.
    pub stub_bytes: u64,
    /// Code memory held by the VM's blocks.
    pub code_bytes: u64,
    /// Code memory that counts against the budget.
    pub committed_bytes: u64,
    /// Heap memory that waits to be reclaimed.
    pub garbage_bytes: u64,
    /// Questions put to resolvers.
    pub misses: u64,
    /// Answers not cached because an invalidation overtook them.
    pub overtaken: u64,
    /// Stores to branches in machine code, other than `table_patches`.
    pub patches: u64,
    /// Retargets and replaces.
    pub retargets: u64,
    /// Times that a site went megamorphic at its relink limit.
    pub storms: u64,
    /// Stores that only moved a megamorphic site to its table's new size or hash.
    pub table_patches: u64,
    /// Inline slots that have no room for the best code for their site. A slot is measured when it is
    /// armed, and at the first picache_epoch_new after its site has changed.
    pub small_slots: u64,
    /// What the answers in the hashed tables count for against the budget, in bytes.
    pub hashed_bytes: u64,
    /// Answers that left the hashed tables because they were not in use, or to make room.
    pub evictions: u64,
    /// Times that a site began to find out which receivers it still meets.
    pub trials: u64,
}

// SAFETY: `size` comes first, and the other fields are integers.
unsafe impl Growable for picache_stats {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, table_patches);
}

/// Fills in `out`, whose `size` must be set. Then shows `visitor`, which may be null, the cases of
/// the same moment, in the order of their guards. An invalidation of any of those cases will report the
/// site, even if that has forgotten the case by then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_profile(
    site: Option<&picache_site>,
    visitor: picache_visitor_fn,
    context: *mut c_void,
    out: *mut picache_profile,
) -> picache_status {
    catch_panics(|| {
        let profile = borrow_site(site)?.profile();
        let summary = picache_profile {
            size: size_of::<picache_profile>(),
            state: constant(&STATES, profile.state),
            cases: profile.cases.len() as u32,
            other_calls: profile.other_calls.unwrap_or(PICACHE_NOT_COUNTED),
            misses: profile.misses,
            patches: profile.patches,
        };
        // SAFETY: the C caller's `out` is null or has as many writable bytes as its `size` says.
        unsafe { sized::write(out, &summary) }?;
        if let Some(visitor) = visitor {
            for case in &profile.cases {
                // SAFETY: the C caller passed `context` for `visitor` to be called with.
                unsafe { visitor(context, &picache_case::new(case)) };
            }
        }
        Ok(())
    })
}

/// Shows a collector each distinct cached or watched answer. One that is being resolved meanwhile
/// is not shown, and so will not be cached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_visit(
    family: Option<&picache_family>,
    visitor: picache_visitor_fn,
    context: *mut c_void,
) -> picache_status {
    catch_panics(|| {
        let family = required("family", family)?;
        let visitor = required("visitor", visitor)?;
        family.0.visit(|case| {
            // SAFETY: the C caller passed `context` for `visitor` to be called with.
            unsafe { visitor(context, &picache_case::new(case)) }
        });
        Ok(())
    })
}

/// Fills in `out`, whose `size` must be set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_engine_stats(
    engine: Option<&picache_engine>,
    out: *mut picache_stats,
) -> picache_status {
    catch_panics(|| {
        let stats = required("engine", engine)?.0.stats();
        let totals = picache_stats {
            size: size_of::<picache_stats>(),
            sites: counts_by_constant(&STATES, |state| stats.sites(state)),
            invalidations: counts_by_constant(&CAUSES, |cause| stats.invalidations(cause)),
            links: stats.links,
            stubs: stats.stubs,
            stub_users: stats.stub_users,
            hashed_answers: stats.hashed_answers,
            stub_bytes: stats.stub_bytes,
            code_bytes: stats.code_bytes,
            committed_bytes: stats.committed_bytes,
            garbage_bytes: stats.garbage_bytes,
            misses: stats.misses,
            overtaken: stats.overtaken,
            patches: stats.patches,
            retargets: stats.retargets,
            storms: stats.storms,
            table_patches: stats.table_patches,
            small_slots: stats.small_slots,
            hashed_bytes: stats.hashed_bytes,
            evictions: stats.evictions,
            trials: stats.trials,
        };
        // SAFETY: the C caller's `out` is null or has as many writable bytes as its `size` says.
        unsafe { sized::write(out, &totals) }
    })
}

/// The site's profile and machine code, for a person to read; the format may change. Stores the
/// text's length, with its closing NUL. `buffer` may be null if `capacity` is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_dump(
    site: Option<&picache_site>,
    buffer: *mut c_char,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    catch_panics(|| {
        let text = borrow_site(site)?.dump() + "\0";
        required("len", len)?.write(text.len());
        // SAFETY: the C caller's `buffer` is null or has `capacity` writable bytes.
        unsafe { fill(buffer.cast(), capacity, text.as_bytes(), "bytes") }
    })
}
