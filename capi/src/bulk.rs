//! Making and attaching all of a function's sites at once.

use std::mem::ManuallyDrop;

use picache::{Site, SiteOptions, SitePlace, SlotOptions};

use crate::boundary::{catch_panics, clear_handles, new_handle};
use crate::code::{picache_attachment, picache_code};
use crate::family::picache_family;
use crate::pointer::{array, null_error, required};
use crate::site::{borrow_site, picache_site, picache_site_options, site_handle};
use crate::sized::{self, Growable};
use crate::slot::picache_slot;
use crate::slot_options::{picache_slot_options, read_slot_options};
use crate::status::*;

/// Makes `len` sites, as picache_site_new would, and stores their handles in the array `out`. This is
/// quicker than making a function's sites one by one. Free each with picache_site_free.
///
/// `selectors` has a selector for each site. `options` is null, or an array with the options of each.
/// If any site is refused, none is made, and every handle is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_sites(
    family: Option<&picache_family>,
    selectors: *const u64,
    options: *const picache_site_options,
    len: usize,
    out: *mut *mut picache_site,
) -> picache_status {
    catch_panics(|| {
        // SAFETY: the C caller's `out` is null or has room for `len` handles.
        let handles = unsafe { clear_handles("out", out, len) }?;
        let family = required("family", family)?;
        // SAFETY: the C caller's `selectors` is null or has `len` items.
        let selectors = unsafe { array("selectors", selectors, len) }?;
        // SAFETY: the C caller's `options` is null or has `len` structs.
        let options = unsafe { read_site_options(options, len) }?;

        let sites = family.0.sites(selectors.iter().copied().zip(options))?;
        for (handle, site) in handles.iter_mut().zip(sites) {
            handle.write(site_handle(site));
        }
        Ok(())
    })
}

/// Copies in and converts the options of `len` sites. Null gives the defaults for all of them.
///
/// # Safety
/// `given` is null or an array of `len` structs, each as long as the first one's `size` says.
unsafe fn read_site_options(
    given: *const picache_site_options,
    len: usize,
) -> Result<Vec<SiteOptions>> {
    if given.is_null() {
        return Ok(vec![SiteOptions::new(); len]);
    }
    // SAFETY: `given` is an array of `len` structs.
    unsafe { sized::read_each("options", given, len, |options| options.convert()) }
}

/// Where one site is in a block of code, for picache_code_attach_all.
#[repr(C)]
pub struct picache_site_place {
    pub size: usize,
    pub site: *const picache_site,
    /// The offset of its call, as for picache_site_attach.
    pub call: usize,
    /// The offset of the inline slot that stands in for the call. This and the remaining fields are as
    /// for picache_site_attach_slot_with.
    pub slot: usize,
    /// Zero if the call has no slot. `slot`, `fallback` and `slot_options` are then ignored.
    pub slot_len: usize,
    pub fallback: usize,
    /// May be null.
    pub slot_options: *const picache_slot_options,
}

// SAFETY: `size` comes first, and the other fields are integers and raw pointers.
unsafe impl Growable for picache_site_place {}

/// A caller's place, with the site and the options that the Rust API's place borrows.
struct CheckedPlace {
    given: picache_site_place,
    site: ManuallyDrop<Site>,
    /// It is `None` if the place has no slot.
    slot_options: Option<SlotOptions>,
}

impl CheckedPlace {
    /// # Safety
    /// The place's `site` is null or a live handle. If it has a slot, `slot_options` is null, or it and
    /// its arrays have the lengths that it gives.
    unsafe fn new(given: picache_site_place) -> Result<CheckedPlace> {
        // SAFETY: `site` is null or a live handle.
        let site = borrow_site(unsafe { given.site.as_ref() })?;
        let mut slot_options = None;
        if given.slot_len != 0 {
            // SAFETY: `slot_options` is null, or it and its arrays have the lengths that it gives.
            slot_options = Some(unsafe { read_slot_options(given.slot_options) }?);
        }
        Ok(CheckedPlace { given, site, slot_options })
    }

    fn has_slot(&self) -> bool {
        self.slot_options.is_some()
    }

    /// Converts the place to that of the Rust API.
    fn convert(&self) -> SitePlace<'_> {
        let picache_site_place { call, slot, slot_len, fallback, .. } = self.given;
        let place = SitePlace::call(&self.site, call);
        match &self.slot_options {
            // If the sum overflows, the saturated end is past the block too, so it is refused.
            Some(options) => {
                place.with_slot(slot..slot.saturating_add(slot_len), fallback, options)
            }
            None => place,
        }
    }
}

/// Attaches the calls and the inline slots of a whole function, at the `len` places in an array. The
/// sites may be of any of the engine's families, and it is quickest if picache_family_sites made them.
/// Attach before the code can run, then publish it.
///
/// The arrays `attachments` and `slots` get a handle for each place, which is freed as any other is. A
/// place with no slot gets null in `slots`, and `slots` itself may be null if no place has one.
///
/// It fails as picache_site_attach or picache_site_attach_slot_with would for a place that is refused.
/// Then nothing stays attached, every handle is null, and the block's calls may go anywhere until they
/// are attached again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_code_attach_all(
    code: Option<&picache_code>,
    places: *const picache_site_place,
    len: usize,
    attachments: *mut *mut picache_attachment,
    slots: *mut *mut picache_slot,
) -> picache_status {
    catch_panics(|| {
        let slots_len = if slots.is_null() { 0 } else { len };
        // SAFETY: the C caller's `slots` is null or has room for `len` handles.
        let slot_handles = unsafe { clear_handles("slots", slots, slots_len) }?;
        // SAFETY: the C caller's `attachments` is null or has room for `len` handles.
        let call_handles = unsafe { clear_handles("attachments", attachments, len) }?;
        let code = required("code", code)?;
        // SAFETY: the C caller's `places` is null or has `len` structs, and it filled each in as the
        // descriptions of its fields require.
        let places =
            unsafe { sized::read_each("places", places, len, |place| CheckedPlace::new(place)) }?;
        if slots.is_null() && places.iter().any(CheckedPlace::has_slot) {
            return Err(null_error("slots"));
        }

        let attached =
            code.0.attach_all(&Vec::from_iter(places.iter().map(CheckedPlace::convert)))?;
        for (handle, call) in call_handles.iter_mut().zip(attached.calls) {
            handle.write(new_handle(picache_attachment::new(call)));
        }
        let with_slots = slot_handles.iter_mut().zip(&places).filter(|(_, place)| place.has_slot());
        for ((handle, _), slot) in with_slots.zip(attached.slots) {
            handle.write(new_handle(picache_slot(slot)));
        }
        Ok(())
    })
}
