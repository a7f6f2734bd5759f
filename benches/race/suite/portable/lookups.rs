//! Sends through the lookups that the first release had.

use picache::Engine;

use super::Times;
use super::vm::{Heap, Method, Program};
use crate::suite::timing::{Effort, interleave};
use crate::suite::workload::{Order, Workload};

pub const AXES: &str = "lookup | sites | classes";

fn race(effort: &Effort, workload: &Workload, seed: u64) -> Vec<f64> {
    let heap = Heap::new(seed);
    let program = Program::new(&heap, workload);
    let engine = Engine::for_lookups().expect("an engine");
    let (sends, reflective) = (heap.family(&engine), heap.family(&engine));
    let by_site = program.side(
        |selector| sends.site(selector.into()),
        // SAFETY: the family answers only with methods.
        |site, class| unsafe { Method::from_action(site.lookup(class.into())) },
    );
    let by_family = program.side(
        u64::from,
        // SAFETY: likewise.
        |&selector, class| unsafe {
            Method::from_action(reflective.lookup(selector, class.into()))
        },
    );
    interleave(effort.rounds, &[&by_site, &by_family])
}

pub fn run(effort: &Effort) -> Times {
    use Order::{Random, Repeating};
    let effort = &effort.brief();
    let (mut by_site, mut by_family) = (Times::new(), Times::new());
    for (classes, order) in
        [(1, Repeating), (4, Repeating), (4, Random), (16, Repeating), (16, Random)]
    {
        for sites in [1, effort.most_sites()] {
            let workload = Workload::uniform(effort, sites, classes, order);
            let times = effort.over_builds(|seed| race(effort, &workload, seed));
            let label = |lookup| format!("`{lookup}` | {sites} | {classes}, {order}");
            by_site.push((label("Site::lookup"), times[0]));
            by_family.push((label("Family::lookup"), times[1]));
        }
    }
    [by_site, by_family].concat()
}
