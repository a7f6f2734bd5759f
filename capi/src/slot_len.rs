//! Tells a JIT how many bytes to reserve for an inline slot.

use std::mem::MaybeUninit;

use crate::action::picache_action;
use crate::boundary::produce;
use crate::family::picache_family;
use crate::pointer::required;
use crate::site::{borrow_site, picache_site};
use crate::slot_options::{picache_slot_options, read_slot_options};
use crate::status::*;

/// The length of an inline slot that holds the best code for the site as it is now. Use it for a site
/// that has been warmed, as by an interpreter. `options` may be null.
///
/// It is zero if a slot would serve no call: the site is unlinked or counting, or has only actions that
/// these options rule out, or is megamorphic and has no answer in its table. It is zero too if a
/// probe would turn away half of the cases, for being those of immediates. It fails for impossible
/// options, and if picache_engine_patching does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_slot_len(
    site: Option<&picache_site>,
    options: *const picache_slot_options,
    out: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    produce(out, || {
        let site = borrow_site(site)?;
        // SAFETY: the C caller's `options` is null, or it and its arrays have the lengths that it gives.
        let options = unsafe { read_slot_options(options, site.family()) }?;
        Ok(site.slot_len(&options)?.unwrap_or(0))
    })
}

/// A length for the inline slot of a site that has not run yet. It has room for one case with any key,
/// and for a probe of any number of objects' keys, if their actions are `like` this one: they have its
/// kind, and operands of about its size. It takes some microseconds, so ask once for each kind of site.
/// `options` may be null.
///
/// It is zero if these options rule out such actions. It fails as picache_site_slot_len does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_cold_slot_len(
    family: Option<&picache_family>,
    like: Option<&picache_action>,
    options: *const picache_slot_options,
    out: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    produce(out, || {
        let family = required("family", family)?;
        let like = family.convert_action("like", like)?;
        // SAFETY: the C caller's `options` is null, or it and its arrays have the lengths that it gives.
        let options = unsafe { read_slot_options(options, &family.0) }?;
        Ok(family.0.cold_slot_len(like, &options)?.unwrap_or(0))
    })
}

/// The length of an inline slot with the default options that holds this one case, and every other of
/// the same kind of action whose keys and operands have no more bits. That includes the keys of
/// immediates, offsets of either sign, and a bound site's action. So ask about the largest keys and
/// operands that you expect. It is zero if no such slot can: the action ends in a jump, or takes more
/// than 256 bytes. A family with one word ignores `second_key`.
#[unsafe(no_mangle)]
pub extern "C" fn picache_family_slot_len(
    family: Option<&picache_family>,
    key: u64,
    second_key: u64,
    action: Option<&picache_action>,
    out: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    produce(out, || {
        let family = required("family", family)?;
        let action = family.convert_action("action", action)?;
        Ok(family.0.slot_len(key, second_key, action).unwrap_or(0))
    })
}
