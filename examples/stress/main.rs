//! More threads than cores call through sites while others redefine methods, unload classes and
//! free code. Every method checks that it is the right one. They get and set [properties](property)
//! too, through inline slots and watchpoints.
//!
//! ```text
//! cargo run --release --example stress -- --seconds 10
//! ```
//!
//! With `--waves 16` it loads and unloads in [waves] instead, and checks the memory that is held.

#[path = "../../tests/support/mod.rs"]
mod support;

mod caller;
mod method;
mod mutator;
mod property;
mod report;
mod safepoint;
mod vm;
mod waves;

use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use caller::SendSite;
use picache::Error;
use property::Properties;
use support::port::Way;
use vm::Vm;

const USAGE: &str = "usage: stress [--seconds N | --waves N] [--threads N] [--seed N]";
const MUTATORS: usize = 2;
const SHARED_SITES: usize = 120;
const PROGRESS_LINES: u32 = 10;
/// A shorter run, on a slow or busy host, may not come to everything.
const SECONDS_FOR_EVERY_FEATURE: u64 = 3;

struct Options {
    seconds: u64,
    /// The threads that call.
    threads: u64,
    seed: u64,
    /// Zero for a timed run.
    waves: u64,
}

fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Options, String> {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let mut options = Options { seconds: 10, threads: cores + 2, seed: 1, waves: 0 };
    while let Some(flag) = arguments.next() {
        let (option, allowed) = match flag.as_str() {
            "--seconds" => (&mut options.seconds, 1..=1_000_000),
            "--threads" => (&mut options.threads, 1..=1024),
            "--seed" => (&mut options.seed, 0..=u64::MAX),
            "--waves" => (&mut options.waves, waves::FEWEST..=1_000_000),
            _ => return Err(format!("unknown option {flag}")),
        };
        let value = arguments.next().and_then(|text| text.parse().ok());
        *option = value.filter(|value| allowed.contains(value)).ok_or_else(|| {
            format!("{flag} takes a number from {} to {}", allowed.start(), allowed.end())
        })?;
    }
    Ok(options)
}

/// Returns whether every dispatch was right, and every feature was exercised.
fn run(options: &Options) -> Result<bool, Error> {
    if options.waves > 0 {
        return waves::run(options.waves, options.threads, options.seed);
    }
    let mut random = fastrand::Rng::with_seed(options.seed);
    let vm = &Vm::new(options.threads as usize)?;
    let sends: Vec<_> =
        (0..SHARED_SITES).map(|_| SendSite::random(vm, &mut random)).collect::<Result<_, _>>()?;
    let ports: Vec<_> = (sends.iter().flat_map(|send| Way::ALL.map(|way| send.open(way))))
        .collect::<Result<_, _>>()?;
    let properties = &Properties::new(vm.engine(), &mut random)?;
    let (sends, ports) = (&sends, &ports);

    println!("{} threads call and {MUTATORS} redefine, for {} s", options.threads, options.seconds);
    std::thread::scope(|scope| {
        let mut threads = vec![scope.spawn(|| vm.work(|| mutator::reclaim(vm)))];
        for index in 0..options.threads as usize {
            let mut random = random.fork();
            threads.push(scope.spawn(move || {
                let presence = vm.safepoints.enter(index);
                vm.work(|| {
                    if random.u8(..3) == 0 {
                        properties.burst(&mut random);
                    } else {
                        caller::burst(vm, ports, &mut random)?;
                    }
                    presence.poll();
                    Ok(())
                })
            }));
        }
        for mut random in [(); MUTATORS].map(|()| random.fork()) {
            threads.push(scope.spawn(move || {
                vm.work(|| {
                    mutator::step(vm, sends, &mut random)?;
                    properties.change(&mut random)
                })
            }));
        }
        watch(vm, Duration::from_secs(options.seconds));
        vm.stop();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })?;
    report::summary(vm, &properties.counts);
    if method::WRONG_DISPATCHES.load(Ordering::Relaxed) > 0 {
        return Ok(false);
    }
    let unexercised = properties.counts.unexercised();
    if options.seconds >= SECONDS_FOR_EVERY_FEATURE && !unexercised.is_empty() {
        eprintln!("stress: never exercised: {}", unexercised.join(", "));
        return Ok(false);
    }
    Ok(true)
}

fn watch(vm: &Vm, duration: Duration) {
    let start = Instant::now();
    report::heading();
    for line in 1..=PROGRESS_LINES {
        while vm.is_running() && start.elapsed() < duration * line / PROGRESS_LINES {
            std::thread::sleep(Duration::from_millis(10));
        }
        if vm.is_running() {
            report::progress(vm, start.elapsed());
        }
    }
}

fn main() -> ExitCode {
    if std::env::args().any(|argument| argument == "--help") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    match parse(std::env::args().skip(1)).map(|options| run(&options)) {
        Ok(Ok(true)) => ExitCode::SUCCESS,
        Ok(Ok(false)) => ExitCode::FAILURE,
        Ok(Err(error)) => {
            eprintln!("stress: {error}");
            ExitCode::FAILURE
        }
        Err(complaint) => {
            eprintln!("stress: {complaint}\n{USAGE}");
            ExitCode::from(2)
        }
    }
}
