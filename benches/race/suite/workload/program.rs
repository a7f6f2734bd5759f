//! The realistic program: small functions, a few of them hot, whose sites see classes in runs.
//!
//! The sites' degrees are Rubinius's. The other parameters are guesses, and not from a trace.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use fastrand::Rng;

use super::mix::{ranked_classes, rubinius_degree};
use super::{Activation, CLASSES, Order, Site, Workload, Zipf, shuffled, sites_called};
use crate::suite::timing::Effort;

const SITES_IN_FUNCTION: RangeInclusive<usize> = 4..=16;
/// A cold program has longer functions, such as those that set a module up.
const SITES_IN_COLD_FUNCTION: RangeInclusive<usize> = 16..=48;
/// The trips of a function that has a loop, as every fourth one does.
const TRIPS: RangeInclusive<usize> = 2..=12;
/// A phase calls a few functions in turn, and does so several times.
const FUNCTIONS_IN_PHASE: usize = 8;
const REPEATS_OF_PHASE: RangeInclusive<usize> = 1..=16;
/// The share of sites that have the same receiver as the site before.
const KEEPS_RECEIVER: f64 = 0.4;
/// The chance that a site sees its last class again without drawing a new one.
const RUN_GOES_ON: f64 = 0.7;
/// Steps of this size spread any run of points evenly between 0 and 1.
const GOLDEN_RATIO: f64 = 0.618_033_988_7;

impl Workload {
    pub fn program(effort: &Effort, sites: usize, selectors: usize, rng: &mut Rng) -> Workload {
        let functions = cut_into_functions(sites, SITES_IN_FUNCTION, rng);
        let activations = schedule(&functions, 4 * effort.calls, rng);
        Workload::with_schedule(functions, activations, selectors, rng)
    }

    /// A program with no hot function. It calls each function in turn, and does so `laps` times.
    pub fn cold_program(sites: usize, selectors: usize, laps: usize, rng: &mut Rng) -> Workload {
        let functions = cut_into_functions(sites, SITES_IN_COLD_FUNCTION, rng);
        let lap = (0..functions.len()).map(|function| Activation { function, trips: 1 });
        let activations = lap.cycle().take(laps * functions.len()).collect();
        Workload::with_schedule(functions, activations, selectors, rng)
    }

    fn with_schedule(
        functions: Vec<Range<usize>>,
        activations: Vec<Activation>,
        selectors: usize,
        rng: &mut Rng,
    ) -> Workload {
        let called: Vec<_> = sites_called(&functions, &activations).collect();
        let sites = describe_sites(&functions, &called, selectors, rng);
        let classes = receivers(&sites, &called, rng);
        let order = Order::Runs;
        Workload { sites, functions, activations, order, classes, passes: 1 }.unevenly_spaced(rng)
    }
}

fn cut_into_functions(
    sites: usize,
    lengths: RangeInclusive<usize>,
    rng: &mut Rng,
) -> Vec<Range<usize>> {
    let mut functions = Vec::new();
    let mut start = 0;
    while start < sites {
        let mut end = start + rng.usize(lengths.clone());
        if end + lengths.start() > sites {
            end = sites;
        }
        functions.push(start..end);
        start = end;
    }
    functions
}

/// Phases that make at least `calls` calls. The functions' heat follows Zipf's law.
fn schedule(functions: &[Range<usize>], calls: usize, rng: &mut Rng) -> Vec<Activation> {
    let mut by_heat = Vec::new();
    for (rank, function) in shuffled(functions.len(), rng).into_iter().enumerate() {
        let trips = if rank % 4 == 2 { rng.usize(TRIPS) } else { 1 };
        by_heat.push(Activation { function, trips });
    }
    let zipf = Zipf::new(functions.len());
    let mut activations = Vec::new();
    let mut calls_made = 0;
    while calls_made < calls {
        let phase = [(); FUNCTIONS_IN_PHASE].map(|()| by_heat[zipf.draw(by_heat.len(), rng)]);
        for activation in phase.repeat(rng.usize(REPEATS_OF_PHASE)) {
            calls_made += activation.trips * functions[activation.function].len();
            activations.push(activation);
        }
    }
    activations
}

/// Gives each site a selector and classes. `called` has the site of each call in a pass.
fn describe_sites(
    functions: &[Range<usize>],
    called: &[usize],
    selectors: usize,
    rng: &mut Rng,
) -> Vec<Site> {
    let mut sites = Vec::new();
    let count = functions.iter().map(Range::len).sum();
    for function in functions {
        for number in function.clone() {
            let selector = if selectors < count { rng.usize(..selectors) } else { number };
            let keeps_receiver = number > function.start && rng.f64() < KEEPS_RECEIVER;
            sites.push(Site { selector, keeps_receiver, ..Site::default() });
        }
    }

    // A few hot sites make most of the calls. Degrees are dealt evenly from the hottest site down,
    // so that those few have their fair share of each.
    let mut heat = vec![0; count];
    for &site in called {
        heat[site] += 1;
    }
    let mut by_heat: Vec<_> = (0..count).collect();
    by_heat.sort_by_key(|&site| (Reverse(heat[site]), site));

    let ranked = ranked_classes(selectors, rng);
    let zipf = Zipf::new(CLASSES);
    let mut quantile = rng.f64();
    for number in by_heat {
        if sites[number].keeps_receiver {
            // The site before is as hot and has a lower number, so it has its classes already.
            sites[number].classes = sites[number - 1].classes.clone();
            continue;
        }
        quantile = (quantile + GOLDEN_RATIO).fract();
        let site = &mut sites[number];
        while site.classes.len() < rubinius_degree(quantile) {
            let class = ranked[site.selector][zipf.draw(CLASSES, rng)];
            if !site.classes.contains(&class) {
                site.classes.push(class);
            }
        }
    }
    sites
}

/// The receiver's class in each call.
fn receivers(sites: &[Site], called: &[usize], rng: &mut Rng) -> Vec<usize> {
    let zipf = Zipf::new(CLASSES);
    let mut last_seen: Vec<_> =
        sites.iter().map(|site| site.classes[rng.usize(..site.classes.len())]).collect();
    let mut classes = Vec::with_capacity(called.len());
    for &number in called {
        let site = &sites[number];
        if site.keeps_receiver {
            last_seen[number] = last_seen[number - 1];
        } else if rng.f64() >= RUN_GOES_ON {
            last_seen[number] = site.classes[zipf.draw(site.classes.len(), rng)];
        }
        classes.push(last_seen[number]);
    }
    classes
}
