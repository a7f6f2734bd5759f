//! Linking: making machine code do what the sites' cases say.
//!
//! A *patch point* is a branch whose target the engine rewrites. It is a call in the VM's own code,
//! or the jump in a *thunk*, which is a small routine of ours. To *link* a site is to point each of
//! its patch points at the right place for its cases: a stub, the callee itself, the *cold
//! stub* that serves a site until it is hot, or the *miss entry* that leads into Rust.
//!
//! This module is told a site's cases, and nothing of how they came about. The operations reach it
//! through the [`Linker`] trait. Read `linker.rs`, then `relink.rs`, `patch_points.rs` and
//! `stubs.rs`.
//!
//! Its state is in three parts, and its locks are its own:
//!
//! | part | one for each | holds | lock |
//! |---|---|---|---|
//! | [`MachineCode`] | engine | code memory, miss entries, and what is attached where | the code heap's, and the origins' |
//! | [`FamilyCode`] | family | the stubs and the slots' tables, which its sites share | one for each of those, and the names' |
//! | [`ShardCode`] | shard | its sites' patch points and inline slots, and its cold tables | none: its shard is locked already |

mod attach;
mod attach_place;
mod code_heap;
mod cold_table;
mod family_code;
mod family_routines;
mod gates;
mod generator;
mod handler_code;
mod linker;
mod listing;
mod machine_code;
mod miss_entries;
mod origins;
mod patch_check;
mod patch_points;
mod recent_origins;
mod relink;
mod relocation;
mod routines;
mod shaped_stub;
mod shard_code;
mod slots;
mod stubs;
mod watch_state;

pub use attach::{Attached, SlotRef};
pub use attach_place::AttachPlace;
pub use family_code::{FamilyCode, FamilyCodeLocks};
pub use linker::{AfterFork, ForkSide, Linker, LookupsOnly};
pub use listing::{CodeBytes, PatchPointListing, SiteListing, SlotListing, TargetListing};
pub use machine_code::{CodeOptions, MachineCode};
pub use origins::{AtOrigin, PatchPointRef};
pub use patch_points::PatchPointKind;
pub use relink::{Relink, SiteToLink};
pub use relocation::RelocatedStubs;
pub use shard_code::ShardCode;
pub use slots::{MAX_SLOT_BYTES, Ruler, SlotFault, check_slot_len};
pub use watch_state::WatchState;
