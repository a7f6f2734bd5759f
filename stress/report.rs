//! What the run has done so far, and the memory that it holds.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use picache::{Cause, Event, Reason, SiteState, Stats};
use picache_testkit::world::STATES;

use crate::forms::Tallies;
use crate::method::WRONG_DISPATCHES;
use crate::vm::{CLASSES, Vm};
use crate::{property, recovery};

const CAUSES: [Cause; 8] = {
    use Cause::*;
    [All, Key, Selector, Pair, Target, Token, Site, Matching]
};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The names of the features whose counters are still zero.
pub fn never_counted(features: &[(&'static str, &Counter)]) -> Vec<&'static str> {
    features.iter().filter(|(_, count)| count.get() == 0).map(|&(name, _)| name).collect()
}

#[derive(Default)]
pub struct Counts {
    pub calls: AtomicU64,
    pub classes_loaded: AtomicU64,
    pub reclaims: AtomicU64,
    pub relocations: AtomicU64,
    /// As of the latest reclaim, which is the only thing that frees code memory.
    pub peak_code_bytes: AtomicU64,
    pub slots: Tallies,
    /// How often a site entered each of `STATES`.
    entered: [AtomicU64; STATES.len()],
    /// How often a polymorphic site forgot receivers, and how often a megamorphic one did.
    shortened_chains: Counter,
    abandoned_tables: Counter,
}

impl Counts {
    pub fn note(&self, event: &Event) {
        if let Some(index) =
            STATES.iter().position(|&state| state == event.to && state != event.from)
        {
            self.entered[index].fetch_add(1, Ordering::Relaxed);
        }
        if event.reason == Reason::Relearn {
            self.shortened_chains.add((event.from == SiteState::Polymorphic).into());
            self.abandoned_tables
                .add((event.from.is_megamorphic() && !event.to.is_megamorphic()).into());
        }
    }

    /// The kinds of verdict that no site has come to.
    pub fn unexercised(&self) -> Vec<&'static str> {
        let features = [
            ("polymorphic sites that forget", &self.shortened_chains),
            ("megamorphic sites that forget", &self.abandoned_tables),
        ];
        never_counted(&features)
    }
}

fn read(counter: &AtomicU64) -> u64 {
    counter.load(Ordering::Relaxed)
}

fn invalidations(stats: &Stats) -> u64 {
    CAUSES.map(|cause| stats.invalidations(cause)).iter().sum()
}

#[cfg(not(windows))]
pub fn resident_kib() -> Option<usize> {
    let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
    let pages: usize = statm.split(' ').nth(1)?.parse().ok()?;
    Some(pages * region::page::size() / 1024).filter(|&kib| kib > 0)
}

#[cfg(windows)]
pub fn resident_kib() -> Option<usize> {
    use windows_sys::Win32::System::ProcessStatus::{
        K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS,
    };
    use windows_sys::Win32::System::Threading::GetCurrentProcess;
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: `counters` is a place of that size for the answer.
    unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) };
    Some(counters.WorkingSetSize / 1024).filter(|&kib| kib > 0)
}

#[cfg(windows)]
pub fn mappings() -> Option<usize> {
    Some(region::query_range(std::ptr::null::<u8>(), usize::MAX / 2).ok()?.flatten().count())
}

#[cfg(not(windows))]
pub fn mappings() -> Option<usize> {
    Some(std::fs::read_to_string("/proc/self/maps").ok()?.lines().count())
}

fn row(cells: [String; 7]) {
    println!("{}", cells.map(|cell| format!("{cell:>14}")).concat());
}

pub fn heading() {
    row(["seconds", "calls", "patches", "invalidations", "code KiB", "resident KiB", "mappings"]
        .map(String::from));
}

pub fn progress(vm: &Vm, elapsed: Duration) {
    let _step = vm.world.step();
    let stats = vm.engine().stats();
    let known =
        |figure: Option<usize>| figure.map_or("unknown".into(), |figure| figure.to_string());
    row([
        format!("{:.1}", elapsed.as_secs_f64()),
        read(&vm.counts.calls).to_string(),
        stats.patches.to_string(),
        invalidations(&stats).to_string(),
        (stats.committed_bytes / 1024).to_string(),
        known(resident_kib()),
        known(mappings()),
    ]);
}

fn property_lines(counts: &property::Counts) {
    let gets = counts.gets.get();
    let sets = counts.sets.get();
    println!("property accesses {} (gets {gets}, sets {sets})", gets + sets);
    println!("handler jumps     {}", counts.jumps.get());
    let key = counts.with_second_key.get();
    let name = counts.with_second_selector.get();
    println!("with two words    {} (second key {key}, second selector {name})", key + name);
    let open = counts.optimised.get();
    let closed = counts.deoptimised.get();
    println!("watchpoints met   {} (open {open}, closed {closed})", open + closed);
    println!("watches fired     {} of {}", counts.firings.get(), counts.watches.get());
    println!("stale cases       {}", counts.stale_cases.get());
}

fn recovery_lines(vm: &Vm, stats: &Stats, counts: &recovery::Counts) {
    println!("calls in phases   {}", counts.calls.get());
    let cold = counts.cold_bursts.get();
    let heating = counts.heating_bursts.get();
    println!("cold bursts seen  {cold} (made their site hot {heating})");
    println!(
        "trials            {} (bursts seen on trial {})",
        stats.trials,
        counts.bursts_on_trial.get()
    );
    let chains = vm.counts.shortened_chains.get();
    let tables = vm.counts.abandoned_tables.get();
    println!("sites that forgot {} (polymorphic {chains}, megamorphic {tables})", chains + tables);
    println!("seen hidden       {}", counts.hidden_answers.get());
    let aged = counts.aged_answers.get();
    let crowded = counts.crowded_answers.get();
    println!(
        "evictions         {} (seen unused {aged}, seen in full tables {crowded})",
        stats.evictions
    );
    let moved = counts.moved_keys.get();
    let promoted = counts.promoted_keys.get();
    let dead = counts.dead_keys.get();
    let minor = counts.minor_collections.get();
    println!("minor collections {minor} (keys moved {moved}, promoted {promoted}, dead {dead})");
}

pub fn summary(vm: &Vm, properties: &property::Counts, recovery: &recovery::Counts) {
    let stats = vm.engine().stats();
    let counts = &vm.counts;
    let causes = CAUSES.map(|cause| format!("{cause:?} {}", stats.invalidations(cause)));
    let states = STATES.iter().zip(&counts.entered);
    let states: Vec<_> = states.map(|(state, times)| format!("{state} {}", read(times))).collect();
    println!("\ncalls             {}", read(&counts.calls));
    println!("patches           {}", stats.patches);
    println!("invalidations     {} ({})", invalidations(&stats), causes.join(", ").to_lowercase());
    println!("retargets         {}", stats.retargets);
    println!("states entered    {}", states.join(", "));
    println!("answers overtaken {} of {}", stats.overtaken, stats.misses);
    println!("classes replaced  {}", read(&counts.classes_loaded) - CLASSES as u64);
    println!("reclaims          {}", read(&counts.reclaims));
    let moves = read(&counts.relocations);
    let parked = read(&vm.world.parked_in_resolvers);
    println!("relocations       {moves} (threads parked in a resolver {parked})");
    property_lines(properties);
    recovery_lines(vm, &stats, recovery);
    counts.slots.print();
    let peak = read(&counts.peak_code_bytes).max(stats.committed_bytes);
    println!("peak code memory  {} KiB", peak / 1024);
    println!("wrong dispatches  {}", read(&WRONG_DISPATCHES));
}
