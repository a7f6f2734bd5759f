//! What the run has done so far, and the memory that it holds.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use picache::{Cause, Event, Stats};
use picache_testkit::world::STATES;

use crate::forms::Tallies;
use crate::method::WRONG_DISPATCHES;
use crate::property;
use crate::vm::{CLASSES, Vm};

const CAUSES: [Cause; 8] = {
    use Cause::*;
    [All, Key, Selector, Pair, Target, Token, Site, Matching]
};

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
}

impl Counts {
    pub fn note(&self, event: &Event) {
        if let Some(index) =
            STATES.iter().position(|&state| state == event.to && state != event.from)
        {
            self.entered[index].fetch_add(1, Ordering::Relaxed);
        }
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

pub fn summary(vm: &Vm, properties: &property::Counts) {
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
    counts.slots.print();
    let peak = read(&counts.peak_code_bytes).max(stats.committed_bytes);
    println!("peak code memory  {} KiB", peak / 1024);
    println!("wrong dispatches  {}", read(&WRONG_DISPATCHES));
}
