//! Totals for a whole engine.

use super::event::{CAUSES, Cause};
use super::profile::{STATES, SiteState};

/// An engine's totals at one moment. How sites map to stubs and bytes may differ between releases.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of live sites in each state.
    pub(crate) sites: [u64; STATES],
    /// The number of invalidations with each cause.
    pub(crate) invalidations: [u64; CAUSES],
    /// Live attachments and entries.
    pub links: u64,
    /// Stubs in use.
    pub stubs: u64,
    /// Attachments and entries that go to a stub. Divided by `stubs`, it measures sharing.
    pub stub_users: u64,
    /// Answers in the hashed tables.
    pub hashed_answers: u64,
    /// What those count for against the [budget](crate::EngineBuilder::budget), in bytes.
    pub hashed_bytes: u64,
    /// Answers that left the hashed tables because they were not in use, or to make room.
    pub evictions: u64,
    /// Code memory held by stubs, thunks and miss entries, including those not yet reclaimed.
    pub stub_bytes: u64,
    /// Code memory held by the VM's [`Code`](crate::Code), with the guards in front of it.
    pub code_bytes: u64,
    /// Pages of code memory held, in bytes: what counts against the budget.
    pub committed_bytes: u64,
    /// Heap memory that waits for [`Engine::reclaim`](crate::Engine::reclaim).
    pub garbage_bytes: u64,
    /// Questions put to resolvers.
    pub misses: u64,
    /// Answers not cached because an invalidation overtook them.
    pub overtaken: u64,
    /// Stores to branches in machine code, apart from those in `table_patches`.
    pub patches: u64,
    /// Stores that only moved a megamorphic site to its table's new size or hash. While a table
    /// only grows, each of its sites has a number that is logarithmic in its size.
    pub table_patches: u64,
    /// Calls of `retarget` and `replace`.
    pub retargets: u64,
    /// Times that a site went megamorphic at its relink limit.
    pub storms: u64,
    /// Times that a site began to find out which receivers it [still
    /// meets](crate::FamilyBuilder::recovery).
    pub trials: u64,
    /// Inline slots that have no room for the best code for their site. A slot is measured when it
    /// is armed, and at the first [`epoch`](crate::Engine::epoch) after its site has changed.
    pub small_slots: u64,
}

impl Stats {
    /// Live sites in `state`.
    pub fn sites(&self, state: SiteState) -> u64 {
        self.sites[state as usize]
    }

    /// Invalidations with that cause.
    pub fn invalidations(&self, cause: Cause) -> u64 {
        self.invalidations[cause as usize]
    }
}
