//! More threads than cores call through sites while others redefine methods, unload classes and
//! free code. Every method checks that it is the right one. They get and set [properties](property)
//! too, through inline slots and watchpoints. Now and then a [collector] stops them all and moves the keys.
//! Some sends go through [slots that call](calling_slots), and some slots have close [neighbours].
//! Others go through caches that are in [recovery], as their receivers change.
//!
//! ```text
//! cargo run --release --example stress -- --seconds 10
//! ```
//!
//! With `--waves 16` it loads and unloads in [waves] instead, and checks the memory that is held.

#[cfg(machine_code)]
mod caller;
#[cfg(machine_code)]
mod calling_slots;
#[cfg(machine_code)]
mod collector;
#[cfg(machine_code)]
mod forms;
#[cfg(machine_code)]
mod heap;
#[cfg(machine_code)]
mod method;
#[cfg(machine_code)]
mod mutator;
#[cfg(machine_code)]
mod neighbours;
#[cfg(machine_code)]
mod property;
#[cfg(machine_code)]
mod recovery;
#[cfg(machine_code)]
mod report;
#[cfg(machine_code)]
mod run;
#[cfg(machine_code)]
mod safepoint;
#[cfg(machine_code)]
mod vm;
#[cfg(machine_code)]
mod waves;
#[cfg(machine_code)]
mod world;

use std::process::ExitCode;

#[cfg(machine_code)]
use run::run;

const USAGE: &str = "usage: stress [--seconds N | --waves N] [--threads N] [--seed N]";

#[cfg_attr(not(machine_code), allow(dead_code, reason = "nothing runs there"))]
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
            #[cfg(machine_code)]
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

#[cfg(not(machine_code))]
fn run(_: &Options) -> Result<bool, picache::Error> {
    Err(picache::Error::UnsupportedPlatform)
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
