//! The cost of an operation follows the records that it changes, and not how many others there are.
#![cfg(all(machine_code, target_os = "linux", not(picache_loom)))]

mod busy_site;
mod crowd;
mod old_records;
mod operations;
mod pages;

use crowd::Crowd;
use operations::{CODE, FAMILIES, INVALIDATIONS, Operation, SITES};

/// The sizes of the crowds.
const BYSTANDERS: [u64; 3] = [400, 4_000, 40_000];
/// A table that doubles touches all its records, once in a long while. The median of a few tries
/// leaves that out.
const TRIES: u64 = 5;

fn median_pages(crowd: &Crowd, operation: Operation, first_word: u64) -> usize {
    let mut counts = Vec::new();
    for attempt in 0..TRIES {
        counts.push(operation(crowd, first_word + 0x10 * attempt));
        crowd.reclaim();
    }
    counts.sort_unstable();
    counts[counts.len() / 2]
}

/// In a larger crowd an operation's own records are further apart, and its trees are a little deeper. That
/// can double its pages. A walk over a hundred times as many bystanders adds far more.
fn allowed_pages(in_smallest_crowd: usize) -> usize {
    in_smallest_crowd * 3 + 10
}

/// The only test in its process, since only one thread can count pages.
#[test]
fn cost_follows_the_records_that_change() {
    pages::watch_this_thread();
    busy_site::check();
    old_records::check();
    no_operation_walks_its_bystanders();
}

fn no_operation_walks_its_bystanders() {
    let crowds = BYSTANDERS.map(Crowd::new);
    let mut too_costly = Vec::new();
    for (number, (name, operation)) in (1..).zip([SITES, CODE, INVALIDATIONS, FAMILIES].concat()) {
        let pages =
            crowds.each_ref().map(|crowd| median_pages(crowd, operation, 0x1_0000 * number));
        println!("{pages:5?} {name}");
        assert!(pages[0] > 0, "the count does not work");
        if pages.iter().any(|&count| count > allowed_pages(pages[0])) {
            too_costly.push(name);
        }
    }
    assert!(too_costly.is_empty(), "these touch more in a larger crowd: {too_costly:#?}");
}
