//! A long-lived VM: code, sites and classes come and go in waves, and leave survivors scattered
//! among the dead. Other threads call and relink those all the while. Each wave also has a family of its
//! own, which is retired at its end.

mod heap;
mod unit;
mod usage;

use std::collections::HashSet;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use picache::{Case, Engine, Error, Family, Scope};

use crate::method::WRONG_DISPATCHES;
use crate::mutator::PAUSE;
use unit::Unit;
use usage::{Usage, Wave};

/// The first of this many waves is a peak.
const CYCLE: u64 = 4;
/// Enough to compare a cycle with one that is warm.
pub const FEWEST: u64 = 3 * CYCLE;
/// A peak takes more than one arena.
const PEAK_UNITS: usize = 12_000;
const QUIET_UNITS: usize = 600;
const SURVIVAL_ODDS: u32 = 64;
/// Of the units that do not survive, one in this many is in its wave's own family.
const REALM_ODDS: u32 = 8;
const LONGEST_LIFE: u64 = 2 * CYCLE;

/// Threads call only with this locked for reading, so locking it for writing is a handshake.
type Survivors = RwLock<Vec<Unit>>;

/// Returns whether every dispatch was right, and memory followed what was live.
pub fn run(count: u64, threads: u64, seed: u64) -> Result<bool, Error> {
    heap::start_counting();
    let engine = Engine::new()?;
    engine.patching()?;
    let family = unit::family(&engine)?;
    let mut random = Rng::with_seed(seed);
    let survivors = &Survivors::default();
    let is_over = &AtomicBool::new(false);
    let start = Usage::now(&engine);
    usage::heading();
    let waves = std::thread::scope(|scope| {
        let mut spawn = |_| {
            let random = random.fork();
            scope.spawn(move || call_survivors(survivors, is_over, random))
        };
        let callers: Vec<_> = (0..threads).map(&mut spawn).collect();
        let stop = Stop(is_over);
        let waves = (0..count).map(|number| wave(&family, survivors, number, &mut random));
        let waves: Result<Vec<_>, _> = waves.collect();
        drop(stop);
        for thread in callers {
            thread.join().expect("a thread panicked")?;
        }
        waves
    })?;
    let complaints = usage::complaints(start, &waves);
    let wrong = &WRONG_DISPATCHES;
    for complaint in &complaints {
        eprintln!("stress: {complaint}");
    }
    println!("wrong dispatches  {}", wrong.load(Ordering::Relaxed));
    Ok(complaints.is_empty() && wrong.load(Ordering::Relaxed) == 0)
}

/// Ends the callers, after a panic too.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn call_survivors(all: &Survivors, is_over: &AtomicBool, mut random: Rng) -> Result<(), Error> {
    while !is_over.load(Ordering::Relaxed) {
        std::thread::sleep(PAUSE);
        let units = all.read().unwrap();
        for unit in units.iter() {
            unit.call();
        }
        if let Some(unit) = random.choice(units.iter()).filter(|_| random.u8(..8) == 0) {
            unit.site.reset()?;
        }
    }
    Ok(())
}

fn wave(family: &Family, all: &Survivors, number: u64, random: &mut Rng) -> Result<Wave, Error> {
    let engine = family.engine();
    let count = if number.is_multiple_of(CYCLE) { PEAK_UNITS } else { QUIET_UNITS };
    let realm = unit::family(engine)?;
    let mut units = Vec::new();
    while units.len() < count {
        // In batches, so that stubs lie among the methods.
        let first = units.len();
        for _ in 0..50 {
            let survives = random.u32(..SURVIVAL_ODDS) == 0;
            let life = if survives { random.u64(1..=LONGEST_LIFE) } else { 0 };
            let owner = if !survives && random.u32(..REALM_ODDS) == 0 { &realm } else { family };
            units.push(Unit::load(owner, number + life, random)?);
        }
        units[first].publish()?;
        for unit in &units[first..] {
            unit.call();
        }
    }
    let loaded = Usage::now(engine);

    let mut survivors = all.write().unwrap();
    units.append(&mut survivors);
    let most = units.len();
    survivors.extend(units.extract_if(.., |unit| unit.last_wave > number));
    let left = survivors.len();
    drop(survivors);
    unload(family, units)?;
    // SAFETY: only this thread has called through it, and its units have gone.
    unsafe { realm.retire() }.map_err(|refusal| refusal.error)?;
    let epoch = engine.epoch()?;
    drop(all.write().unwrap());
    // SAFETY: every other thread has since been between calls, and this one is not in one.
    unsafe { engine.reclaim(epoch) }?;

    let wave = Wave { loaded, unloaded: Usage::now(engine) };
    usage::print(number + 1, [most, left], &wave);
    Ok(wave)
}

fn unload(family: &Family, dead: Vec<Unit>) -> Result<(), Error> {
    let keys: HashSet<_> = dead.iter().flat_map(Unit::keys).collect();
    family.invalidate(Scope::matching(&|case: &Case| keys.contains(&case.key))).map(drop)
}
