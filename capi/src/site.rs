//! Sites, their entries and their lookups.

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;

use picache::{Site, SiteOptions};

use crate::Address;
use crate::action::picache_action;
use crate::family::{check_one_word, picache_family};
use crate::pointer::{create_raw, produce, required};
use crate::resolver::{ask, deliver, picache_resolver_fn};
use crate::sized::{self, Growable};
use crate::status::*;

/// A call site: the cases and profile that its attachments, entry and lookups share.
pub struct picache_site(());

/// A site is one pointer, which is the handle itself, so that the header can peek through it.
#[inline(always)]
pub(crate) fn site_at(handle: Option<&picache_site>) -> Result<ManuallyDrop<Site>> {
    let pointer = ptr::with_exposed_provenance(ptr::from_ref(required("site", handle)?).addr());
    // SAFETY: by the contract it is from picache_site_new, and only picache_site_free drops it.
    Ok(ManuallyDrop::new(unsafe { Site::from_ptr(pointer) }))
}

/// When megamorphic, uses the family's hashed table.
pub const PICACHE_FALLBACK_HASHED: u32 = 0;
/// When megamorphic, calls through `slot` of the receiver's vtable.
pub const PICACHE_FALLBACK_VTABLE: u32 = 1;
/// When megamorphic, calls through `slot` of `interface_word` in the receiver's itable.
pub const PICACHE_FALLBACK_ITABLE: u32 = 2;

/// Starts with counting on.
pub const PICACHE_SITE_COUNTING: u32 = 1;
/// The answer for the first receiver serves every receiver, with no guard: a final method.
pub const PICACHE_SITE_BOUND: u32 = 2;
/// The answer for `bound_key` serves every receiver, with no guard: a super send.
pub const PICACHE_SITE_BOUND_TO_KEY: u32 = 4;

#[repr(C)]
pub struct picache_site_options {
    pub size: usize,
    /// Handed back in questions, events and reports.
    pub user_word: u64,
    /// The most cases that the site compares, up to 16. Zero means 8.
    pub limit: u32,
    /// Any of PICACHE_SITE_*.
    pub flags: u32,
    /// One of PICACHE_FALLBACK_*.
    pub fallback: u32,
    pub slot: u32,
    pub interface_word: u64,
    pub bound_key: u64,
}

// SAFETY: integers after `size`, with no padding.
unsafe impl Growable for picache_site_options {}

impl picache_site_options {
    fn convert(&self) -> Result<SiteOptions> {
        let has = flags("site", self.flags, 2 * PICACHE_SITE_BOUND_TO_KEY - 1)?;
        let mut options =
            SiteOptions::new().user_word(self.user_word).counting(has(PICACHE_SITE_COUNTING));
        if self.limit != 0 {
            options = options.limit(self.limit as usize);
        }
        if has(PICACHE_SITE_BOUND) {
            options = options.bound();
        }
        if has(PICACHE_SITE_BOUND_TO_KEY) {
            options = options.bound_to_key(self.bound_key);
        }
        match self.fallback {
            PICACHE_FALLBACK_HASHED => Ok(options),
            PICACHE_FALLBACK_VTABLE => Ok(options.vtable(self.slot)),
            PICACHE_FALLBACK_ITABLE => Ok(options.itable(self.interface_word, self.slot)),
            other => Err(unknown("fallback", other)),
        }
    }
}

/// Makes an unlinked site. It generates no code. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_new(
    family: Option<&picache_family>,
    selector: u64,
    options: *const picache_site_options,
    out: Option<&mut MaybeUninit<*mut picache_site>>,
) -> picache_status {
    create_raw(out, || {
        // SAFETY: the contract.
        let options = unsafe { sized::read_or_default("options", options) }?.convert()?;
        let site = ManuallyDrop::new(required("family", family)?.0.site_with(selector, options)?);
        Ok(ptr::with_exposed_provenance_mut(site.as_ptr().expose_provenance()))
    })
}

/// Ends the site's entry. Its attachments and inline slots go on working until they are freed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_free(site: Option<&mut picache_site>) {
    if let Some(site) = site {
        guard(|| site_at(Some(site)).map(ManuallyDrop::into_inner).map(drop));
    }
}

/// The number by which questions, events and reports know the site.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_id(
    site: Option<&picache_site>,
    out: Option<&mut MaybeUninit<u64>>,
) -> picache_status {
    produce(out, || Ok(site_at(site)?.id().into()))
}

/// A function that dispatches through the site, to be cast to the type of its callees. It is the
/// same each time, and lasts as long as the site.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_entry(
    site: Option<&picache_site>,
    out: Option<&mut MaybeUninit<Address>>,
) -> picache_status {
    produce(out, || Ok(site_at(site)?.entry()?.as_ptr() as Address))
}

