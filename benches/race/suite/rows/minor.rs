//! What a minor collection costs, among few old sites and among many.

use fastrand::Rng;
use picache::{Family, Fate, Scope, WordRole};

use super::linking::attached;
use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::ours::{self, Ours};
use crate::suite::timing::{Effort, interleave, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::heap::OTHER_SPACE;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{SELECTORS, Workload};

/// The classes with the lowest numbers are young, and each has one site.
const YOUNG_CLASSES: usize = 100;
const SITES_PER_OLD_CLASS: usize = 100;

/// What the young classes are in each collection.
#[derive(Clone, Copy)]
enum Young {
    /// They were young in the last collection too, and stay so.
    Survivors,
    /// They have been cached since the last collection, and become old.
    New,
}

/// Monomorphic sites, with those of the young classes spread among the old ones.
fn population(old_sites: usize) -> Workload {
    let mut rng = Rng::with_seed(6);
    let sites = old_sites + YOUNG_CLASSES;
    let spacing = sites / YOUNG_CLASSES;
    let old_classes = old_sites.div_ceil(SITES_PER_OLD_CLASS);
    Workload::once((0..sites).map(|site| {
        let is_young = site % spacing == 0 && site / spacing < YOUNG_CLASSES;
        let class =
            if is_young { site / spacing } else { YOUNG_CLASSES + rng.usize(..old_classes) };
        (rng.usize(..SELECTORS), class)
    }))
}

/// A VM with a generational collector.
struct Vm<'a> {
    world: &'a World,
    family: Family,
    caller: Ours<'a>,
    young: Young,
}

impl<'a> Vm<'a> {
    /// A VM whose sites are linked, and whose family has been told which words are old.
    fn new(course: &'a Course<'a>, young: Young) -> Vm<'a> {
        let family = ours::family(course.world);
        let caller = attached(course, &family);
        caller.runner.pass();
        let vm = Vm { world: course.world, family, caller, young };
        vm.collect();
        vm.check_every_site();
        vm
    }

    /// Moves the young classes. Returns the nanoseconds that the family took to follow them, and
    /// the number of keys that it showed.
    fn collect(&self) -> (f64, usize) {
        let heap = &self.world.heap;
        let first_old_key = u64::from(heap.class_word(YOUNG_CLASSES));
        let mut keys_shown = 0;
        let fate = |role, word: u64| {
            keys_shown += usize::from(role == WordRole::Key);
            if role != WordRole::Key || word & !u64::from(OTHER_SPACE) >= first_old_key {
                return Fate::Old(word);
            }
            let moved = word ^ u64::from(OTHER_SPACE);
            match self.young {
                Young::Survivors => Fate::Young(moved),
                Young::New => Fate::Old(moved),
            }
        };
        heap.move_first_classes(YOUNG_CLASSES);
        // SAFETY: there is one thread. A class that has become old is invalidated before it stands
        // for a new one, and so moves again.
        let (total, report) = time(1, || unsafe { self.family.relocate_young(fate) });
        assert!(report.expect("a barrier").sites.is_empty(), "a site has lost its case");
        (total, keys_shown)
    }

    /// One collection, in nanoseconds.
    fn round(&self) -> f64 {
        if let Young::New = self.young {
            for class in 0..YOUNG_CLASSES {
                let key = self.world.heap.class_word(class).into();
                self.family.invalidate(Scope::key(key)).expect("a barrier");
            }
            self.look_up_young_classes();
        }
        ours::reclaim(self.world);
        let (total, keys_shown) = self.collect();
        assert_eq!(keys_shown, YOUNG_CLASSES);
        self.world.checking_hits(|| self.look_up_young_classes());
        total
    }

    fn look_up_young_classes(&self) {
        let sites = &self.caller.sites;
        let young_sites = sites.iter().step_by(sites.len() / YOUNG_CLASSES);
        for (site, class) in young_sites.zip(0..YOUNG_CLASSES) {
            site.lookup(self.world.heap.class_word(class).into());
        }
    }

    /// Checks that the machine code has followed the classes. A round does not, since a pass of the
    /// larger side would empty the processor's caches.
    fn check_every_site(&self) {
        self.world.checking_hits(|| self.caller.runner.pass());
    }
}

pub fn minor(effort: &Effort) -> Outcome {
    let sizes = [effort.population / 5, effort.population / 500];
    let workloads = sizes.map(population);
    let mut table =
        Table::new("old sites | young classes", &["among the larger", "among the smaller"]);
    for (name, young) in [("survivors", Young::Survivors), ("new", Young::New)] {
        let worlds =
            workloads.each_ref().map(|workload| World::new(workload, Design::CALLEES_IN_BLOCKS, 0));
        let courses = [0, 1].map(|side| Course::new(&worlds[side], &workloads[side]));
        let vms = courses.each_ref().map(|course| Vm::new(course, young));
        let times = interleave(8 * effort.rounds, &[&|| vms[0].round(), &|| vms[1].round()]);
        // Two moves bring a class back to where it was, so both of its places are checked.
        for vm in &vms {
            vm.check_every_site();
            vm.round();
            vm.check_every_site();
        }
        table.push(format!("{} | {name}", sizes.map(count).join(" and ")), times);
    }
    Ok(table)
}
