//! What a VM can observe: profiles, events and totals.

mod event;
mod profile;
mod stats;

pub use event::{Affected, CAUSES, Cause, Event, Reason};
pub use profile::{Case, Profile, STATES, SiteState};
pub use stats::Stats;
