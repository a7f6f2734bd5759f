//! Every public operation, in any order, against a plain table of methods.
//!
//! ```text
//! PICACHE_SEEDS=17 cargo test --test random                  one seed
//! PICACHE_SEEDS=0..5000 cargo test --release --test random   a longer search
//! ```
//!
//! It relies on what the manual and the reference promise, and on the counts of calls and reclaims
//! after which caches warm up and recover. To add an operation, write one function in [`operations`]
//! and give it a line in the table there.
#![cfg(all(machine_code, not(picache_loom)))]

mod assumptions;
mod blame;
mod call;
mod checks;
mod collection;
mod coverage;
mod gated;
mod guard;
mod handlers;
mod memory;
mod names;
mod operations;
mod oracle;
mod plan;
mod recovery;
mod reports;
mod scopes;
mod served;
mod slot;
mod vm;
mod way;

use std::ops::Range;

use memory::Footprint;
use operations::{ending, sites};
use plan::Plan;
use vm::Vm;

const USUAL_SEEDS: u64 = 4 * plan::KINDS;
/// How many more seeds a run may take in order to reach every situation that [`coverage`] requires.
///
/// A seed fixes the choices, but not the addresses that the system gives out. Those decide the
/// lengths of code and the layout of tables, so a rare situation may come up in one run of a seed and
/// not in the next.
const SPARE_SEEDS: u64 = 10 * USUAL_SEEDS;

fn run(seed: u64) {
    let plan = Plan::of(seed);
    Vm::run(plan, seed, |vm| {
        sites::populate(vm);
        for step in 0..plan.steps {
            blame::step(step);
            operations::any(vm);
        }
        blame::operation("the ending");
        ending::either(vm);
    });
}

fn run_and_check_memory(seed: u64) {
    blame::seed(seed);
    let measure = || {
        let before = Footprint::now();
        run(seed);
        (before, Footprint::now())
    };
    let (mut before, mut after) = measure();
    // The process may set something up once and keep it. A leak happens again.
    if before != after {
        (before, after) = measure();
    }
    assert_eq!(before, after, "memory outlived the engine");
}

fn run_until_all_is_exercised(first_seed: u64) {
    for seed in first_seed..first_seed + SPARE_SEEDS {
        if coverage::missing().is_empty() {
            return;
        }
        run_and_check_memory(seed);
    }
    let missing = coverage::missing();
    assert!(missing.is_empty(), "no seed exercised {missing:?}");
}

fn requested_seeds() -> Option<Range<u64>> {
    let text = std::env::var("PICACHE_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("PICACHE_SEEDS is a number, or a range as 0..99");
    let seeds = match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "PICACHE_SEEDS is an empty range");
    Some(seeds)
}

/// The only test in its process, whose mappings it counts.
#[test]
fn any_order_of_operations_agrees_with_a_table_of_methods() {
    let is_emulated = std::env::var_os("PICACHE_RUNNER").is_some();
    let usual = 0..if is_emulated { plan::KINDS } else { USUAL_SEEDS };
    let seeds = requested_seeds().unwrap_or(usual);
    blame::on_failure(|| {
        for seed in seeds.clone() {
            run_and_check_memory(seed);
        }
        // A short run is for trying one seed, or for a slow emulator.
        if seeds.end - seeds.start >= USUAL_SEEDS {
            run_until_all_is_exercised(seeds.end);
        }
    });
}
