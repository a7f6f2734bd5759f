//! The rows on calls that hit, from machine code.

use fastrand::Rng;
use picache::SiteOptions;

use super::contest::{Contest, Lineup};
use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::data_caches::{self, Knowledge};
use crate::suite::sides::ours::{self, Form, Ours};
use crate::suite::sides::{closure, element, keyed, operator, vtable};
use crate::suite::timing::Effort;
use crate::suite::vm::arrays::ARRAY_KINDS;
use crate::suite::vm::boxes::OPERAND_TYPES;
use crate::suite::vm::callees::Layout;
use crate::suite::vm::course::Course;
use crate::suite::vm::operation::{KEYED_NAMES, KEYED_SHAPES, Operation};
use crate::suite::vm::runner;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{Degrees, Order, SELECTORS, Site, Workload, shuffled};

const OPERATORS: usize = 16;

/// Exact slots, against data caches that know the profile.
const SLOTS: Lineup = Lineup {
    forms: &[Form::ExactSlot],
    options: ours::default_options,
    peers: |course| data_caches::peers(course, Knowledge::Profile),
    has_hand: true,
};
/// As [`SLOTS`], with our other forms beside them.
const ALL_FORMS: Lineup = Lineup { forms: &[Form::ExactSlot, Form::Call, Form::ColdSlot], ..SLOTS };

/// The numbers of sites and selectors in a cell.
#[derive(Clone, Copy)]
struct Size {
    sites: usize,
    selectors: usize,
}

impl Size {
    /// Each size of program, with shared selectors and then with one for each site.
    fn all(effort: &Effort) -> Vec<Size> {
        let both = |&sites| [SELECTORS, sites].map(|selectors| Size { sites, selectors });
        effort.program_sizes.iter().flat_map(both).collect()
    }

    fn label(self) -> String {
        let selectors =
            if self.selectors == self.sites { "all".into() } else { count(self.selectors) };
        format!("{} | {selectors}", count(self.sites))
    }
}

fn design(operation: Operation) -> Design {
    Design { operation, ..Design::default() }
}

/// Races the realistic program at each size. `prefix` goes in front of each cell's label.
fn race_programs(contest: &mut Contest, effort: &Effort, prefix: &str, design: Design) {
    for size in Size::all(effort) {
        let label = format!("{prefix}{}", size.label());
        contest.race(&effort.for_program(size.sites), label, design, |rng| {
            Workload::program(effort, size.sites, size.selectors, rng)
        });
    }
}

fn programs(effort: &Effort, operation: Operation, lineup: Lineup) -> Outcome {
    let mut contest = Contest::new("sites | selectors", lineup);
    race_programs(&mut contest, effort, "", design(operation));
    contest.finish()
}

pub fn program_methods(effort: &Effort) -> Outcome {
    programs(effort, Operation::Methods, ALL_FORMS)
}

pub fn program_fields(effort: &Effort) -> Outcome {
    programs(effort, Operation::Fields, ALL_FORMS)
}

pub fn program_getters(effort: &Effort) -> Outcome {
    programs(effort, Operation::HalfGetters, SLOTS)
}

pub fn no_profile(effort: &Effort) -> Outcome {
    let lineup = Lineup {
        forms: &[Form::ColdSlot],
        peers: |course| data_caches::peers(course, Knowledge::Nothing),
        ..SLOTS
    };
    programs(effort, Operation::HalfGetters, lineup)
}

pub fn unguarded(effort: &Effort) -> Outcome {
    let mut contest = Contest::new("work | sites | selectors", SLOTS);
    for (prefix, operation) in
        [("methods | ", Operation::Methods), ("fields | ", Operation::Fields)]
    {
        let design = Design { drops_guards: true, ..design(operation) };
        race_programs(&mut contest, effort, prefix, design);
    }
    contest.finish()
}

fn mixes(effort: &Effort, degrees: Degrees, lineup: Lineup) -> Outcome {
    let design = Design { layout: Layout::InOrder, ..design(Operation::TinyMethods) };
    let mut contest = Contest::new("sites | selectors", lineup);
    for size in Size::all(effort) {
        contest.race(&effort.for_program(size.sites), size.label(), design, |rng| {
            Workload::mix(effort, size.sites, size.selectors, degrees, Order::Random, rng)
        });
    }
    contest.finish()
}

