//! Sites that find out that their receivers have changed.

mod back_off;
mod late_classes;
mod reports;
#[cfg(machine_code)]
mod shortage;
#[cfg(machine_code)]
mod slots;
mod trials;

use picache::{Engine, Family, Site, SiteOptions};
use picache_testkit::numbers;
use picache_testkit::port::Port;
use picache_testkit::rounds::{TRIAL_RECLAIMS, reclaim};

/// The most cases that a [`site`] compares.
const LIMIT: u64 = 4;

fn family() -> Family {
    numbers::summing(&Engine::new().unwrap()).build().unwrap()
}

fn site(family: &Family) -> Site {
    family.site_with(0, SiteOptions::new().limit(LIMIT as usize)).unwrap()
}

/// The keys of the site's cases, in their order.
fn keys(site: &Site) -> Vec<u64> {
    Vec::from_iter(site.profile().cases.iter().map(|case| case.key))
}

fn trials(family: &Family) -> u64 {
    family.engine().stats().trials
}

/// Calls with each of `keys` and then reclaims, `rounds` times.
#[track_caller]
fn run(port: &Port<'_>, keys: impl IntoIterator<Item = u64> + Clone, rounds: usize) {
    for _ in 0..rounds {
        numbers::check(port, keys.clone());
        reclaim(port.site.family().engine());
    }
}

/// Takes a site that has just grown through its first trial, in which it meets only `keys`.
#[track_caller]
fn narrow_to(port: &Port<'_>, keys: impl IntoIterator<Item = u64> + Clone) {
    run(port, keys, 2 * TRIAL_RECLAIMS);
}
