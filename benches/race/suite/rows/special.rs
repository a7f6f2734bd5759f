//! Calls for which a compare chain is the wrong shape, or the layout is what counts.

use crate::suite::callees::{Layout, Methods};
use crate::suite::caller::{Course, Route};
use crate::suite::contest;
use crate::suite::report::{HAND, Outcome, Table, count};
use crate::suite::shapes::{self, Shape};
use crate::suite::timing::Effort;
use crate::suite::workload::{Order, Workload};
use crate::suite::world::{Design, World};

fn design(methods: Methods) -> Design {
    Design { methods, layout: Layout::PackedBlocks, ..Design::default() }
}

fn against_inline_vtable(effort: &Effort, classes: usize, methods: Methods) -> Outcome {
    let sites = effort.site_counts[1];
    let workload = Workload::uniform(effort, sites, classes, Order::Random);
    let cell = contest::run(&effort.tripled(), &workload, design(methods), |course| {
        vec![("inline vtable".into(), course.inline_vtable())]
    });
    let mut table = contest::table("sites | classes", "inline vtable");
    table.push_cell(format!("{} | {classes}", count(sites)), cell);
    Ok(table)
}

pub fn inherited(effort: &Effort) -> Outcome {
    against_inline_vtable(effort, 8, Methods::Inherited)
}

pub fn poly_field(effort: &Effort) -> Outcome {
    against_inline_vtable(effort, 4, Methods::Getters)
}

pub fn mono_packed(effort: &Effort) -> Outcome {
    let mut table = contest::table("sites and methods", "direct call");
    for sites in [1, 4, 12].map(|times| times * effort.most_sites()) {
        let workload = Workload::spread(effort, sites, sites, 1, Order::Repeating);
        let cell = contest::run(effort, &workload, design(Methods::Distinct), |course| {
            vec![("direct call".into(), course.direct())]
        });
        table.push_cell(count(sites), cell);
    }
    Ok(table)
}

pub fn tail(effort: &Effort) -> Outcome {
    let mut table = Table::new("sites", &["ours", "direct jump", HAND]);
    for &sites in effort.site_counts {
        let workload = Workload::uniform(effort, sites, 1, Order::Repeating);
        let times = effort.tripled().over_builds(|seed| {
            let world = World::new(&workload, Design { seed, ..design(Methods::Distinct) });
            let course = Course::new(&world, &workload);
            let guards = shapes::stubs(&world, &workload, Shape::FALLING_GUARD);
            let ours = course.unattached_tail_calls().linked(Route::Hashed, Default::default());
            let callers = [ours, course.direct_jumps(), course.tail_calls_through(guards)];
            course.race(effort, &callers, &[])
        });
        table.push(count(sites), times);
    }
    Ok(table)
}
