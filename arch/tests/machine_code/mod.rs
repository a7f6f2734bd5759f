//! Tests that run the backends' machine code, with no engine around it.
//!
//! ```text
//! property     the host's code does what the evaluator does, for random plans
//! ordering     aarch64 code keeps an action's loads after those of its key
//! slot_len     an inline slot holds every case that it was sized for
//! templates    a template gives the bytes that the assembler would
//! trampoline   panics, backtraces and changed registers cross the trampoline
//! ```
//!
//! The other files support these. `scenario` makes a random VM, out of `random`, `programs` and
//! `tables`, in the memory of a `space`. `slots` cuts its plan down to an inline slot, and `cold`
//! replaces that with a cold table. `oracle` says what a call must do there. `cpu` makes the call on
//! the host, with the registers of a `machine`, and `stepper` interprets it for aarch64.

mod cold;
mod coverage;
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod cpu;
mod isa;
mod machine;
mod oracle;
mod ordering;
mod programs;
mod property;
mod random;
mod scenario;
mod slot_len;
mod slots;
mod space;
mod stepper;
mod tables;
mod templates;
mod trampoline;
#[cfg_attr(target_os = "linux", path = "views/linux.rs")]
#[cfg_attr(windows, path = "views/windows.rs")]
mod views;

use crate::arch::Abi;
use crate::os::{Host, Os};

/// The convention of the host.
const ABI: &Abi = Host::ABI;

/// The seeds that a random test tries: `usual` of them, or as many as `PICACHE_BACKEND_SEEDS` says.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("PICACHE_BACKEND_SEEDS").map_or(usual, |count| count.parse().unwrap())
}
