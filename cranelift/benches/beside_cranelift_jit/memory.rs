//! Memory over a million redefinitions, while another thread calls the functions.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use fastrand::Rng;

use crate::Effort;
use crate::program::{Body, Compiler, Jit, Ours, Theirs, declare};

const REDEFINITIONS: usize = 1_000_000;
const REDEFINITIONS_PER_RECLAIM: usize = 100;
const LEAVES: usize = 48;
const FUNCTIONS: usize = 64;

/// A body of any size for the function with this number. The last calls all the others.
fn any_body(number: usize, rng: &mut Rng) -> Body {
    let callees = match number {
        ..LEAVES => Vec::new(),
        FUNCTIONS => (0..FUNCTIONS).collect(),
        _ => (0..rng.usize(..6)).map(|_| rng.usize(..LEAVES)).collect(),
    };
    Body { operations: rng.usize(..16), callees, seed: rng.u64(..) }
}

/// The process's resident memory in KiB, or zero if the system does not say.
fn resident() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

pub fn run(effort: Effort) {
    let rng = &mut Rng::with_seed(1);
    let compiler = &mut Compiler::new();
    let mut module = Ours::open("none");
    let ids = declare(&mut module, FUNCTIONS + 1);
    for (number, &id) in ids.iter().enumerate() {
        compiler.define(&mut module, id, &any_body(number, rng));
    }
    module.finalize();
    let main = module.pointer(ids[FUNCTIONS]);

    println!("| redefinitions | code memory, KiB | resident, KiB | µs each |");
    println!("|--:|--:|--:|--:|");
    let total = REDEFINITIONS / effort.divisor;
    let calls = AtomicU64::new(0);
    let is_done = AtomicBool::new(false);
    let start = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                main(1);
                calls.fetch_add(1, SeqCst);
            }
        });
        for done in 1..=total {
            let number = rng.usize(..FUNCTIONS);
            module.prepare_for_function_redefine(ids[number]).unwrap();
            compiler.define(&mut module, ids[number], &any_body(number, rng));
            module.finalize();
            if done % REDEFINITIONS_PER_RECLAIM == 0 {
                let epoch = module.epoch().unwrap();
                let seen = calls.load(SeqCst);
                while calls.load(SeqCst) == seen {
                    std::thread::yield_now();
                }
                // SAFETY: the other thread has been between two calls since the epoch.
                unsafe { module.reclaim(epoch) }.unwrap();
            }
            if [total / 100, total / 10, total / 2, total].contains(&done) {
                let code = module.engine().stats().committed_bytes >> 10;
                let microseconds = start.elapsed().as_secs_f64() * 1e6 / done as f64;
                println!("| {done} | {code} | {} | {microseconds:.0} |", resident());
            }
        }
        is_done.store(true, SeqCst);
    });

    // cranelift-jit cannot redefine, so its users define a new function and leave the old one.
    let count = total / 100;
    let before = resident();
    let mut module = Theirs::open("none");
    for id in declare(&mut module, count) {
        compiler.define(&mut module, id, &any_body(0, rng));
        module.finalize();
    }
    println!(
        "\ncranelift-jit takes {} KiB more for {count} new functions.",
        resident().saturating_sub(before)
    );
}
