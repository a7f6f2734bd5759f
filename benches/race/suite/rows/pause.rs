//! How long a miss waits while a collector goes over another family.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use picache::{Action, Engine, Family, Key, Scope, SiteState};

use super::linking::{attached, distinct};
use crate::suite::report::{Outcome, Table, count};
use crate::suite::sides::ours;
use crate::suite::timing::{Effort, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::world::{Design, World};

/// The time between misses. It is short beside a sweep, and long enough to leave the sweep a CPU.
const GAP: Duration = Duration::from_micros(200);
/// Enough to keep missing for seconds.
const PROBES: u64 = 20_000;

fn milliseconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let (nanoseconds, result) = time(1, work);
    (nanoseconds / 1e6, result)
}

/// The slowest of the misses that another thread makes during `work`, and the length of `work`.
fn worst_miss(effort: &Effort, engine: &Engine, work: impl FnOnce()) -> (f64, f64) {
    let family = engine.family(Key::arg(0), |miss| Action::constant(miss.key() + miss.selector()));
    let family = family.build().expect("a family");
    // Made beforehand: making one might do the waiting, and leave none for its miss.
    let probe = |selector| {
        let site = family.site(selector);
        // SAFETY: the answers are constants, and the site is kept with its entry.
        let call: extern "C" fn(u64) -> u64 = unsafe { site.entry().expect("an entry").cast() };
        (selector, site, call)
    };
    let probes: Vec<_> = (0..if effort.is_quick { 100 } else { PROBES }).map(probe).collect();
    let (done, (started, has_started)) = (AtomicBool::new(false), mpsc::channel());
    let keep_missing = || {
        let (mut worst, mut used) = (0.0_f64, 0);
        for (selector, _, call) in &probes {
            let (wait, result) = milliseconds(|| call(7));
            assert_eq!(result, 7 + selector);
            used += 1;
            // The first miss pays for cold code and pages, and the work has not begun.
            match used {
                1 => started.send(()).expect("a listener"),
                _ => worst = worst.max(wait),
            }
            if used > 1 && done.load(Relaxed) {
                return (worst, used);
            }
            thread::sleep(GAP);
        }
        assert!(effort.is_quick, "the work outlasted the sites that can miss");
        (worst, used)
    };
    let ((worst, used), length) = thread::scope(|scope| {
        let missing = scope.spawn(keep_missing);
        has_started.recv_timeout(Duration::from_secs(60)).expect("a first miss");
        let (length, ()) = milliseconds(work);
        done.store(true, Relaxed);
        (missing.join().expect("right results"), length)
    });
    for (_, site, _) in &probes[..used] {
        assert_eq!(site.profile().state, SiteState::Monomorphic);
    }
    (worst, length)
}

pub fn pause(effort: &Effort) -> Outcome {
    let sites = effort.population / 10;
    let workload = distinct(0..sites);
    let visit = |family: &Family| {
        let mut cases = 0;
        family.visit(|_| cases += 1);
        assert_eq!(cases, sites);
    };
    let sweep = |family: &Family| {
        let report = family.invalidate(Scope::matching(&|_| true));
        assert_eq!(report.expect("a barrier").sites.len(), sites);
    };
    let mut table = Table::new("sites | during", &["worst miss", "when idle", "the whole sweep"])
        .without_ratio();
    for (name, work) in
        [("`Family::visit`", &visit as &dyn Fn(&Family)), ("`Scope::matching`", &sweep)]
    {
        let attempt = |seed| {
            let world = World::new(&workload, Design::CALLEES_IN_BLOCKS, seed);
            let course = Course::new(&world, &workload);
            let family = ours::family(&world);
            let caller = attached(&course, &family);
            caller.runner.pass();
            let (worst, length) = worst_miss(effort, &world.engine, || work(&family));
            let rest = || thread::sleep(Duration::from_secs_f64(length / 1e3));
            let (idle, _) = worst_miss(effort, &world.engine, rest);
            caller.runner.pass();
            [worst, idle, length]
        };
        // The scheduler can only add to a worst case, so the least of several is the engine's.
        let attempts: Vec<_> = (0..effort.builds).map(attempt).collect();
        let least = |side: usize| attempts.iter().map(|each| each[side]).fold(f64::MAX, f64::min);
        table.push(format!("{} | {name}", count(sites)), (0..3).map(least).collect());
    }
    Ok(table)
}