pub fn random_mix(effort: &Effort) -> Outcome {
    mixes(effort, Degrees::Rubinius, ALL_FORMS)
}

pub fn megamorphic(effort: &Effort) -> Outcome {
    mixes(effort, Degrees::All(16), SLOTS)
}

const ACCESSES: [(&str, Operation); 2] = [("get", Operation::Get), ("set", Operation::Set)];

/// A sixth of all the combinations. Each access meets each number of shapes in each order once, and
/// each size meets each number of shapes and each order once.
pub fn poly_property(effort: &Effort) -> Outcome {
    let orders = [Order::Repeating, Order::Skewed, Order::Random];
    let sizes = Size::all(effort);
    let mut contest = Contest::new("access | shapes | order | sites | selectors", ALL_FORMS);
    for (access_number, (access, operation)) in ACCESSES.into_iter().enumerate() {
        for (shapes_number, shapes) in [2, 4, 8].into_iter().enumerate() {
            for (order_number, order) in orders.into_iter().enumerate() {
                let sites_number = (shapes_number + order_number) % effort.program_sizes.len();
                let selectors_number = (access_number + order_number) % 2;
                let size = sizes[2 * sites_number + selectors_number];
                let label = format!("{access} | {shapes} | {order} | {}", size.label());
                let degrees = Degrees::All(shapes);
                contest.race(&effort.for_program(size.sites), label, design(operation), |rng| {
                    Workload::mix(effort, size.sites, size.selectors, degrees, order, rng)
                });
            }
        }
    }
    contest.finish()
}

pub fn stray(effort: &Effort) -> Outcome {
    let lineup = Lineup { forms: &[Form::OneCaseSlot], ..SLOTS };
    let mut contest = Contest::new("access | sites | selectors", lineup);
    for (access, operation) in ACCESSES {
        for size in Size::all(effort) {
            let label = format!("{access} | {}", size.label());
            contest.race(&effort.for_program(size.sites), label, design(operation), |rng| {
                let degrees = Degrees::OneAndStray;
                Workload::mix(effort, size.sites, size.selectors, degrees, Order::Repeating, rng)
            });
        }
    }
    contest.finish()
}

pub fn keyed(effort: &Effort) -> Outcome {
    let mut contest = Contest::new("sites", Lineup { peers: keyed::peers, ..SLOTS });
    // The name is the second word, so all sites have one selector and share their answers.
    let site = Site::new(0, (0..KEYED_SHAPES * KEYED_NAMES).collect());
    for &sites in effort.program_sizes {
        contest.race(&effort.for_program(sites), count(sites), design(Operation::Keyed), |rng| {
            Workload::looping(effort, vec![site.clone(); sites], Order::Random).unevenly_spaced(rng)
        });
    }
    contest.finish()
}

/// Each access meets each size once with one kind of array, and once with three in some order.
pub fn element(effort: &Effort) -> Outcome {
    let accesses = [("get", Operation::GetElement), ("set", Operation::SetElement)];
    let orders = [Order::Repeating, Order::Skewed, Order::Random];
    let lineup = Lineup {
        forms: &[Form::ExactSlot, Form::ProfiledSlot],
        peers: element::peers,
        has_hand: false,
        ..SLOTS
    };
    let mut contest = Contest::new("access | kinds | sites", lineup);
    for (access_number, (access, operation)) in accesses.into_iter().enumerate() {
        for (size_number, &sites) in effort.program_sizes.iter().enumerate() {
            let mixed = orders[(access_number + size_number) % orders.len()];
            for (kinds, order) in [(1, Order::Repeating), (ARRAY_KINDS.len(), mixed)] {
                let how = if kinds == 1 { "1".into() } else { format!("{kinds}, {order}") };
                let label = format!("{access} | {how} | {}", count(sites));
                contest.race(&effort.for_program(sites), label, design(operation), |rng| {
                    let site = |_| Site::new(0, shuffled(ARRAY_KINDS.len(), rng)[..kinds].to_vec());
                    Workload::looping(effort, (0..sites).map(site).collect(), order)
                        .unevenly_spaced(rng)
                });
            }
        }
    }
    contest.finish()
}

