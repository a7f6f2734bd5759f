//! Which answers the hashed tables keep.

mod admission;
mod ages;
mod full;

use picache::{Family, Site, SiteOptions};
use picache_testkit::numbers;
use picache_testkit::port::{Port, Way};

/// The keys that make a site megamorphic. Tests use smaller ones.
const FIRST_KEYS: [u64; 2] = [1 << 30, 1 << 31];

/// A megamorphic site for the selector 0, whose table is empty.
fn megamorphic_site(family: &Family) -> Site {
    let site = family.site_with(0, SiteOptions::new().limit(1)).unwrap();
    numbers::check(&Port::open(&site, Way::Lookup), FIRST_KEYS);
    let is_first = |case: &picache::Case| FIRST_KEYS.contains(&case.key);
    family.invalidate(picache::Scope::matching(&is_first)).unwrap();
    site
}

/// Calls with each of `keys`, and returns the number of questions to the resolver.
#[track_caller]
fn questions(port: &Port<'_>, keys: impl IntoIterator<Item = u64>) -> u64 {
    let misses = || port.site.family().engine().stats().misses;
    let before = misses();
    numbers::check(port, keys);
    misses() - before
}
