//! A row whose cells race our machine code against the fastest of several peers.

use fastrand::Rng;
use picache::Engine;

use crate::suite::report::{Cell, HAND, Outcome, Table, fastest};
use crate::suite::sides::ours::{self, Form, OptionsOfSite, Ours};
use crate::suite::sides::{Peer, hand};
use crate::suite::timing::Effort;
use crate::suite::vm::course::Course;
use crate::suite::vm::runner;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::Workload;

/// The budget of a cell's engine. The largest megamorphic cell has half a million answers, which
/// is twice what the tables hold by default.
const BUDGET: usize = 1 << 30;

/// Makes the competitors for the place of a cell's peer.
pub type Peers = for<'a> fn(&'a Course<'a>) -> Vec<Peer<'a>>;

/// Who races in every cell of a row.
#[derive(Clone, Copy)]
pub struct Lineup {
    /// Our sides. The first makes the ratio.
    pub forms: &'static [Form],
    pub options: OptionsOfSite,
    pub peers: Peers,
    pub has_hand: bool,
}

pub struct Contest {
    lineup: Lineup,
    table: Table,
}

impl Contest {
    /// `axes` is as for [`Table::new`].
    pub fn new(axes: &'static str, lineup: Lineup) -> Contest {
        let mut sides = vec![lineup.forms[0].name(), "peer"];
        if lineup.has_hand {
            sides.push(HAND);
        }
        sides.extend(lineup.forms[1..].iter().map(|form| form.name()));
        Contest { lineup, table: Table::new(axes, &sides).with_details(&["peers tried"]) }
    }

    /// Races one cell, unless the command line leaves it out. Each build has a new workload.
    pub fn race(
        &mut self,
        effort: &Effort,
        label: String,
        design: Design,
        workload: impl Fn(&mut Rng) -> Workload,
    ) {
        if !effort.includes(&label) {
            return;
        }
        let mut peer_names = Vec::new();
        let mut figures = effort.over_builds(|seed| {
            let workload = workload(&mut Rng::with_seed(seed));
            let engine = Engine::builder().budget(BUDGET).build().expect("an engine");
            let world = World::in_engine(engine, &workload, design, seed);
            let course = Course::new(&world, &workload);
            let (times, names) = self.race_one_build(effort, &course);
            peer_names = names;
            times
        });
        let peer_times = figures.split_off(figures.len() - peer_names.len());
        let (peer, tried) = fastest(&peer_names, &peer_times);
        figures.insert(1, peer);
        self.table.push_cell(label, Cell { figures, details: vec![tried] });
    }

    /// The times of the table's sides apart from the peer, then those of all peers; and their names.
    fn race_one_build(&self, effort: &Effort, course: &Course<'_>) -> (Vec<f64>, Vec<String>) {
        let Lineup { forms, options, peers, has_hand } = self.lineup;
        // Each form has a family of its own, so that none finds stubs or tables ready made.
        let warm = |&form| Ours::warm(course, &ours::family(course.world), form, options);
        let ours: Vec<_> = forms.iter().map(warm).collect();
        let hand = if has_hand { Some(hand::compile(course)) } else { None };
        let peers = peers(course);

        let mut runners = vec![&ours[0].runner];
        runners.extend(&hand);
        runners.extend(ours[1..].iter().map(|ours| &ours.runner));
        runners.extend(peers.iter().map(|peer| &peer.runner));
        let times = course.world.checking_hits(|| runner::race(effort, &runners, &[]));
        (times, peers.into_iter().map(|peer| peer.name).collect())
    }

    pub fn finish(self) -> Outcome {
        self.table.unless_empty()
    }
}
