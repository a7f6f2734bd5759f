//! Naming functions for `perf`, whenever cranelift-jit would.

use std::fs::{File, OpenOptions};
use std::io::Write;

use crate::definition::Definition;

/// Whether the program is being recorded by `perf`, which sets this variable.
pub fn is_wanted() -> bool {
    cfg!(target_os = "linux") && std::env::var_os("PERF_BUILDID_DIR").is_some()
}

/// Adds a definition to the process's map, which the module's engine has made. A profile that lacks a
/// name is no reason to stop the program, so errors are ignored.
pub fn add(definition: &Definition, name: &str) {
    let line = format!("{:x} {:x} {}\n", definition.start, definition.len, name.escape_debug());
    let path = format!("/tmp/perf-{}.map", std::process::id());
    let write = |mut file: File| file.write_all(line.as_bytes());
    _ = OpenOptions::new().append(true).open(path).and_then(write);
}
