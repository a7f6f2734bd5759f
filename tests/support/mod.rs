//! A miniature VM for tests and examples: objects, generated code, and every way into a site.
#![allow(dead_code, reason = "each program uses its own part of this")]

#[cfg(machine_code)]
pub mod asm;
#[cfg(machine_code)]
pub mod foreign;
#[cfg(machine_code)]
pub mod gates;
pub mod port;
pub mod world;
