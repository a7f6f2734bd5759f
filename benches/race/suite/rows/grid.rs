//! Every kind of site against the best inline data cache for it.

use std::sync::{LazyLock, Mutex};

use rustc_hash::FxHashMap;

use crate::suite::callees::{Layout, Methods};
use crate::suite::contest;
use crate::suite::hand::LIMIT;
use crate::suite::report::{Cell, Outcome, count};
use crate::suite::timing::{Effort, geometric_mean};
use crate::suite::workload::{Order, SELECTORS, Workload};
use crate::suite::world::Design;

const CLASS_COUNTS: [usize; 6] = [1, 2, 4, 8, 16, 64];
const QUICK_CLASS_COUNTS: [usize; 3] = [1, 4, 20];
const ORDERS: [Order; 3] = [Order::Repeating, Order::Random, Order::Skewed];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Point {
    sites: usize,
    classes: usize,
    order: Order,
    selector_each: bool,
    getters: bool,
    in_vm: bool,
}

/// A quarter of the full product. Each choice of sites, classes and order has two points that are
/// opposite in the three other factors, and the four such pairs take turns.
fn points(effort: &Effort) -> Vec<Point> {
    let class_counts: &[_] = if effort.is_quick { &QUICK_CLASS_COUNTS } else { &CLASS_COUNTS };
    let mut points = Vec::new();
    for (i, &sites) in effort.site_counts.iter().enumerate() {
        for (j, &classes) in class_counts.iter().enumerate() {
            for (k, order) in ORDERS.into_iter().enumerate() {
                let pair = (i + j + k) % 4;
                for factors in [pair, !pair] {
                    let [getters, in_vm, selector_each] = [1, 2, 4].map(|bit| factors & bit != 0);
                    points.push(Point { sites, classes, order, selector_each, getters, in_vm });
                }
            }
        }
    }
    points
}

impl Point {
    fn label(self) -> String {
        let Point { sites, classes, order, .. } = self;
        let selectors = if self.selector_each { "one each" } else { "few" };
        let callees = if self.getters { "getters" } else { "methods" };
        let memory = if self.in_vm { "the VM's" } else { "ours" };
        format!("{} | {classes} | {order} | {selectors} | {callees} | {memory}", count(sites))
    }

    fn race(self, effort: &Effort) -> Cell {
        let selectors = if self.selector_each { self.sites } else { SELECTORS };
        let workload = Workload::spread(effort, self.sites, selectors, self.classes, self.order);
        let design = Design {
            methods: if self.getters { Methods::Getters } else { Methods::Distinct },
            layout: if self.in_vm { Layout::Vm } else { Layout::PackedBlocks },
            ..Design::default()
        };
        contest::run(&effort.brief(), &workload, design, contest::data_caches)
    }
}

fn cells(effort: &Effort, wanted: fn(&Point) -> bool) -> Outcome {
    /// Both rows show the same figures for the cells that they share.
    static RACED: LazyLock<Mutex<FxHashMap<Point, Cell>>> = LazyLock::new(Mutex::default);
    let mut raced = RACED.lock().expect("no earlier panic");
    let axes = "sites | classes | order | selectors | callees | memory";
    let mut table = contest::table(axes, "data cache");
    let points: Vec<_> = points(effort).into_iter().filter(wanted).collect();
    for &point in &points {
        let cell = raced.entry(point).or_insert_with(|| point.race(effort));
        table.push_cell(point.label(), cell.clone());
    }
    // A getter saves us the call, which could hide a loss on methods.
    let [methods, getters] = [false, true].map(|getters| {
        let cells =
            points.iter().filter(|point| point.getters == getters).map(|point| &raced[point]);
        let ratios: Vec<_> = cells.map(|cell| cell.figures[0] / cell.figures[1]).collect();
        geometric_mean(ratios.into_iter())
    });
    let note = format!("The ratio is {methods:.2} for methods and {getters:.2} for getters.");
    table.note = (!effort.is_quick).then_some(note);
    Ok(table)
}

pub fn grid(effort: &Effort) -> Outcome {
    cells(effort, |_| true)
}

pub fn megamorphic(effort: &Effort) -> Outcome {
    cells(effort, |point| point.classes > LIMIT)
}
