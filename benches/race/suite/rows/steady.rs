//! What recovery costs sites that have nothing to recover from.

use fastrand::Rng;
use picache::SiteState;

use crate::suite::report::{Cell, Outcome, Table, count};
use crate::suite::sides::ours::{self, Ours};
use crate::suite::timing::{Effort, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::operation::Operation;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{CLASSES, Degrees, Order, SELECTORS, Workload};

/// The reclaims in a cell. It is the longest rest between two trials, so an old site has one in it.
const RECLAIMS: usize = 1024;
/// The trials that each site has: while its rest doubles, and then once it is at its longest.
const TRIALS: [u64; 2] = [7, 1];
/// The start of a cell, whose ratio is also shown. A young site has most of its trials in it.
const FIRST_RECLAIMS: usize = 64;

/// Times the sites from their birth, for two cells. Each has four figures: the nanoseconds per call
/// with recovery and without, and then the same for its first reclaims alone.
fn lifetime(workload: &Workload, has_slots: bool, seed: u64) -> Vec<f64> {
    let design = Design { operation: Operation::Methods, ..Design::default() };
    // Reclaims are an engine's clock, so each side needs its own.
    let worlds = [(); 2].map(|()| World::new(workload, design, seed));
    let courses = worlds.each_ref().map(|world| Course::new(world, workload));
    let sides = [0, 1].map(|side| {
        let family = ours::family_with(&worlds[side], |builder| builder.recovery(side == 0));
        Ours::cold(&courses[side], &family, has_slots)
    });
    let pass_and_reclaim = |side: usize| {
        sides[side].runner.pass();
        ours::reclaim(&worlds[side]);
    };

    let sites = workload.sites.len() as u64;
    let mut figures = Vec::new();
    let mut trials = 0;
    for trials_of_site in TRIALS {
        let mut times = [Vec::new(), Vec::new()];
        for reclaim in 0..RECLAIMS {
            for side in [reclaim % 2, 1 - reclaim % 2] {
                times[side].push(time(workload.classes.len(), || pass_and_reclaim(side)).0);
            }
        }
        // These are means, since a median would leave out the few passes that pay for a trial.
        for reclaims in [RECLAIMS, FIRST_RECLAIMS] {
            let mean = |times: &Vec<f64>| times[..reclaims].iter().sum::<f64>() / reclaims as f64;
            figures.extend(times.iter().map(mean));
        }

        trials += trials_of_site * sites;
        for (world, trials) in worlds.iter().zip([trials, 0]) {
            let stats = world.engine.stats();
            assert_eq!(stats.sites(SiteState::Hashed), sites, "a site is not megamorphic");
            assert_eq!((stats.trials, stats.evictions), (trials, 0));
        }
    }
    figures
}

pub fn steady_megamorphic(effort: &Effort) -> Outcome {
    let effort = &effort.brief();
    let sites = effort.site_counts[1];
    let workload = |seed| {
        let rng = &mut Rng::with_seed(seed);
        Workload::mix(effort, sites, SELECTORS, Degrees::All(CLASSES), Order::Random, rng)
    };
    let calls = count(workload(0).classes.len());
    let axes = "form | sites | calls between reclaims | reclaims";
    let mut table = Table::new(axes, &["recovery on", "recovery off"])
        .with_details(&["ratio in the first 64 of those"]);
    for (form, has_slots) in [("cold slot", true), ("call", false)] {
        let label = format!("{form} | {} | {calls}", count(sites));
        if !effort.includes(&label) {
            continue;
        }
        let figures = effort.over_builds(|seed| lifetime(&workload(seed), has_slots, seed));
        let (cells, _) = figures.as_chunks();
        for (age, &[on, off, first_on, first_off]) in ["first", "next"].iter().zip(cells) {
            let details = vec![format!("{:.2}", first_on / first_off)];
            let label = format!("{label} | the {age} {}", count(RECLAIMS));
            table.push_cell(label, Cell { figures: vec![on, off], details });
        }
    }
    table.unless_empty()
}
