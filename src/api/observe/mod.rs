//! What a VM, and its author, can see of sites.

mod dump;
mod profile;
mod stats;

pub use profile::{Case, Profile, SiteState};
pub use stats::Stats;
