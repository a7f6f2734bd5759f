//! Misses on two threads at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use super::linking::{PLACES, attached, distinct, linking};
use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::ours::{self, Ours};
use crate::suite::timing::{Effort, interleave, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::world::{Design, World};

/// How often a round is tried in the hope that its threads get a CPU each.
const TRIES: usize = 8;

/// Nanoseconds per miss on the slowest thread, and whether the threads started together.
fn round(threads: usize, sites: usize, design: Design, seed: u64) -> (f64, bool) {
    let world = World::new(&distinct(0..2 * sites), design, seed);
    let family = ours::family(&world);
    let halves = [0, sites].map(|at| distinct(at..at + sites));
    let courses = halves.each_ref().map(|half| Course::new(&world, half));
    let callers = courses.each_ref().map(|course| attached(course, &family));
    let ready = AtomicUsize::new(0);
    let run = |caller: &Ours<'_>| {
        // Spinning, since a thread that slept would start late and meet no contention.
        ready.fetch_add(1, Ordering::Relaxed);
        while ready.load(Ordering::Relaxed) < threads {
            std::hint::spin_loop();
        }
        (Instant::now(), time(sites, || caller.runner.pass()).0)
    };
    let runs: Vec<_> = linking(&world, threads * sites, || {
        std::thread::scope(|scope| {
            let spawn = |caller| scope.spawn(move || run(caller));
            let running: Vec<_> = callers[..threads].iter().map(spawn).collect();
            running.into_iter().map(|thread| thread.join().expect("right results")).collect()
        })
    });
    let slowest = runs.iter().map(|&(_, per_miss)| per_miss).fold(0.0, f64::max);
    let (first, last) = (runs[0].0, runs[threads - 1].0);
    let lag = (first.max(last) - first.min(last)).as_nanos() as f64;
    (slowest, lag < 0.02 * slowest * sites as f64)
}

pub fn threads(effort: &Effort) -> Outcome {
    let sites = effort.most_sites();
    let sides = ["two threads at once", "one thread"];
    let mut table = Table::new("misses per thread | the stub", &sides);
    for (place, layout) in PLACES {
        let times = effort.over_builds(|seed| {
            let design = Design { layout, ..Design::default() };
            // Threads that take turns on one CPU never contend, and would pass for a quiet round.
            let together = || {
                let mut rounds = (0..TRIES).map(|_| round(2, sites, design, seed));
                let found = rounds.find(|&(_, together)| together || effort.is_quick);
                found.map_or(f64::INFINITY, |(per_miss, _)| per_miss)
            };
            interleave(effort.rounds, &[&together, &|| round(1, sites, design, seed).0])
        });
        if times[0].is_infinite() {
            return Err("two threads could not get a CPU each".into());
        }
        table.push(format!("{} | {place}", count(sites)), times);
    }
    Ok(table)
}
