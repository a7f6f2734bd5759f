//! The C API of picache. Each exported function checks its arguments, converts them, and calls the
//! public Rust API.
//!
//! `include/picache.h` is generated from this crate. The doc comments of exported items are copied
//! into the header, so they are written for a C programmer.
//!
//! Four modules serve all the others: `boundary` runs a function's body and hands its result to C,
//! `pointer` and `number` check arguments, and `sized` copies the structs that can grow.
//!
//! # Changing the ABI
//! A binary that was built with an older header must run with this library. So add functions and
//! constants, and append fields to the structs that start with `size`. A new field's zero must keep
//! the old behaviour. The number of a removed constant is refused, and never used again.
//!
//! # What a C caller promises
//! The library cannot check these conditions, so the header requires them and the safety comments
//! rely on them:
//!
//! - A pointer that is not null is aligned, and points to as much live memory as the header says.
//!   That is why a parameter can be an `Option<&T>`, which has the ABI of a nullable pointer.
//! - A callback can be called with the context that was passed with it, on any thread.
//! - The conditions in each function's own description hold.
#![allow(non_camel_case_types)]

mod action;
mod boundary;
mod builder;
mod built_code;
mod bulk;
mod code;
mod describe;
mod engine;
mod family;
mod handler;
mod invalidate;
mod number;
mod observe;
mod op;
mod pointer;
mod program;
mod protection;
mod relocate;
mod resolver;
mod site;
mod sized;
mod slot;
mod slot_len;
mod slot_options;
mod status;
mod watch;

/// An address, usually of code, which the header calls `uintptr_t`. It is an integer because ISO C
/// converts function pointers to integers, but not to `void *`.
pub type Address = usize;
