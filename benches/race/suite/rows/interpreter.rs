//! What an interpreter gets from sites, with no machine code.

use crate::suite::interpreter::in_c::Sends;
use crate::suite::interpreter::{in_rust, peer_names};
use crate::suite::report::{Cell, Outcome, Table, count, fastest};
use crate::suite::timing::Effort;
use crate::suite::workload::{Order, Workload};

const MONOMORPHIC: &[usize] = &[1];
const POLYMORPHIC: &[usize] = &[2, 4, 8, 16];

pub fn peek_mono(effort: &Effort) -> Outcome {
    Ok(peek(&effort.tripled(), MONOMORPHIC))
}

pub fn peek_poly(effort: &Effort) -> Outcome {
    Ok(peek(&effort.brief(), POLYMORPHIC))
}

pub fn lookup_c(effort: &Effort) -> Outcome {
    let (effort, sends, mut table) = (&effort.brief(), Sends::build(effort)?, table());
    let race = |workload: &Workload, seed| sends.race("lookup", effort, workload, seed);
    add_cells(&mut table, "C", effort, &[MONOMORPHIC, POLYMORPHIC].concat(), race);
    Ok(table)
}

fn peek(effort: &Effort, class_counts: &[usize]) -> Table {
    let mut table = table();
    match Sends::build(effort) {
        Ok(sends) => add_cells(&mut table, "C", effort, class_counts, |workload, seed| {
            sends.race("peek", effort, workload, seed)
        }),
        Err(why) => table.note = Some(format!("Only from Rust. C was skipped: {why}.")),
    }
    let race = |workload: &Workload, seed| in_rust::race(effort, workload, seed);
    add_cells(&mut table, "Rust", effort, class_counts, race);
    table
}

fn table() -> Table {
    Table::new("from | classes | sites", &["ours", "data cache"]).with_details(&["peers tried"])
}

/// `race` is given a seed, and returns our time and then each peer's.
fn add_cells(
    table: &mut Table,
    language: &str,
    effort: &Effort,
    class_counts: &[usize],
    race: impl Fn(&Workload, u64) -> Vec<f64>,
) {
    for &classes in class_counts {
        let orders: &[_] =
            if classes == 1 { &[Order::Repeating] } else { &[Order::Repeating, Order::Random] };
        let names: Vec<_> = peer_names(classes).iter().map(|&name| name.into()).collect();
        for &order in orders {
            for &sites in effort.site_counts {
                let workload = Workload::uniform(effort, sites, classes, order);
                let times = effort.over_builds(|seed| race(&workload, seed));
                let (peer, tried) = fastest(&names, &times[1..]);
                let label = format!("{language} | {classes}, {order} | {}", count(sites));
                table
                    .push_cell(label, Cell { figures: vec![times[0], peer], details: vec![tried] });
            }
        }
    }
}
