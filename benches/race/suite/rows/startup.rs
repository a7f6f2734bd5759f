//! From nothing to the first linked call.

use std::process::Command;

use picache::{Action, Engine, Error, Key, SiteState};
use picache_testkit::asm;

use crate::suite::report::{Outcome, Table};
use crate::suite::timing::{Effort, interleave, time};

/// Makes this program print [`first_call`] and exit.
pub const CHILD_FLAG: &str = "--first-call";

/// In microseconds.
pub fn first_call() -> f64 {
    const RESULT: u32 = 42;
    let (callee, caller) = (asm::returning(RESULT), asm::Forwarder::aligned());
    let (nanoseconds, outcome) = time(1, || {
        let engine = Engine::new()?;
        let (callee, code) =
            (asm::install(&engine, &callee)?, asm::install(&engine, &caller.bytes)?);
        let action = Action::call(callee.start());
        let site = engine.family(Key::arg(0).load32(0), move |_| action).build()?.site(0);
        let attachment = site.attach(&code, caller.branch)?;
        // SAFETY: the forwarder passes a readable receiver to a callee that ignores it.
        let result = unsafe { code.publish()?.cast::<extern "C" fn(&u32) -> u32>()(&1) };
        Ok::<_, Error>((result, site, (attachment, code, callee)))
    });
    let (result, site, _alive) = outcome.expect("a first call");
    assert_eq!((result, site.profile().state), (RESULT, SiteState::Monomorphic));
    nanoseconds / 1000.0
}

fn in_new_process() -> f64 {
    // Under an emulator, this is its command line.
    let runner = std::env::var("PICACHE_RUNNER").unwrap_or_default();
    let mut words: Vec<_> = runner.split_whitespace().map(Into::into).collect();
    words.push(std::env::current_exe().expect("this program's path"));
    let output = Command::new(&words[0]).args(&words[1..]).arg(CHILD_FLAG).output();
    let output = output.expect("a new process");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().parse().expect("a time")
}

pub fn startup(effort: &Effort) -> Outcome {
    let mut table = Table::new("engine", &["µs"]).without_ratio();
    table.push("the first in its process".into(), interleave(effort.rounds, &[&in_new_process]));
    table.push("a later one".into(), interleave(effort.rounds, &[&first_call]));
    Ok(table)
}