pub fn closure(effort: &Effort) -> Outcome {
    let lineup = Lineup { peers: closure::peers, has_hand: false, ..SLOTS };
    let mut contest = Contest::new("sites | functions", lineup);
    for size in Size::all(effort) {
        // The closure chooses the function, so all sites have one selector.
        let site = |number| Site::new(0, vec![number % size.selectors]);
        let sites = Vec::from_iter((0..size.sites).map(site));
        contest.race(
            &effort.for_program(size.sites),
            size.label(),
            design(Operation::Closure),
            |rng| Workload::looping(effort, sites.clone(), Order::Random).unevenly_spaced(rng),
        );
    }
    contest.finish()
}

pub fn operator(effort: &Effort) -> Outcome {
    let lineup = Lineup { peers: operator::peers, has_hand: false, ..SLOTS };
    let mut contest = Contest::new("sites | pairs", lineup);
    for &sites in &effort.site_counts[1..] {
        for pairs in 1..=OPERAND_TYPES.len() {
            let label = format!("{} | {pairs}", count(sites));
            contest.race(&effort.for_program(sites), label, design(Operation::Operator), |rng| {
                operator_workload(effort, sites, pairs, rng)
            });
        }
    }
    contest.finish()
}

/// Each site sees its own choice of `pairs` pairs of types.
fn operator_workload(effort: &Effort, sites: usize, pairs: usize, rng: &mut Rng) -> Workload {
    let site = |number| {
        Site::new(number % OPERATORS, shuffled(OPERAND_TYPES.len(), rng)[..pairs].to_vec())
    };
    let order = if pairs == 1 { Order::Repeating } else { Order::Random };
    Workload::looping(effort, (0..sites).map(site).collect(), order).unevenly_spaced(rng)
}

/// A site that calls through the receiver's vtable once it is megamorphic.
pub fn vtable_options(selector: usize) -> SiteOptions {
    SiteOptions::new().vtable(selector as u32)
}

pub fn vtable(effort: &Effort) -> Outcome {
    let lineup = Lineup { options: vtable_options, peers: vtable::peers, has_hand: false, ..SLOTS };
    let mut contest = Contest::new("sites | classes", lineup);
    for &sites in effort.site_counts {
        for classes in [16, 64] {
            let label = format!("{} | {classes}", count(sites));
            contest.race(&effort.for_program(sites), label, Design::default(), |rng| {
                Workload::uniform(effort, sites, classes, Order::Random).unevenly_spaced(rng)
            });
        }
    }
    contest.finish()
}

pub fn counting(effort: &Effort) -> Outcome {
    let counting_options = |_| SiteOptions::new().counting(true);
    let mut table = Table::new("sites | classes", &["counting", "not counting"]);
    for &sites in effort.site_counts {
        for (classes, order) in [(1, Order::Repeating), (4, Order::Repeating), (16, Order::Random)]
        {
            let label = format!("{} | {classes}, {order}", count(sites));
            if !effort.includes(&label) {
                continue;
            }
            let effort = &effort.for_program(sites);
            let times = effort.over_builds(|seed| {
                let workload = Workload::uniform(effort, sites, classes, order);
                let workload = workload.unevenly_spaced(&mut Rng::with_seed(seed));
                let world = World::new(&workload, Design::default(), seed);
                let course = Course::new(&world, &workload);
                let family = ours::family(&world);
                let counting = Ours::warm(&course, &family, Form::Call, counting_options);
                assert!(counting.sites[0].profile().cases[0].calls > Some(0));
                let plain = Ours::warm(&course, &family, Form::Call, ours::default_options);
                runner::race(effort, &[&counting.runner, &plain.runner], &[])
            });
            table.push(label, times);
        }
    }
    table.unless_empty()
}
