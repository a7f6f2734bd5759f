//! What sites know: their cases, the policy that changes them, the indexes that find them, and the
//! hashed tables. Nothing here touches machine code or takes a lock.

mod case_set;
mod case_sets;
mod counters;
mod draft;
mod policy;
mod shared_view;
mod site_cache;
mod sites;
mod view;

pub use case_set::{CaseSet, Cases, Extras, PLAIN};
pub use policy::{FamilyRules, Input};
pub use site_cache::{Applied, Recalled, SiteCache};
pub use sites::{SHARDS, SiteCell, SiteSpec};
