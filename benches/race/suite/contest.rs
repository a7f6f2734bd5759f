//! A cell in which the peer and the hand-emitted side are each the fastest of several.

use super::caller::{Caller, Course, Route};
use super::data_cache::{self, DataCache};
use super::report::{Cell, HAND, Table, figure};
use super::shapes::{self, Shape};
use super::timing::Effort;
use super::workload::Workload;
use super::world::{Design, World};

/// Peers, each with its name.
pub type Peers = for<'a> fn(&'a Course<'a>) -> Vec<(String, Caller<'a>)>;

pub fn data_caches<'a>(course: &'a Course<'a>) -> Vec<(String, Caller<'a>)> {
    let named = |cache: DataCache| (cache.to_string(), data_cache::caller(course, cache));
    DataCache::candidates(course.workload).into_iter().map(named).collect()
}

/// A table for the cells that [`run`] gives.
pub fn table(axes: &'static str, peer: &'static str) -> Table {
    Table::new(axes, &["ours", peer, HAND]).with_details(&["peers tried", "shapes tried"])
}

/// Races our sites, `peers` and each shape in the same rounds.
pub fn run(effort: &Effort, workload: &Workload, design: Design, peers: Peers) -> Cell {
    let (mut peer_names, mut shape_names) = (Vec::new(), Vec::new());
    let times = effort.over_builds(|seed| {
        let world = World::new(workload, Design { seed, ..design });
        let course = Course::new(&world, workload);
        let mut callers = vec![course.ours(Route::Hashed)];
        let (peer_callers, stub_shapes): (Vec<_>, Vec<_>);
        (peer_names, peer_callers) = peers(&course).into_iter().unzip();
        (shape_names, stub_shapes) = Shape::candidates(&world, workload).into_iter().unzip();
        callers.extend(peer_callers);
        let through = |shape| course.through(shapes::stubs(&world, workload, shape));
        callers.extend(stub_shapes.into_iter().map(through));
        course.race(effort, &callers, &[])
    });
    let (peer_times, shape_times) = times[1..].split_at(peer_names.len());
    let (peer, peers) = fastest(&peer_names, peer_times);
    let (hand, shapes) = fastest(&shape_names, shape_times);
    Cell { figures: vec![times[0], peer, hand], details: vec![peers, shapes] }
}

/// The least of `times`, and a list of them all from the least up.
pub fn fastest(names: &[String], times: &[f64]) -> (f64, String) {
    let mut ranked: Vec<_> = names.iter().zip(times).collect();
    ranked.sort_by(|a, b| a.1.total_cmp(b.1));
    let listed = ranked.iter().map(|&(name, &time)| format!("{name}: {}", figure(time)));
    (*ranked[0].1, listed.collect::<Vec<_>>().join("; "))
}
