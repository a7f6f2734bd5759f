//! What sites know: their cases, the policy that changes them, the indexes that find them, and the
//! hashed tables. Nothing here touches machine code or takes a lock.

mod case_sets;
mod counters;
mod draft;
mod filter;
mod hashed;
mod host_memory;
mod index;
mod lookup_table;
mod policy;
mod site_cache;
mod sites;
mod spread;
mod tables;
mod watches;

pub use filter::{History, Selection, Subject};
pub use host_memory::HostMemory;
pub use policy::{FamilyRules, Input, Replacement};
pub use site_cache::{Applied, Recalled, SiteCache};
pub use sites::{SHARDS, SiteCell, SiteSpec};
pub use tables::{Directory, HashedTables};
pub use watches::{Watched, Watches};
