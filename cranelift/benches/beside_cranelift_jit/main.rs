//! The module beside cranelift-jit, in one run: calls, compiling, and memory over many redefinitions.
//!
//! `cargo bench -p picache-cranelift` runs them all, and `-- calls`, `compiling` or `memory` only one.
//! With `--quick` it checks that they work, and its figures mean nothing.
#![allow(clippy::result_large_err, reason = "the error is `cranelift-module`'s")]

mod calls;
mod compiling;
mod memory;
mod program;

use std::time::Instant;

/// How many times each side is timed, and by what its amount of work is divided.
#[derive(Clone, Copy)]
pub struct Effort {
    pub rounds: usize,
    pub divisor: usize,
}

impl Effort {
    /// Has each side take its turn in each round, and returns the first decile of each one's times, since
    /// noise only adds time.
    pub fn race(self, sides: &mut [&mut dyn FnMut() -> f64]) -> Vec<f64> {
        let count = sides.len();
        let mut samples = vec![Vec::new(); count];
        for round in 0..self.rounds {
            for side in (0..count).map(|turn| (round + turn) % count) {
                samples[side].push(sides[side]());
            }
        }
        let first_decile = |mut times: Vec<f64>| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 10]
        };
        samples.into_iter().map(first_decile).collect()
    }
}

/// The nanoseconds that `work` takes for each of its `items`.
pub fn time(items: usize, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e9 / items as f64
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let effort = match arguments.iter().any(|argument| argument == "--quick") {
        true => Effort { rounds: 1, divisor: 250 },
        false => Effort { rounds: 41, divisor: 1 },
    };
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    for line in cpu.lines().take_while(|line| !line.is_empty()) {
        if line.starts_with("model name") || line.starts_with("cpu family") {
            println!("{line}");
        }
    }
    let wanted = Vec::from_iter(arguments.iter().filter(|argument| !argument.starts_with("--")));
    let all = [
        ("calls", calls::run as fn(Effort)),
        ("compiling", compiling::run),
        ("memory", memory::run),
    ];
    for (name, run) in all {
        if wanted.is_empty() || wanted.iter().any(|wanted| *wanted == name) {
            println!();
            run(effort);
        }
    }
}
