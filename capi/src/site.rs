//! Sites: making one, and the two ways in that need no JIT, which are its entry and its lookups.
//!
//! A lookup is an interpreter's hot path. Each one peeks in line, and leaves misses and errors to cold
//! functions that are out of line, so that a hit needs no stack frame.

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};

use picache::{Site, SiteOptions};

use crate::Address;
use crate::action::picache_action;
use crate::boundary::{catch_panics, create_raw, produce, status_of};
use crate::family::{check_one_word, picache_family};
use crate::number::Flags;
use crate::pointer::{null_error, required};
use crate::resolver::{ask, deliver, picache_resolver_fn};
use crate::sized::{self, Growable};
use crate::status::*;

/// A call site: the cases and profile that its attachments, entry and lookups share.
pub struct picache_site(());

/// Gives `site` to the C caller, who owns it from here on. [`borrow_site`] turns the handle back into it.
pub(crate) fn site_handle(site: Site) -> *mut picache_site {
    let address = ManuallyDrop::new(site).as_ptr().expose_provenance();
    ptr::with_exposed_provenance_mut(address)
}

/// Borrows the site that a handle stands for, and refuses a null handle.
///
/// Unlike other handles, this one is not a box. A `Site` is a single pointer, and that pointer is the
/// handle, so that the header's inline peek can read the site directly. The result is a `ManuallyDrop`
/// because the C caller still owns the site.
#[inline(always)]
pub(crate) fn borrow_site(handle: Option<&picache_site>) -> Result<ManuallyDrop<Site>> {
    // A reference to the empty `picache_site` may read no bytes, so only its address is used. The right
    // to read the site is the provenance that `site_handle` exposed.
    let address = ptr::from_ref(required("site", handle)?).addr();
    let pointer = ptr::with_exposed_provenance(address);
    // SAFETY: `site_handle` got the pointer from `Site::as_ptr`. Only picache_site_free drops the
    // site, and the C caller does not use the handle after that.
    Ok(ManuallyDrop::new(unsafe { Site::from_ptr(pointer) }))
}

/// When megamorphic, uses the family's hashed table.
pub const PICACHE_FALLBACK_HASHED: u32 = 0;
/// When megamorphic, calls through the receiver's vtable slot with the index `slot`.
pub const PICACHE_FALLBACK_VTABLE: u32 = 1;
/// When megamorphic, calls through the receiver's itable slot with the index `slot`, in the row for
/// `interface_word`.
pub const PICACHE_FALLBACK_ITABLE: u32 = 2;

/// Starts with counting on.
pub const PICACHE_SITE_COUNTING: u32 = 1;
/// The answer for the first receiver serves every receiver, with no guard: a final method.
pub const PICACHE_SITE_BOUND: u32 = 2;
/// The answer for `bound_key` serves every receiver, with no guard: a super send.
pub const PICACHE_SITE_BOUND_TO_KEY: u32 = 4;

const SITE_FLAGS: u32 = PICACHE_SITE_COUNTING | PICACHE_SITE_BOUND | PICACHE_SITE_BOUND_TO_KEY;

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

// SAFETY: `size` comes first, and the other fields are integers.
unsafe impl Growable for picache_site_options {}

impl picache_site_options {
    /// Converts the options to those of the Rust API.
    pub(crate) fn convert(&self) -> Result<SiteOptions> {
        let flags = Flags::new("site", self.flags, SITE_FLAGS)?;
        let mut options =
            SiteOptions::new().user_word(self.user_word).counting(flags.has(PICACHE_SITE_COUNTING));
        if self.limit != 0 {
            options = options.limit(self.limit as usize);
        }
        if flags.has(PICACHE_SITE_BOUND) {
            options = options.bound();
        }
        if flags.has(PICACHE_SITE_BOUND_TO_KEY) {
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
        // SAFETY: the C caller's `options` is null or as long as its `size` says.
        let options = unsafe { sized::read_or_default("options", options) }?.convert()?;
        let family = required("family", family)?;
        Ok(site_handle(family.0.site_with(selector, options)?))
    })
}

/// Frees the site and its entry. Its attachments and inline slots go on working until they are freed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_free(site: Option<&mut picache_site>) {
    let Some(handle) = site else { return };
    catch_panics(|| {
        let site = borrow_site(Some(handle))?;
        drop(ManuallyDrop::into_inner(site));
        Ok(())
    });
}

/// The number by which questions, events and reports know the site.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_id(
    site: Option<&picache_site>,
    out: Option<&mut MaybeUninit<u64>>,
) -> picache_status {
    produce(out, || Ok(borrow_site(site)?.id().into()))
}

/// A function that dispatches through the site, to be cast to the type of its callees. It is the
/// same each time, and lasts as long as the site.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_entry(
    site: Option<&picache_site>,
    out: Option<&mut MaybeUninit<Address>>,
) -> picache_status {
    produce(out, || Ok(borrow_site(site)?.entry()?.as_ptr() as Address))
}

