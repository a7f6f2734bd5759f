//! The C API. `include/picache.h` is generated from this crate, so its doc comments speak of C.
//!
//! The ABI only ever grows: add functions, add constants, and append fields whose zero keeps the
//! old behaviour to the structs that start with `size`.
//!
//! # The contract
//! Every safety comment here rests on what a C caller promises: a pointer that is not null is
//! aligned, live and as long as the header says, callbacks may run on any thread, and the
//! conditions in a function's description hold.
#![allow(non_camel_case_types)]

mod action;
mod code;
mod describe;
mod engine;
mod family;
mod handler;
mod invalidate;
mod observe;
mod pointer;
mod program;
mod relocate;
mod resolver;
mod site;
mod sized;
mod slot;
mod status;
mod watch;

/// An address, of code above all: ISO C converts function pointers to integers, but not to `void *`.
pub type Address = usize;
