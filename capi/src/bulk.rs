//! Making all of a function's sites at once.

use picache::SiteOptions;

use crate::boundary::{catch_panics, clear_handles};
use crate::family::picache_family;
use crate::pointer::{array, required};
use crate::site::{picache_site, picache_site_options, site_handle};
use crate::sized;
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
