//! A drop-in for `cranelift-jit`, whose functions can be redefined, compiled lazily and freed singly
//! while other threads run them. It also makes [picache]'s inline caches callable from Cranelift.
//!
//! A program moves over by changing the package in its `Cargo.toml`:
//!
//! ```toml
//! cranelift-jit = { package = "picache-cranelift", path = "../picache/cranelift" }
//! ```
//!
#![cfg_attr(any(target_os = "linux", all(windows, target_arch = "x86_64")), doc = "```")]
#![cfg_attr(not(any(target_os = "linux", all(windows, target_arch = "x86_64"))), doc = "```no_run")]
#![doc = include_str!("../examples/redefine.rs")]
//! ```
//!
//! | to | call |
//! |---|---|
//! | replace a function | [`JITModule::prepare_for_function_redefine`] |
//! | free it | [`JITModule::free_function`] |
//! | give old code's memory back | [`JITModule::epoch`], and then [`JITModule::reclaim`] |
//! | compile at the first call | [`JITModule::into_shared`], [`JITModule::define_function_lazily`] |
//! | send a message | [`JITModule::declare_send_in_func`] |
//! | find a stack map, a trap or a handler | [`JITModule::definition_at`] |

// # Reading the source
//
//     builder  symbols         a module's options; the host's symbols
//     module                   declaring and defining, and finding what is finalized
//     compile  padding  data   a definition, before it has its addresses
//     finalize  fixup  isa     linking it, and putting it in code memory
//     functions  pointer       how calls and pointers follow a function that changes
//     lazy                     compiling at the first call
//     loaded  definition       what is in code memory, and freeing it
//     own_engine               the default engine, which modules hand on to each other
//     error  perf_map  wasmtime  refusals; names for `perf`; an optional format of exception table
#![warn(missing_docs, missing_debug_implementations)]
#![allow(clippy::result_large_err, reason = "the error is `cranelift-module`'s")]

mod builder;
mod compile;
mod data;
mod definition;
mod error;
mod finalize;
mod fixup;
mod functions;
mod isa;
mod lazy;
mod loaded;
mod module;
mod own_engine;
mod padding;
mod perf_map;
mod pointer;
mod symbols;
#[cfg(feature = "wasmtime-unwinder")]
mod wasmtime;

pub use builder::JITBuilder;
pub use definition::Definition;
pub use error::Error;
pub use lazy::{ModuleGuard, SharedModule};
pub use loaded::Epoch;
pub use module::JITModule;
/// The library underneath, for the sites of sends.
pub use picache;

/// This crate's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The manual's code is compiled and run as tests.
#[cfg(all(doctest, any(target_os = "linux", all(windows, target_arch = "x86_64"))))]
#[doc = include_str!("../../docs/cranelift.md")]
mod manual {}
