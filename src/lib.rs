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
//! ```
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
//!
//! This is the reference. To learn picache, start with `docs/tutorial.md` in the crate's source.
//!
//! # Three ways into a [`Site`]
//!
//! | way | for | |
//! |---|---|---|
//! | a [`CodeBuilder`], or [`attach`](Site::attach) | a JIT | a call in the VM's own code is patched; with an [`InlineSlot`] in front, the fastest |
//! | [`entry`](Site::entry) | Rust, C, code that cannot be patched | a plain function pointer |
//! | [`lookup`](Site::lookup), [`peek`](Site::peek) | interpreters, hosts with no executable memory | the action as data |
//!
//! For properties and operators, a family can have [handlers](Program) of its own and
//! [keys of two words](FamilyBuilder::second_key). Optimised code says what it assumes with a [`Watch`].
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

// # Reading the source
//
// Each operation is one file at the top of `src/`, with a folder of the same name if it needs more
// room. The operations use `link`, `cache` and `table`, which never call back up. `tests/layers.rs`
// checks that.
//
//     engine   family   site   miss   invalidate   relocate   watch   jit/  the operations
//     model/                     the simulated machine that loom tests run on
//     link/                      machine code: patch points, stubs, inline slots
//     describe/                  how the VM describes its objects, calls and handlers
//     cache/                     what sites know, and the policy that changes it
//     table/   selection/        the hashed tables; which answers an invalidation names
//     memory/  debug/  os/       code memory; profilers and debuggers; the system calls
//     sync/    util/             the lock, the clock and garbage; plain collections
//     observe/                   events, profiles and statistics
//     ../arch/  ../stubs/        the two backends; what a stub does, as data
//     id  words  address  answer  error  host_memory                          small shared types
//
// `docs/glossary.md` defines the terms that the source uses.
//
// A comment such as (rule `grace-period`) cites a rule of the concurrent code. The rules of patching
// are in `docs/protocol.md`. A feature's own rule is in the header of its module, and the index at
// the end of that page says which.
//
// Read `safeguard!("name", x)` as just `x`, and skip every `mutant!(…)`. With those two the loom
// tests break the code on purpose, to see a model fail.
//
// ## An order of reading
//
// 1. What a site knows: `site.rs`, `id.rs`, `cache/case_set.rs`, `../stubs/plan.rs`,
//    `site/lookup.rs`, `cache/view.rs`.
// 2. Where it lives: `family/core.rs`, `family/shard.rs`, `table/mod.rs`, `sync/lock.rs`.
// 3. A miss: `miss.rs`, `miss/handle.rs`, `miss/resume.rs`, `cache/policy.rs`,
//    `cache/site_cache.rs`.
// 4. Its machine code: `link/mod.rs`, `link/linker.rs`, `link/machine_code.rs`, `link/origins.rs`,
//    `link/relink.rs`, `link/patch_points.rs`, `link/stubs.rs`, `link/generator.rs`,
//    `link/slots/mod.rs`.
// 5. An invalidation: `invalidate.rs`, `selection/mod.rs`, `invalidate/sweep.rs`,
//    `selection/history.rs`, `sync/clock.rs`.
// 6. Freeing: `engine/reclaim.rs`, `sync/garbage.rs`.
// 7. Recovering: `sync/rounds.rs`, `cache/policy/trial.rs`, `table/ages.rs`.
// 8. A relocation: `relocate.rs`, `words.rs`, `link/relocation.rs`.
//
// That is the core. Read the rest only when you need it: each folder's first file says what is in
// it.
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
pub use describe::{
    Convention, Exit, Key, Predicate, Program, Register, SiteOptions, SlotOptions, Tables, Value,
};
pub use engine::{Caller, Engine, EngineBuilder, Epoch};
pub use error::Error;
pub use family::{Ending, Family, FamilyBuilder, NotRetired};
pub use id::SiteId;
pub use invalidate::{Batch, Report, Scope};
pub use jit::{Attachment, BuiltCode, Code, CodeBuilder, InlineSlot, Label, Sequence};
pub use link::SlotFault;
pub use memory::{CodeWriter, Patch};
pub use miss::Miss;
pub use observe::{Affected, Case, Cause, Event, Profile, Reason, SiteState, Stats};
pub use relocate::Fate;
pub use site::Site;
pub use stubs::action::{Action, ActionKind, Handler, Operand, Operands, Role};
pub use watch::{JumpTarget, Watch, Watchpoint};
pub use words::WordRole;

/// The manual's code is compiled and run as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/interpreter.md")]
#[cfg_attr(machine_code, doc = include_str!("../docs/jit.md"))]
#[cfg_attr(machine_code, doc = include_str!("../docs/slots.md"))]
#[cfg_attr(machine_code, doc = include_str!("../docs/properties.md"))]
#[cfg_attr(machine_code, doc = include_str!("../docs/guards.md"))]
#[cfg_attr(machine_code, doc = include_str!("../docs/recipes.md"))]
#[doc = include_str!("../docs/collectors.md")]
#[doc = include_str!("../docs/recovery.md")]
#[doc = include_str!("../docs/profiles.md")]
#[doc = include_str!("../docs/tools.md")]
mod manual {}
