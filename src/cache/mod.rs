//! What sites know: their cases, and the policy that changes them.
//!
//! Each shard has one [`SiteCache`]. Nothing here takes a lock or touches machine code. Read
//! `case_set.rs` for what a site knows, `policy.rs` for how that changes, and `site_cache.rs` for
//! how a change is carried out. `view.rs` is what a lookup reads when it hits.

mod case_set;
mod case_sets;
mod counters;
mod draft;
mod policy;
mod profile;
mod shared_view;
mod site_cache;
mod site_cell;
mod site_record;
mod view;

pub use case_set::{CaseSet, Cases};
pub use draft::Draft;
pub use policy::{Decision, FamilyRules, Input, SiteRules, TableUse};
pub use profile::Hottest;
pub use site_cache::{Change, ChangedBy, SiteCache, SiteKnows};
pub use site_cell::{SHARDS, SiteCell};
pub use site_record::SiteSpec;
