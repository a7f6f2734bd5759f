//! Tests of the `som` binary, with nothing but the built-in library.
#![cfg(all(machine_code, target_os = "linux", target_env = "gnu"))]

mod errors;
mod language;
mod run;
mod sources;
