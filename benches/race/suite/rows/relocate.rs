//! What a collection costs that moves every class.

use fastrand::Rng;
use picache::{Family, Scope, WordRole};

use super::linking::attached;
use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::ours;
use crate::suite::timing::{Effort, Side, interleave, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::heap::OTHER_SPACE;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{SELECTORS, Workload};

const SITES_PER_CLASS: usize = 100;

/// Tells a family that its classes have moved.
type Follow = fn(&Family);

fn relocate_keys(family: &Family) {
    let moved =
        |role, word| Some(if role == WordRole::Key { word ^ u64::from(OTHER_SPACE) } else { word });
    // SAFETY: there is one thread.
    unsafe { family.relocate(moved) }.expect("a barrier");
}

fn invalidate_all(family: &Family) {
    family.invalidate(Scope::all()).expect("a barrier");
}

pub fn relocate(effort: &Effort) -> Outcome {
    let sites = effort.population / 10;
    let classes = sites / SITES_PER_CLASS;
    let mut table = Table::new("sites | classes | selectors", &["relocate", "invalidate"]);
    for selectors in [1, 8, SELECTORS] {
        let mut rng = Rng::with_seed(4);
        let workload =
            Workload::once((0..sites).map(|_| (rng.usize(..selectors), rng.usize(..classes))));
        let worlds = [0; 2].map(|_| World::new(&workload, Design::CALLEES_IN_BLOCKS, 0));
        let courses = worlds.each_ref().map(|world| Course::new(world, &workload));
        let families = worlds.each_ref().map(ours::family);
        let callers = [0, 1].map(|side| attached(&courses[side], &families[side]));
        for caller in &callers {
            caller.runner.pass();
        }

        let collect = |side: usize, follow: Follow, misses: usize| {
            let world = &worlds[side];
            let expected = world.engine.stats().misses + misses as u64;
            world.heap.move_classes();
            let (each, ()) = time(sites, || {
                follow(&families[side]);
                ours::reclaim(world);
                callers[side].runner.pass();
            });
            assert_eq!(world.engine.stats().misses, expected);
            each
        };
        let sides: [Side<'_>; 2] =
            [&|| collect(0, relocate_keys, 0), &|| collect(1, invalidate_all, sites)];
        let times = interleave(effort.rounds.div_ceil(2), &sides);
        table.push(format!("{} | {} | {selectors}", count(sites), count(classes)), times);
    }
    Ok(table)
}