/// Whether a peek found the action, and stored it.
///
/// # Safety
/// Unless it is null, `out` is writable.
#[inline(always)]
unsafe fn peek(
    site: Option<&picache_site>,
    key: u64,
    second_key: u64,
    out: *mut picache_action,
) -> bool {
    let site = site.filter(|_| !out.is_null()).and_then(|it| site_at(Some(it)).ok());
    let Some(action) = site.and_then(|it| it.peek2(key, second_key)) else { return false };
    // SAFETY: the caller vouches for the place.
    unsafe { out.write(action.into()) };
    true
}

/// What every lookup does when its peek fails. It is out of line, so that a hit needs no frame.
///
/// # Safety
/// As for picache_site_lookup2.
#[cold]
#[inline(never)]
unsafe fn look_further(
    site: Option<&picache_site>,
    key: u64,
    second_key: u64,
    resolver: picache_resolver_fn,
    context: *mut c_void,
    out: *mut picache_action,
) -> picache_status {
    // SAFETY: the contract.
    unsafe {
        deliver(out, || {
            let site = &*site_at(site)?;
            let Some(resolver) = resolver else { return Ok(site.lookup2(key, second_key)) };
            Ok(site.lookup2_with(key, second_key, move |miss| ask(resolver, context, miss)))
        })
    }
}

/// Whether the site's family has guards of two words. A null site is left for the lookup to refuse.
#[inline(always)]
fn has_second_key(site: Option<&picache_site>) -> bool {
    site.is_some() && site_at(site).is_ok_and(|site| site.family().has_second_key())
}

/// The status of a lookup with one word at a site that needs two. It is out of line, as `look_further` is.
#[cold]
#[inline(never)]
fn refuse_one_word(site: Option<&picache_site>) -> picache_status {
    unguarded(|| check_one_word(site_at(site)?.family(), "picache_site_lookup2"))
}

/// The action for a receiver with `key`. A hit takes no lock. A miss asks the resolver, and links
/// the site as a call would. A family with two words refuses it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_lookup(
    site: Option<&picache_site>,
    key: u64,
    out: *mut picache_action,
) -> picache_status {
    if has_second_key(site) {
        return refuse_one_word(site);
    }
    // SAFETY: the contract.
    unsafe {
        if peek(site, key, 0, out) {
            return PICACHE_OK;
        }
        look_further(site, key, 0, None, ptr::null_mut(), out)
    }
}

/// As picache_site_lookup, with `resolver` and `context` standing in for the family's own.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_lookup_with(
    site: Option<&picache_site>,
    key: u64,
    resolver: picache_resolver_fn,
    context: *mut c_void,
    out: *mut picache_action,
) -> picache_status {
    if has_second_key(site) {
        return refuse_one_word(site);
    }
    // SAFETY: the contract.
    unsafe {
        if resolver.is_none() {
            return deliver(out, || site_at(site).and_then(|_| required("resolver", None)));
        }
        if peek(site, key, 0, out) {
            return PICACHE_OK;
        }
        look_further(site, key, 0, resolver, context, out)
    }
}

/// As picache_site_lookup_with, for a guard of two words. A null `resolver` means the family's own.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_lookup2(
    site: Option<&picache_site>,
    key: u64,
    second_key: u64,
    resolver: picache_resolver_fn,
    context: *mut c_void,
    out: *mut picache_action,
) -> picache_status {
    // SAFETY: the contract.
    unsafe {
        if peek(site, key, second_key, out) {
            return PICACHE_OK;
        }
        look_further(site, key, second_key, resolver, context, out)
    }
}

/// Does what the site's stub would do for `receiver`, up to the action: it computes the key, and
/// reads the VM's vtables and itables, which a lookup never does. A family with two words refuses it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_dispatch(
    site: Option<&picache_site>,
    receiver: u64,
    out: *mut picache_action,
) -> picache_status {
    // SAFETY: the contract.
    unsafe {
        deliver(out, || {
            let site = site_at(site)?;
            check_one_word(site.family(), "picache_site_dispatch2")?;
            Ok(site.dispatch(receiver))
        })
    }
}

/// As picache_site_dispatch, for a guard of two words. The second comes from `argument`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_dispatch2(
    site: Option<&picache_site>,
    receiver: u64,
    argument: u64,
    out: *mut picache_action,
) -> picache_status {
    // SAFETY: the contract.
    unsafe { deliver(out, || Ok(site_at(site)?.dispatch2(receiver, argument))) }
}

/// Starts or pauses counting calls by receiver. When off it costs nothing, and keeps the counts.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_set_counting(
    site: Option<&picache_site>,
    on: bool,
) -> picache_status {
    guard(|| site_at(site).map(|site| site.set_counting(on)))
}

/// Puts the site's guards in order of their counts.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_reorder(site: Option<&picache_site>) -> picache_status {
    guard(|| site_at(site).map(|site| site.reorder()))
}
