//! The only code that takes locks. It hands what the cache decides to the linker.
//!
//! `docs/protocol.md` says who may touch what, and comments cite its rules by number. Locks are
//! taken in this order, and any may be skipped:
//!
//! ```text
//! engines ─▶ families ─▶ a shard ─▶ its family ─▶ a stripe of stubs ─▶ linker ─▶ a stripe of origins ─▶ worklist
//! ```

mod attach;
mod backend;
mod engine;
mod families;
mod family;
mod fork;
mod gates;
mod handlers;
mod invalidate;
mod miss;
mod names;
mod relink;
mod relocate;
mod resolver;
mod shard;
mod watch;
mod worklist;

pub use attach::{Bytes, Home, Listing};
pub use backend::MACHINE_CODE;
pub use engine::{EngineCore, EngineOptions};
pub use family::{FamilyCore, FamilySpec, Resolver};
pub use gates::SlotRef;
pub use invalidate::{Sweep, Swept};
#[allow(unused_imports, reason = "the model calls it as the trampoline would")]
pub use miss::serve;
pub use miss::{Call, Question};
pub use watch::WatchCore;
