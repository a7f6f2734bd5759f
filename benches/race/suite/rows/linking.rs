//! What it costs to change sites.

use picache::{Family, Scope, SiteState};
use region::Protection;

use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::ours::{self, Ours};
use crate::suite::timing::{Effort, interleave, time};
use crate::suite::vm::callees::Layout;
use crate::suite::vm::course::Course;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{SELECTORS, Workload};

const VICTIMS: usize = 100;
/// The classes of a population, but for one more that only its victims see.
const CLASSES: usize = 16;
/// Where a one-case stub goes, and the layout of callees that brings that about.
pub const PLACES: [(&str, Layout); 2] =
    [("in front of its callee", Layout::Blocks), ("on its own", Layout::Shuffled)];

/// Sites of which no two have the same selector and class, so each needs a new stub.
pub fn distinct(sites: std::ops::Range<usize>) -> Workload {
    Workload::once(sites.map(|site| (site % SELECTORS, site / SELECTORS)))
}

/// Calls with no slots, each attached to a new site of `family`.
pub fn attached<'a>(course: &'a Course<'a>, family: &Family) -> Ours<'a> {
    let mut caller = Ours::unattached_calls(course);
    caller.attach(ours::new_sites(course, family, ours::default_options));
    caller
}

/// Checks that `link` gives each of `sites` sites one miss, one new stub and one patch.
pub fn linking<T>(world: &World, sites: usize, link: impl FnOnce() -> T) -> T {
    let totals = || {
        let stats = world.engine.stats();
        [stats.misses, stats.stubs, stats.patches]
    };
    let before = totals();
    let result = link();
    assert_eq!(totals(), before.map(|total| total + sites as u64));
    result
}

/// A new engine each time, so that the growth of its tables is paid for.
fn misses(workload: &Workload, design: Design, seed: u64) -> f64 {
    let world = World::new(workload, design, seed);
    let course = Course::new(&world, workload);
    let caller = attached(&course, &ours::family(&world));
    let sites = workload.sites.len();
    linking(&world, sites, || time(sites, || caller.runner.pass()).0)
}

fn mprotect_pairs() -> f64 {
    const PAIRS: usize = 256;
    // With inaccessible neighbours the kernel has no mappings to split or merge: its best case.
    let size = region::page::size();
    let mut pages = region::alloc(3 * size, Protection::NONE).expect("three pages");
    let page = pages.as_mut_ptr::<u8>().wrapping_add(size);
    // SAFETY: the page is ours, and is writable when it is written.
    let patch = |byte: usize| unsafe {
        region::protect(page, size, Protection::READ_WRITE).expect("mprotect");
        page.write_volatile(byte as u8);
        region::protect(page, size, Protection::READ_EXECUTE).expect("mprotect");
    };
    patch(0);
    time(PAIRS, || (0..PAIRS).for_each(patch)).0
}

pub fn link(effort: &Effort) -> Outcome {
    let workload = distinct(0..effort.most_sites());
    let mut table = Table::new("the stub", &["ours", "mprotect pair"]);
    for (place, layout) in PLACES {
        let times = effort.over_builds(|seed| {
            let design = Design { layout, ..Design::default() };
            interleave(effort.rounds, &[&|| misses(&workload, design, seed), &mprotect_pairs])
        });
        table.push(place.into(), times);
    }
    Ok(table)
}

/// Monomorphic sites, with victims of selector 0 spread among them.
fn population(sites: usize) -> Workload {
    Workload::once((0..sites).map(|site| match site % (sites / VICTIMS) {
        0 => (0, CLASSES),
        _ => (site % SELECTORS, site / SELECTORS % CLASSES),
    }))
}

fn sizes(effort: &Effort) -> [usize; 2] {
    [effort.population, effort.population / 10]
}

pub fn scale(effort: &Effort) -> Outcome {
    let create_and_link = |workload: &Workload| {
        let world = World::new(workload, Design::CALLEES_IN_BLOCKS, 0);
        let course = Course::new(&world, workload);
        let family = ours::family(&world);
        let mut caller = Ours::unattached_calls(&course);
        // Otherwise only the smaller side would fit in pages that the last round had faulted in.
        #[cfg(target_env = "gnu")]
        // SAFETY: it has no preconditions.
        unsafe {
            libc::malloc_trim(0)
        };
        let (total, ()) = time(1, || {
            caller.attach(ours::new_sites(&course, &family, ours::default_options));
            caller.runner.pass();
        });
        assert_eq!(world.engine.stats().sites(SiteState::Monomorphic), workload.sites.len() as u64);
        total
    };
    let [large, small] = sizes(effort).map(population);
    let rounds = effort.rounds.div_ceil(3);
    let times = interleave(rounds, &[&|| create_and_link(&large), &|| create_and_link(&small)]);
    let mut table = Table::new("sites", &["the larger", "the smaller"]);
    table.push(sizes(effort).map(count).join(" and "), times);
    Ok(table)
}

pub fn invalidate(effort: &Effort) -> Outcome {
    let workloads = sizes(effort).map(population);
    let worlds =
        workloads.each_ref().map(|workload| World::new(workload, Design::CALLEES_IN_BLOCKS, 0));
    let courses = [0, 1].map(|side| Course::new(&worlds[side], &workloads[side]));
    let families = worlds.each_ref().map(ours::family);
    let callers = [0, 1].map(|side| attached(&courses[side], &families[side]));
    for caller in &callers {
        caller.runner.pass();
    }

    let of_class: fn(u64) -> Scope<'static> = Scope::key;
    let scopes = [("a class", of_class), ("a selector and class", |key| Scope::pair(0, key))];
    let mut table = Table::new("sites | scope", &["among the larger", "among the smaller"]);
    for (name, scope) in scopes {
        let round = |side: usize| {
            let world = &worlds[side];
            let sites = &callers[side].sites;
            let key = world.heap.class_word(CLASSES).into();
            let patches = world.engine.stats().patches;
            let (total, report) = time(1, || families[side].invalidate(scope(key)));
            assert_eq!(report.expect("a barrier").sites.len(), VICTIMS);
            for victim in sites.iter().step_by(sites.len() / VICTIMS) {
                victim.lookup(key);
            }
            assert_eq!(world.engine.stats().patches, patches + 2 * VICTIMS as u64);
            total
        };
        let times = interleave(20 * effort.rounds, &[&|| round(0), &|| round(1)]);
        table.push(format!("{} | {name}", sizes(effort).map(count).join(" and ")), times);
    }
    for caller in &callers {
        caller.runner.pass();
    }
    Ok(table)
}
