//! Method dispatch for virtual machines: call sites that patch themselves while other threads run
//! them, on x86-64 and aarch64.
//!
//! ```text
//! unlinked ──▶ monomorphic ──▶ polymorphic ──▶ megamorphic (vtable, itable or hashed)
//! ```
//!
//! The VM owns objects, classes, lookup and the collector. It describes its objects with a [`Key`]
//! and supplies a resolver; together they make a [`Family`]. The [`Engine`] owns sites, stubs, code
//! memory, patching, invalidation and reclamation.
//!
#![cfg_attr(machine_code, doc = "```")]
#![cfg_attr(not(machine_code), doc = "```no_run")]
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
//!
//! # Three ways into a [`Site`]
//!
//! | way | for | |
//! |---|---|---|
//! | [`attach`](Site::attach) | a JIT | a call in the VM's own code is patched: the fastest |
//! | [`entry`](Site::entry) | Rust, C, code that cannot be patched | a plain function pointer |
//! | [`lookup`](Site::lookup), [`peek`](Site::peek) | interpreters, hosts with no executable memory | the action as data |
//!
//! For properties and operators, a family can have [handlers](Program) of its own and
//! [guards of two words](FamilyBuilder::second_key), and a site can have an [`InlineSlot`]. Optimised
//! code says what it assumes with a [`Watch`].
//!
//! # Calling a site
//!
//! Running machine code is the unsafe step. Whoever calls an entry or an attached call, or runs an
//! inline slot, promises:
//!
//! - The call follows the family's [`Convention`], and its receiver, the receiver's class and its
//!   tables are as the family's [`Key`] and [`Tables`] describe. This holds for bound sites too.
//! - Every [`Action`] that the site can be given suits the call: its code is
//!   [published](Code::publish) and has the call's signature, what it loads is readable, what it
//!   stores to is writable, and arguments that the resolver rewrites stay valid.
//! - The engine outlives the call, and [`Engine::reclaim`] has not freed the entry or attachment.
//! - If the resolver can unwind, the caller can be unwound through: in Rust, `extern "C-unwind"`.
//!
//! Calls that pass SVE registers, or use aarch64's vector PCS, are not supported.
#![warn(missing_docs, missing_debug_implementations)]

#[macro_use]
mod mutant;

#[path = "../arch/mod.rs"]
mod arch;
#[path = "../stubs/mod.rs"]
mod stubs;

mod address;
mod answer;
mod cache;
mod debug;
mod describe;
mod engine;
mod error;
mod family;
mod host_memory;
mod id;
mod invalidate;
mod jit;
mod link;
mod memory;
mod miss;
pub mod model;
mod observe;
mod os;
mod relocate;
mod selection;
mod site;
mod sync;
mod table;
mod util;
mod watch;
mod words;

pub use address::CodePtr;
pub use answer::Answer;
pub use debug::UnwindInfo;
pub use describe::{Convention, Key, Program, Register, SiteOptions, Tables, Value};
pub use engine::{Caller, Engine, EngineBuilder, Epoch};
pub use error::Error;
pub use family::{Ending, Family, FamilyBuilder, NotRetired};
pub use id::SiteId;
pub use invalidate::{Batch, Report, Scope};
pub use jit::{Attachment, Code, InlineSlot, Sequence};
pub use link::SlotFault;
pub use memory::{CodeWriter, Patch};
pub use miss::Miss;
pub use observe::{Affected, Case, Cause, Event, Profile, Reason, SiteState, Stats};
pub use site::Site;
pub use stubs::action::{Action, ActionKind, Handler, Operand, Operands, Role};
pub use watch::{Watch, Watchpoint};
pub use words::WordRole;

/// The manual's code is compiled and run as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/interpreter.md")]
#[cfg_attr(machine_code, doc = include_str!("../docs/jit.md"))]
#[cfg_attr(machine_code, doc = include_str!("../docs/properties.md"))]
#[cfg_attr(machine_code, doc = include_str!("../docs/recipes.md"))]
#[doc = include_str!("../docs/collectors.md")]
#[doc = include_str!("../docs/profiles.md")]
#[doc = include_str!("../docs/tools.md")]
mod manual {}
