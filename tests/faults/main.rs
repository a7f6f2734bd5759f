//! The library when things go wrong: resolvers that never return, forks, faults, a host that
//! refuses, and memory that runs out.
#![cfg(all(machine_code, target_os = "linux", not(picache_loom)))]

mod frames;
mod heap;
mod interpose;
mod process;
mod sandbox;

mod broken_contracts;
mod changing_protection;
mod churn;
mod code_peaks;
mod crowding;
mod daemon;
mod exhaustion;
mod first_fork;
mod footprint;
mod foreign_writer;
mod fork;
mod gdb_list;
mod heap_peaks;
mod in_flight;
mod inline_faults;
mod jitdump;
mod many_engines;
mod null_receiver;
mod own_memory;
mod perf_map;
mod process_state;
mod protection;
mod refusing_host;
mod retiring;
mod sampling;
mod stack;
mod stale_host;
mod sweeps;
mod table_bytes;
mod thread_state;
mod unwinding;
