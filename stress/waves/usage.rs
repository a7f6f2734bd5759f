//! The memory held in each wave, and whether it levels off and falls after a peak.

use picache::Engine;

use super::{CYCLE, heap};
use crate::report;

/// What is asked of one figure.
struct Limit {
    name: &'static str,
    /// By how much a later cycle may exceed the second, besides a tenth.
    slack: usize,
    /// How much of its rise to a peak may be left when the cycle ends, in percent.
    left: Option<usize>,
}

const LIMITS: [Limit; 4] = [
    Limit { name: "code KiB", slack: 1024, left: Some(10) },
    Limit { name: "resident KiB", slack: 2048, left: Some(25) },
    Limit { name: "heap KiB", slack: 512, left: HEAP_LEFT },
    // The allocator maps its large blocks, and an arena is kept for reuse.
    Limit { name: "mappings", slack: 4, left: None },
];
/// About 30% is left. Over half of that is the bytes that describe code memory, a sixteenth of its
/// peak, which stay allocated though they are no longer resident.
const HEAP_LEFT: Option<usize> = Some(38);

/// In the order of `LIMITS`. `None` if the host does not say.
#[derive(Clone, Copy)]
pub struct Usage([Option<usize>; LIMITS.len()]);

impl Usage {
    pub fn now(engine: &Engine) -> Usage {
        heap::trim();
        let code = engine.stats().committed_bytes as usize / 1024;
        Usage([Some(code), report::resident_kib(), Some(heap::kib()), report::mappings()])
    }
}

pub struct Wave {
    pub loaded: Usage,
    pub unloaded: Usage,
}

pub fn heading() {
    let names = LIMITS.map(|limit| format!("{:>20}", limit.name)).concat();
    println!("each figure is with the wave loaded, then unloaded\n wave{:>20}{names}", "sites");
}

pub fn print(number: u64, sites: [usize; 2], Wave { loaded, unloaded }: &Wave) {
    let known =
        |figure: Option<usize>| figure.map_or("unknown".into(), |figure| figure.to_string());
    let cell = |(high, low)| format!("{:>20}", format!("{} {:>7}", known(high), known(low)));
    let figures = loaded.0.into_iter().zip(unloaded.0);
    let cells = [(Some(sites[0]), Some(sites[1]))].into_iter().chain(figures).map(cell);
    println!("{number:>5}{}", cells.collect::<String>());
}

/// The first cycle warms up, and the second is the measure of the rest.
pub fn complaints(start: Usage, waves: &[Wave]) -> Vec<String> {
    let mut complaints = Vec::new();
    for (index, Limit { name, slack, left }) in LIMITS.into_iter().enumerate() {
        let ends = |cycle: &[Wave]| {
            Some([cycle[0].loaded.0[index]?, cycle[cycle.len() - 1].unloaded.0[index]?])
        };
        let cycles: Option<Vec<_>> = waves.chunks_exact(CYCLE as usize).map(ends).collect();
        let (Some(cycles), Some(start)) = (cycles, start.0[index]) else { continue };
        for (number, &[peak, end]) in (1..).zip(&cycles) {
            let rise = |figure: usize| figure.saturating_sub(start);
            if left.is_some_and(|left| rise(end) * 100 > rise(peak) * left) {
                complaints.push(format!("{name} fell only from {peak} to {end} in cycle {number}"));
            }
            for (then, now) in cycles[1].into_iter().zip([peak, end]).filter(|_| number > 2) {
                if now > then + then / 10 + slack {
                    complaints.push(format!("{name} grew from {then} to {now} by cycle {number}"));
                }
            }
        }
    }
    complaints
}
