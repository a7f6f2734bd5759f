//! Calls that hit, from machine code.

use picache::SiteOptions;

use crate::suite::callees::Methods;
use crate::suite::caller::{Caller, Course, Route};
use crate::suite::contest;
use crate::suite::hand::Fallback;
use crate::suite::report::{HAND, Outcome, Table, count};
use crate::suite::timing::Effort;
use crate::suite::workload::{InnerLoop, Order, Send, Workload};
use crate::suite::world::{Design, World};

type Competitors = for<'a> fn(&'a Course<'a>) -> Vec<Caller<'a>>;

fn race(
    effort: &Effort,
    workload: &Workload,
    design: Design,
    competitors: Competitors,
) -> Vec<f64> {
    effort.over_builds(|seed| {
        let world = World::new(workload, Design { seed, ..design });
        let course = Course::new(&world, workload);
        course.race(effort, &competitors(&course), &[])
    })
}

fn by_sites(
    effort: &Effort,
    peer: &'static str,
    design: Design,
    competitors: Competitors,
) -> Outcome {
    let mut table = Table::new("sites", &["ours", peer, HAND]);
    for &sites in effort.site_counts {
        let workload = Workload::uniform(effort, sites, 1, Order::Repeating);
        table.push(count(sites), race(&effort.tripled(), &workload, design, competitors));
    }
    Ok(table)
}

pub fn mono(effort: &Effort) -> Outcome {
    by_sites(effort, "direct call", Design::default(), |course| {
        vec![course.ours(Route::Vtable), course.direct(), course.hand_emitted(Fallback::Vtable)]
    })
}

pub fn field(effort: &Effort) -> Outcome {
    by_sites(
        effort,
        "call of a getter",
        Design { methods: Methods::NamedFields, ..Design::default() },
        |course| {
            vec![course.ours(Route::Field), course.direct(), course.hand_emitted(Fallback::Vtable)]
        },
    )
}

fn against_inline_vtable(effort: &Effort, class_counts: &[usize], order: Order) -> Outcome {
    let mut table = Table::new("sites | classes", &["ours", "inline vtable", HAND]);
    for &sites in effort.site_counts {
        for &classes in class_counts {
            let workload = Workload::uniform(effort, sites, classes, order);
            let times = race(effort, &workload, Design::default(), |course| {
                let ours = course.ours(Route::Vtable);
                vec![ours, course.inline_vtable(), course.hand_emitted(Fallback::Vtable)]
            });
            table.push(format!("{} | {classes}", count(sites)), times);
        }
    }
    Ok(table)
}

pub fn poly_repeating(effort: &Effort) -> Outcome {
    against_inline_vtable(&effort.tripled(), &[2, 4], Order::Repeating)
}

pub fn poly_random(effort: &Effort) -> Outcome {
    against_inline_vtable(effort, &[2, 4, 8], Order::Random)
}

pub fn vtable(effort: &Effort) -> Outcome {
    against_inline_vtable(effort, &[16, 64], Order::Random)
}

pub fn hashed(effort: &Effort) -> Outcome {
    let mut table = contest::table("sites | classes | interfaces", "our vtable stub");
    for &sites in effort.site_counts {
        for classes in [16, 64] {
            let workload = Workload::uniform(effort, sites, classes, Order::Random);
            for interfaces in [1, 32] {
                let design = Design { interfaces, ..Design::default() };
                let cell = contest::run(effort, &workload, design, |course| {
                    vec![("our vtable stub".into(), course.ours(Route::Vtable))]
                });
                table.push_cell(format!("{} | {classes} | {interfaces}", count(sites)), cell);
            }
        }
    }
    Ok(table)
}

pub fn itable(effort: &Effort) -> Outcome {
    let mut table = Table::new("sites | interfaces", &["itable", "vtable stub", "hashed"]);
    for &sites in effort.site_counts {
        let workload = Workload::uniform(effort, sites, 16, Order::Random);
        for interfaces in [1, 2, 4, 8, 16, 32] {
            let design = Design { interfaces, ..Design::default() };
            let times = race(&Effort { builds: 1, ..*effort }, &workload, design, |course| {
                [Route::Itable, Route::Vtable, Route::Hashed].map(|route| course.ours(route)).into()
            });
            table.push(format!("{} | {interfaces}", count(sites)), times);
        }
    }
    Ok(table)
}

pub fn swap(effort: &Effort) -> Outcome {
    let two_sites = |classes: [&[usize]; 2]| {
        let sends = classes.map(|classes| Send { selector: 0, classes: classes.to_vec() });
        Workload::new(effort, sends.into(), InnerLoop::default(), Order::Repeating)
    };
    let (swapping, still) = (two_sites([&[0, 1], &[0, 1]]), two_sites([&[0], &[1]]));
    let times = effort.tripled().over_builds(|seed| {
        let world = World::new(&swapping, Design::seeded(seed));
        let (swapping, still) = (Course::new(&world, &swapping), Course::new(&world, &still));
        // First, so that its guards get the places in front of the callees.
        let monomorphic = still.ours(Route::Vtable);
        let callers =
            [swapping.ours(Route::Vtable), monomorphic, swapping.hand_emitted(Fallback::Vtable)];
        swapping.race(effort, &callers, &[])
    });
    let mut table = Table::new("sites", &["ours", "ours, not swapping", HAND]);
    table.push(count(2), times);
    Ok(table)
}

pub fn counting(effort: &Effort) -> Outcome {
    let mut table = Table::new("sites | classes", &["counting", "not counting"]);
    for &sites in effort.site_counts {
        for (classes, order) in [(1, Order::Repeating), (4, Order::Repeating), (16, Order::Random)]
        {
            let workload = Workload::uniform(effort, sites, classes, order);
            let times = race(effort, &workload, Design::default(), |course| {
                let plain = course.ours(Route::Vtable);
                let counting = course.ours_with(Route::Vtable, SiteOptions::new().counting(true));
                assert!(counting.sites[0].profile().cases[0].calls > Some(0));
                vec![counting, plain]
            });
            table.push(format!("{} | {classes}, {order}", count(sites)), times);
        }
    }
    Ok(table)
}
