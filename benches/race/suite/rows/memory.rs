//! Bytes per site.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use picache::{Engine, SiteState};

use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::ours::{self, Ours};
use crate::suite::timing::Effort;
use crate::suite::vm::course::Course;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{SELECTORS, Workload};

/// Counts only when asked to, so that the timed rows pay one predictable branch.
struct Counting {
    is_on: AtomicBool,
    bytes: AtomicIsize,
}

#[global_allocator]
static HEAP: Counting = Counting { is_on: AtomicBool::new(false), bytes: AtomicIsize::new(0) };

impl Counting {
    fn count(&self, taken: usize, freed: usize) {
        if self.is_on.load(Relaxed) {
            self.bytes.fetch_add(taken as isize - freed as isize, Relaxed);
        }
    }
}

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.count(layout.size(), 0);
        // SAFETY: our caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.count(layout.size(), 0);
        // SAFETY: our caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.count(size, layout.size());
        // SAFETY: our caller's promises are the same.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.count(0, layout.size());
        // SAFETY: our caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The heap and stub bytes that `make` keeps, for each of the sites that it leaves in `state`.
fn per_site<T>(engine: &Engine, sites: usize, state: SiteState, make: impl FnOnce() -> T) -> f64 {
    let stub_bytes = engine.stats().stub_bytes;
    HEAP.is_on.store(true, Relaxed);
    let _kept = make();
    HEAP.is_on.store(false, Relaxed);
    let stats = engine.stats();
    assert_eq!(stats.sites(state), sites as u64);
    (HEAP.bytes.swap(0, Relaxed) as f64 + (stats.stub_bytes - stub_bytes) as f64) / sites as f64
}

fn unlinked(workload: &Workload) -> f64 {
    let world = World::new(workload, Design::default(), 0);
    let course = Course::new(&world, workload);
    let family = ours::family(&world);
    per_site(&world.engine, workload.sites.len(), SiteState::Unlinked, || {
        ours::new_sites(&course, &family, ours::default_options)
    })
}

fn monomorphic(workload: &Workload) -> f64 {
    // The callees are in one block. A guard in front of one would be counted as the callee's, and
    // not as a stub.
    let world = World::new(workload, Design::default(), 0);
    let course = Course::new(&world, workload);
    let family = ours::family(&world);
    let mut caller = Ours::unattached_calls(&course);
    per_site(&world.engine, workload.sites.len(), SiteState::Monomorphic, || {
        caller.attach(ours::new_sites(&course, &family, ours::default_options));
        caller.runner.pass();
    })
}

pub fn memory(effort: &Effort) -> Outcome {
    let sides = ["unlinked", "attached and monomorphic", "the same, sharing nothing"];
    let mut table = Table::new("sites", &sides).without_ratio();
    // Several sizes, since tables that double are fuller at some than at others.
    for sites in [10, 52, 100, 300].map(|share| effort.population * share / 1000) {
        let sharing = Workload::once((0..sites).map(|site| (site % SELECTORS, 0)));
        let apart = Workload::once((0..sites).map(|site| (site, site)));
        let bytes = vec![unlinked(&sharing), monomorphic(&sharing), monomorphic(&apart)];
        table.push(count(sites), bytes);
    }
    Ok(table)
}
