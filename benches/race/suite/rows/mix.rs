//! A realistic mix of sites against the best inline data cache for it.

use crate::suite::callees::Layout;
use crate::suite::contest;
use crate::suite::report::{Outcome, count};
use crate::suite::timing::Effort;
use crate::suite::workload::Workload;
use crate::suite::world::Design;

pub fn mix(effort: &Effort, selectors: usize) -> Outcome {
    run(effort, selectors, false)
}

pub fn reattached(effort: &Effort, selectors: usize) -> Outcome {
    run(effort, selectors, true)
}

fn run(effort: &Effort, selectors: usize, attaches_again: bool) -> Outcome {
    // More builds and fewer rounds: layouts differ by more than rounds do.
    let effort = &effort.brief().tripled();
    let sites = effort.most_sites();
    let design = Design { layout: Layout::PackedBlocks, attaches_again, ..Design::default() };
    let mut table = contest::table("sites | monomorphic sites", "data cache");
    for (shape, workload) in [
        ("61%, all sites equally hot", Workload::even_mix(effort, sites, selectors)),
        ("97%, the rest in an inner loop", Workload::skewed_mix(effort, sites, selectors)),
    ] {
        let cell = contest::run(effort, &workload, design, contest::data_caches);
        table.push_cell(format!("{} | {shape}", count(sites)), cell);
    }
    Ok(table)
}
