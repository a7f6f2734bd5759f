//! One site of ours against one of HotSpot's.

use super::hits::vtable_options;
use crate::suite::jvm::Jvm;
use crate::suite::report::{HAND, Outcome, Table};
use crate::suite::sides::hand;
use crate::suite::sides::ours::{self, Form, OptionsOfSite, Ours};
use crate::suite::timing::Effort;
use crate::suite::vm::course::Course;
use crate::suite::vm::runner;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{Order, Workload};

/// Java's kinds of call, each with the options of the site that stands for it.
const CALLS: [(&str, OptionsOfSite); 2] =
    [("virtual", vtable_options), ("interface", ours::default_options)];

pub fn not_inlined(effort: &Effort) -> Outcome {
    against(effort, &Jvm::start(false)?)
}

pub fn inlined(effort: &Effort) -> Outcome {
    against(&Effort { builds: 1, ..*effort }, &Jvm::start(true)?)
}

fn against(effort: &Effort, jvm: &Jvm) -> Outcome {
    let class_counts: &[usize] = if effort.is_quick { &[1, 16] } else { &[1, 2, 4, 8, 16] };
    let mut table = Table::new("call | order | classes", &["ours", "HotSpot", HAND]);
    for (call, options) in CALLS {
        for order in [Order::Repeating, Order::Random] {
            for &classes in class_counts {
                let label = format!("{call} | {order} | {classes}");
                if !effort.includes(&label) {
                    continue;
                }
                let workload = Workload::uniform(effort, 1, classes, order);
                let times = effort.over_builds(|seed| {
                    let world = World::new(&workload, Design::default(), seed);
                    let course = Course::new(&world, &workload);
                    let ours = Ours::warm(&course, &ours::family(&world), Form::ExactSlot, options);
                    let hand = hand::compile(&course);
                    let mut times = jvm.with_loop(call, &course, |round| {
                        runner::race(effort, &[&ours.runner, &hand], &[round])
                    });
                    times.swap(1, 2);
                    times
                });
                table.push(label, times);
            }
        }
    }
    table.note = Some(format!("{}.", jvm.name));
    table.unless_empty()
}
