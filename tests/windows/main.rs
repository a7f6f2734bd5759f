//! What Windows asks of machine code, and what the library asks of Windows.
#![cfg(all(machine_code, windows, not(picache_loom)))]

#[allow(dead_code, reason = "the tests for Linux use the rest")]
#[path = "../faults/grid.rs"]
mod grid;
#[path = "../support/mod.rs"]
mod support;

mod imports;
mod stepper;
mod unwinder;

mod barrier;
mod flush;
mod memory;
mod null_receiver;
mod stack_arguments;
mod stepping;
mod thread_state;
mod unwinding;
