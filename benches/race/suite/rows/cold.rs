//! What code costs that is compiled, and then runs only a few times.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;
use picache::SiteState;

use crate::suite::report::{Cell, Outcome, Table, count, figure};
use crate::suite::sides::empty_caches::{EmptyCaches, Strategy};
use crate::suite::sides::ours::{self, Function};
use crate::suite::timing::{Effort, quiet_medians, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::operation::Operation;
use crate::suite::vm::runner::Runner;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{SELECTORS, Workload};

const SITES: usize = 2048;
const QUICK_SITES: usize = 128;
const CALLS_PER_SITE: usize = 64;

/// One side's nanoseconds per site: in all, for compiling, and for running.
type Times = [f64; 3];

/// Compiles each function, and then makes one pass. `compile` is given the numbers of a function's
/// sites, and returns its address.
///
/// # Safety
/// `compile` publishes the function, and keeps it and all that it uses until this returns.
unsafe fn compile_and_run(course: &Course<'_>, compile: impl FnMut(Range<usize>) -> u64) -> Times {
    let Workload { sites, functions, .. } = course.workload;
    let (compiling, addresses) =
        time(sites.len(), || functions.iter().cloned().map(compile).collect());
    // SAFETY: the caller's promise is the same.
    let runner = unsafe { Runner::of_functions(course, addresses) };
    let (running, ()) = time(sites.len(), || runner.pass());
    [compiling + running, compiling, running]
}

fn our_round(course: &Course<'_>, has_slots: bool) -> Times {
    let family = ours::family(course.world);
    let slot_options = has_slots.then(|| ours::cold_slot_options(course.world, &family));
    let mut functions = Vec::new();
    let compile = |numbers| {
        let function = Function::compile(course, &family, numbers, slot_options.as_ref());
        let start = function.code.start().addr() as u64;
        functions.push(function);
        start
    };
    // SAFETY: each function is published, and is kept in `functions`.
    let times = unsafe { compile_and_run(course, compile) };

    // Each site has cached what it met, so none was quick by giving up or by having little to do.
    let sites = functions.iter().flat_map(|function| &function.sites);
    for (site, classes) in sites.zip(course.workload.classes_by_site()) {
        assert_eq!(classes.len(), CALLS_PER_SITE);
        let profile = site.profile();
        if profile.state != SiteState::Hashed {
            assert_eq!(profile.cases.len(), BTreeSet::from_iter(classes).len());
        }
    }
    let slots: usize = functions.iter().map(|function| function.code.slots().len()).sum();
    assert_eq!(slots, if has_slots { course.workload.sites.len() } else { 0 });
    times
}

fn peer_round(course: &Course<'_>, strategy: Strategy) -> Times {
    let mut caches = EmptyCaches::new(course, strategy);
    // SAFETY: each function is published, and is kept in `caches`.
    let times = unsafe { compile_and_run(course, |numbers| caches.compile(numbers)) };
    assert_eq!(caches.misses(), fewest_misses(course.workload, strategy));
    times
}

/// The misses that a cache of this kind must have in a pass, if it starts empty.
fn fewest_misses(workload: &Workload, strategy: Strategy) -> usize {
    match strategy {
        Strategy::Way => {
            let runs = |classes: &Vec<usize>| classes.chunk_by(usize::eq).count();
            workload.classes_by_site().iter().map(runs).sum()
        }
        Strategy::Table => {
            let mut meetings: Vec<_> =
                workload.calls().map(|(site, class)| (site.selector, class)).collect();
            meetings.sort_unstable();
            meetings.dedup();
            meetings.len()
        }
    }
}

/// Our [`Times`], and then those of each peer.
fn race(
    effort: &Effort,
    workload: &Workload,
    design: Design,
    has_slots: bool,
    seed: u64,
) -> Vec<f64> {
    let sides = 1 + Strategy::ALL.len();
    let mut samples = Vec::new();
    for round in 0..effort.rounds {
        let mut times = vec![Times::default(); sides];
        for side in (0..sides).map(|turn| (round + turn) % sides) {
            let world = World::new(workload, design, seed);
            let course = Course::new(&world, workload);
            times[side] = match side {
                0 => our_round(&course, has_slots),
                _ => peer_round(&course, Strategy::ALL[side - 1]),
            };
        }
        samples.push(times.concat());
    }
    quiet_medians(samples)
}

/// The cell for the figures that [`race`] gives.
fn cell(figures: &[f64]) -> Cell {
    let (sides, _) = figures.as_chunks::<3>();
    let [ours, compiling, running] = sides[0];
    let mut peers: Vec<_> = Strategy::ALL.iter().zip(&sides[1..]).collect();
    peers.sort_by(|a, b| a.1[0].total_cmp(&b.1[0]));
    let describe = |&(strategy, times): &(&Strategy, &Times)| {
        let [all, compiling, running] = times.map(figure);
        format!("{}: {all} ({compiling} compiling, {running} running)", strategy.name())
    };
    let tried: Vec<_> = peers.iter().map(describe).collect();
    Cell { figures: vec![ours, peers[0].1[0], compiling, running], details: vec![tried.join("; ")] }
}

pub fn cold(effort: &Effort) -> Outcome {
    let effort = &effort.brief();
    let sites = if effort.is_quick { QUICK_SITES } else { SITES };
    let sides = ["ours", "peer", "ours: compiling", "ours: running"];
    let mut table =
        Table::new("work | form | sites | selectors", &sides).with_details(&["peers tried"]);
    for (work, operation) in [("methods", Operation::Methods), ("fields", Operation::Fields)] {
        for (form, has_slots) in [("cold slot", true), ("call", false)] {
            for (name, selectors) in [(count(SELECTORS), SELECTORS), ("all".into(), sites)] {
                let label = format!("{work} | {form} | {} | {name}", count(sites));
                if !effort.includes(&label) {
                    continue;
                }
                let figures = effort.over_builds(|seed| {
                    let rng = &mut Rng::with_seed(seed);
                    let workload = Workload::cold_program(sites, selectors, CALLS_PER_SITE, rng);
                    let design = Design { operation, ..Design::default() };
                    race(effort, &workload, design, has_slots, seed)
                });
                table.push_cell(label, cell(&figures));
            }
        }
    }
    table.unless_empty()
}
