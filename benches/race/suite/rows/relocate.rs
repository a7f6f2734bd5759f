//! What a collection costs that moves every class.

use std::cell::Cell;

use fastrand::Rng;
use picache::{Family, Scope, WordRole};

use super::linking::attached;
use crate::suite::caller::Course;
use crate::suite::report::{Outcome, Table, count};
use crate::suite::timing::{Effort, Side, interleave, time};
use crate::suite::workload::{SELECTORS, Workload};
use crate::suite::world::{Design, OTHER_SPACE, World};

const SITES_PER_CLASS: usize = 100;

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
        let worlds = [0; 2].map(|_| World::new(&workload, Design::default()));
        let moved = worlds.each_ref().map(World::moved_objects);
        let courses = [0, 1].map(|side| {
            [&worlds[side].objects, &moved[side]]
                .map(|it| Course::among(&worlds[side], &workload, it))
        });
        let families = worlds.each_ref().map(World::moving_methods);
        let callers = [0, 1].map(|side| attached(&courses[side][0], &families[side]));
        callers.iter().for_each(|caller| caller.pass());

        let spaces = [Cell::new(0), Cell::new(0)];
        let collect = |side: usize, follow: Follow, misses: usize| {
            let (engine, space) = (&worlds[side].engine, &spaces[side]);
            let expected = engine.stats().misses + misses as u64;
            space.set(1 - space.get());
            let (each, ()) = time(sites, || {
                follow(&families[side]);
                // SAFETY: there is one thread.
                unsafe { engine.reclaim(engine.epoch().expect("a barrier")) }.expect("our epoch");
                callers[side].check(&courses[side][space.get()]);
            });
            assert_eq!(engine.stats().misses, expected);
            each
        };
        let sides: [Side<'_>; 2] =
            [&|| collect(0, relocate_keys, 0), &|| collect(1, invalidate_all, sites)];
        let times = interleave(effort.rounds.div_ceil(2), &sides);
        table.push(format!("{} | {} | {selectors}", count(sites), count(classes)), times);
    }
    Ok(table)
}