/// The fast path of a lookup: if the site has the action cached, stores it in `out` and returns true.
///
/// A null `site` or `out` gives false, like a miss, and `look_further` then reports the error.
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
    // Test for null before `borrow_site` does, since it would record an error.
    if site.is_none() || out.is_null() {
        return false;
    }
    let Ok(site) = borrow_site(site) else { return false };
    let Some(action) = site.peek2(key, second_key) else { return false };
    // SAFETY: `out` is not null, so it is writable.
    unsafe { out.write(action.into()) };
    true
}

/// The slow path of a lookup, for when `peek` has failed: reports a null argument, or else does the
/// full lookup. A null `resolver` means the family's own.
///
/// # Safety
/// Unless it is null, `out` is writable. Unless it is null, `resolver` can be called with `context`.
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
    let lookup = || {
        let site = borrow_site(site)?;
        let Some(resolver) = resolver else { return Ok(site.lookup2(key, second_key)) };
        Ok(site.lookup2_with(key, second_key, move |miss| {
            // SAFETY: `resolver` is not null, so it can be called with `context`.
            unsafe { ask(resolver, context, miss) }
        }))
    };
    // SAFETY: `out` is null or writable.
    unsafe { deliver(out, lookup) }
}

/// Whether the site's family has keys of two words. A null site is left for the lookup to refuse.
#[inline(always)]
fn has_second_key(site: Option<&picache_site>) -> bool {
    site.is_some() && borrow_site(site).is_ok_and(|site| site.family().has_second_key())
}

/// Reports the error of a lookup with one word at a site whose keys have two.
#[cold]
#[inline(never)]
fn refuse_one_word(site: Option<&picache_site>) -> picache_status {
    status_of(|| {
        let site = borrow_site(site)?;
        check_one_word(site.family(), "picache_site_lookup2")
    })
}

/// Reports the error of a lookup that needs a resolver and was given none. A null `out` or `site` is
/// reported first, as in every other lookup.
#[cold]
#[inline(never)]
fn refuse_null_resolver(site: Option<&picache_site>, out: *mut picache_action) -> picache_status {
    status_of(|| {
        required("out", NonNull::new(out))?;
        required("site", site)?;
        Err(null_error("resolver"))
    })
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
    // SAFETY: the C caller's `out` is null or writable.
    if unsafe { peek(site, key, 0, out) } {
        return PICACHE_OK;
    }
    // SAFETY: the C caller's `out` is null or writable, and there is no resolver to call.
    unsafe { look_further(site, key, 0, None, ptr::null_mut(), out) }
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
    if resolver.is_none() {
        return refuse_null_resolver(site, out);
    }
    // SAFETY: the C caller's `out` is null or writable.
    if unsafe { peek(site, key, 0, out) } {
        return PICACHE_OK;
    }
    // SAFETY: the C caller's `out` is null or writable, and it passed `context` for `resolver`.
    unsafe { look_further(site, key, 0, resolver, context, out) }
}

/// As picache_site_lookup_with, for a key of two words. A null `resolver` means the family's own.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_lookup2(
    site: Option<&picache_site>,
    key: u64,
    second_key: u64,
    resolver: picache_resolver_fn,
    context: *mut c_void,
    out: *mut picache_action,
) -> picache_status {
    // SAFETY: the C caller's `out` is null or writable.
    if unsafe { peek(site, key, second_key, out) } {
        return PICACHE_OK;
    }
    // SAFETY: the C caller's `out` is null or writable, and it passed `context` for `resolver`.
    unsafe { look_further(site, key, second_key, resolver, context, out) }
}

/// Does what the site's stub would do for `receiver`, up to the action: it computes the key, and
/// reads the VM's vtables and itables, which a lookup never does. A family with two words refuses it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_dispatch(
    site: Option<&picache_site>,
    receiver: u64,
    out: *mut picache_action,
) -> picache_status {
    let lookup = || {
        let site = borrow_site(site)?;
        check_one_word(site.family(), "picache_site_dispatch2")?;
        // SAFETY: the C caller passes a receiver that is as the family's key and tables describe.
        Ok(unsafe { site.dispatch(receiver) })
    };
    // SAFETY: the C caller's `out` is null or writable.
    unsafe { deliver(out, lookup) }
}

/// As picache_site_dispatch, for a key of two words. The second comes from `argument`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_site_dispatch2(
    site: Option<&picache_site>,
    receiver: u64,
    argument: u64,
    out: *mut picache_action,
) -> picache_status {
    let lookup = || {
        let site = borrow_site(site)?;
        // SAFETY: the C caller passes a receiver and an argument that are as the family's two keys and
        // its tables describe.
        Ok(unsafe { site.dispatch2(receiver, argument) })
    };
    // SAFETY: the C caller's `out` is null or writable.
    unsafe { deliver(out, lookup) }
}

/// Starts or pauses counting calls by receiver. When off it costs nothing, and keeps the counts. A
/// counting site does not forget cases as others do to recover.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_set_counting(
    site: Option<&picache_site>,
    on: bool,
) -> picache_status {
    catch_panics(|| {
        borrow_site(site)?.set_counting(on);
        Ok(())
    })
}

/// Puts the site's guards in order of their counts.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_reorder(site: Option<&picache_site>) -> picache_status {
    catch_panics(|| {
        borrow_site(site)?.reorder();
        Ok(())
    })
}
