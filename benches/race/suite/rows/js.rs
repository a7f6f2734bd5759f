//! What a JavaScript-like VM does besides calling methods.

use crate::suite::contest::fastest;
use crate::suite::js::property::{self, Access, Form};
use crate::suite::js::runner::Times;
use crate::suite::js::{keyed, operator, watchpoint};
use crate::suite::report::{Cell, Outcome, Table, count};
use crate::suite::timing::Effort;
use crate::suite::workload::{Order, Workload};

const TRIED: &[&str] = &["peers tried"];
/// The first is the one that the target is for.
const SLOT_FIRST: [Form; 3] = [Form::Slot, Form::SlotAndCall, Form::Call];
const CALL_FIRST: [Form; 3] = [Form::Call, Form::SlotAndCall, Form::Slot];

fn site_counts(effort: &Effort) -> [usize; 2] {
    if effort.is_quick { [8, 80] } else { [256, 2048] }
}

/// Our first side, the fastest peer, and then any other sides of ours.
fn cell(effort: &Effort, build: impl Fn(u64) -> Times) -> Cell {
    let mut names = Vec::new();
    let mut figures = effort.over_builds(|seed| {
        let Times { sides, peers } = build(seed);
        names = peers;
        sides
    });
    let (peer, tried) = fastest(&names, &figures.split_off(figures.len() - names.len()));
    figures.insert(1, peer);
    Cell { figures, details: vec![tried] }
}

fn accesses(
    effort: &Effort,
    accesses: [Access; 2],
    shape_counts: &[usize],
    forms: [Form; 3],
) -> Outcome {
    let sides = [forms[0].name(), "data cache", forms[1].name(), forms[2].name()];
    let mut table = Table::new("sites | access | shapes", &sides).with_details(TRIED);
    for sites in site_counts(effort) {
        for &shapes in shape_counts {
            let order = if shapes == 1 { Order::Repeating } else { Order::Random };
            let workload = Workload::uniform(effort, sites, shapes, order);
            for access in accesses {
                let cell =
                    cell(effort, |seed| property::race(effort, &workload, access, forms, seed));
                table.push_cell(format!("{} | {} | {shapes}", count(sites), access.name()), cell);
            }
        }
    }
    Ok(table)
}

pub fn property(effort: &Effort) -> Outcome {
    accesses(&effort.tripled(), [Access::Get, Access::Set], &[1], SLOT_FIRST)
}

pub fn poly_property(effort: &Effort) -> Outcome {
    accesses(&effort.brief(), [Access::Get, Access::Set], &[2, 4, 8], CALL_FIRST)
}

pub fn transition(effort: &Effort) -> Outcome {
    accesses(&effort.tripled(), [Access::Add, Access::Inherit], &[1], SLOT_FIRST)
}

pub fn keyed(effort: &Effort) -> Outcome {
    let mut table = Table::new("sites", &["ours", "global table"]).with_details(TRIED);
    for sites in site_counts(effort) {
        let classes = keyed::SHAPES * keyed::NAMES;
        let workload = Workload::uniform(effort, sites, classes, Order::Random);
        table.push_cell(count(sites), cell(effort, |seed| keyed::race(effort, &workload, seed)));
    }
    Ok(table)
}

pub fn operator(effort: &Effort) -> Outcome {
    let effort = &effort.brief();
    let mut table = Table::new("sites | pairs", &["ours", "data cache"]).with_details(TRIED);
    for sites in site_counts(effort) {
        for pairs in 1..=operator::PAIRS.len() {
            let workload = operator::workload(effort, sites, pairs);
            let cell = cell(effort, |seed| operator::race(effort, &workload, seed));
            table.push_cell(format!("{} | {pairs}", count(sites)), cell);
        }
    }
    Ok(table)
}

pub fn watchpoint(effort: &Effort) -> Outcome {
    let effort = &effort.tripled();
    let mut table = Table::new("sites", &["ours", "no check"]);
    for sites in site_counts(effort) {
        let workload = Workload::uniform(effort, sites, 1, Order::Repeating);
        let times = effort.over_builds(|seed| watchpoint::race(effort, &workload, seed).sides);
        table.push(count(sites), times);
    }
    Ok(table)
}
