//! How well sites recover when a program changes phase.

use std::hint::black_box;

use fastrand::Rng;
use picache::{Site, SiteState};

use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::ours::{self, Ours};
use crate::suite::timing::{Effort, interleave, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::operation::Operation;
use crate::suite::vm::runner;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{CLASSES, Degrees, Order, SELECTORS, Workload};

/// The reclaims in the first phase. They give each site one trial, which leaves it megamorphic.
const RECLAIMS_BEFORE: usize = 8;
/// The reclaims between the change and the timing.
const RECLAIMS_AFTER: usize = 20;

#[derive(Clone, Copy)]
enum Form {
    ColdSlot,
    Call,
    Lookup,
}

const CELLS: [(&str, Operation, Form); 5] = [
    ("methods | cold slot", Operation::Methods, Form::ColdSlot),
    ("methods | call", Operation::Methods, Form::Call),
    ("methods | lookup", Operation::Methods, Form::Lookup),
    ("fields | cold slot", Operation::Fields, Form::ColdSlot),
    ("fields | call", Operation::Fields, Form::Call),
];

/// The same sites, before and after the change.
struct Phases<'a> {
    before: Course<'a>,
    after: Course<'a>,
}

impl Phases<'_> {
    /// Takes our sites through both phases, and the fresh ones through the second. Each function
    /// makes one pass of its phase.
    fn go_through(&self, before: impl Fn(), after: impl Fn()) {
        let world = self.after.world;
        let sites = self.after.workload.sites.len() as u64;
        let phase = |reclaims, pass: &dyn Fn()| {
            pass();
            for _ in 0..reclaims {
                ours::reclaim(world);
                pass();
            }
            world.engine.stats()
        };
        // The totals are checked and not the profiles, since a site whose profile has been read
        // keeps a record of what it forgets.
        let stats = phase(RECLAIMS_BEFORE, &before);
        assert_eq!((stats.sites(SiteState::Hashed), stats.trials), (sites, sites));
        let stats = phase(RECLAIMS_AFTER, &after);
        assert_eq!(stats.sites(SiteState::Monomorphic), 2 * sites, "a site has not recovered");
    }

    fn race_code(&self, effort: &Effort, has_slots: bool) -> Vec<f64> {
        let Phases { before, after } = self;
        let [changed, fresh] =
            [(); 2].map(|()| Ours::cold(after, &ours::family(after.world), has_slots));
        let both_after = || {
            changed.runner.pass();
            fresh.runner.pass();
        };
        self.go_through(|| changed.runner.pass_of(before), both_after);
        after.world.checking_hits(|| runner::race(effort, &[&changed.runner, &fresh.runner], &[]))
    }

    fn race_lookups(&self, effort: &Effort) -> Vec<f64> {
        let Course { world, workload, .. } = self.after;
        let [changed, fresh] = [(); 2]
            .map(|()| ours::new_sites(&self.after, &ours::family(world), ours::default_options));
        let [before, after] = [&self.before, &self.after].map(Lookups::new);
        let both_after = || {
            after.pass(&changed);
            after.pass(&fresh);
        };
        self.go_through(|| before.pass(&changed), both_after);

        let round = |sites: &[Site]| {
            after.pass(sites);
            let passes = || {
                for _ in 0..workload.passes {
                    after.pass(sites);
                }
            };
            time(workload.calls_in_round(), passes).0
        };
        world.checking_hits(|| interleave(effort.rounds, &[&|| round(&changed), &|| round(&fresh)]))
    }
}

/// A loop of method calls, as lookups whose callees are not called.
struct Lookups {
    /// The key of each lookup in a pass.
    keys: Vec<u64>,
    /// The sum of the addresses of their callees.
    sum: u64,
}

impl Lookups {
    fn new(Course { world, workload, .. }: &Course<'_>) -> Lookups {
        let mut lookups = Lookups { keys: Vec::new(), sum: 0 };
        for (site, class) in workload.calls() {
            lookups.keys.push(world.heap.class_word(class).into());
            lookups.sum = lookups.sum.wrapping_add(world.method(site.selector, class));
        }
        lookups
    }

    /// Makes one pass, and checks its results. Both sides run the same copy of this code.
    #[inline(never)]
    fn pass(&self, sites: &[Site]) {
        let mut sum = 0_u64;
        for (site, &key) in sites.iter().cycle().zip(black_box(&self.keys)) {
            sum = sum.wrapping_add(site.lookup(key).code().expect("a call").addr() as u64);
        }
        assert_eq!(sum, self.sum, "a wrong result");
    }
}

fn race(effort: &Effort, sites: usize, operation: Operation, form: Form, seed: u64) -> Vec<f64> {
    // With the same seed, each site's one class is among those that it had before.
    let [before, after] = [CLASSES, 1].map(|degree| {
        let rng = &mut Rng::with_seed(seed);
        Workload::mix(effort, sites, SELECTORS, Degrees::All(degree), Order::Repeating, rng)
    });
    let world = World::new(&before, Design { operation, ..Design::default() }, seed);
    let phases =
        Phases { before: Course::new(&world, &before), after: Course::new(&world, &after) };
    match form {
        Form::ColdSlot => phases.race_code(effort, true),
        Form::Call => phases.race_code(effort, false),
        Form::Lookup => phases.race_lookups(effort),
    }
}

pub fn phase(effort: &Effort) -> Outcome {
    let mut table = Table::new("work | form | sites", &["after the change", "fresh"]);
    for (name, operation, form) in CELLS {
        for &sites in &effort.site_counts[1..] {
            let label = format!("{name} | {}", count(sites));
            if effort.includes(&label) {
                let effort = &effort.for_program(sites);
                let times = effort.over_builds(|seed| race(effort, sites, operation, form, seed));
                table.push(label, times);
            }
        }
    }
    table.unless_empty()
}
