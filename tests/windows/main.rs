//! What Windows asks of machine code, and what the library asks of Windows.
#![cfg(all(machine_code, windows, not(picache_loom)))]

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
