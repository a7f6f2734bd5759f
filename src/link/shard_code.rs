//! The machine code of one shard's sites.

use std::sync::Arc;

use super::cold_table::ColdTables;
use super::family_code::FamilyCode;
use super::generator::Generator;
use super::patch_points::PatchPoints;
use super::slots::InlineSlots;
use crate::address::ExecAddr;
use crate::id::{ShardId, SiteIndex};
use crate::observe::Stats;

/// A shard's part of [`link`](super). The shard's lock guards it, so that a site's code changes in
/// step with its cases.
pub struct ShardCode {
    pub(super) id: ShardId,
    pub(super) family: Arc<FamilyCode>,
    pub patch_points: PatchPoints,
    pub slots: InlineSlots,
    /// `None` until the shard has had a patch point or a slot.
    pub(super) generator: Option<Box<Generator>>,
    pub(super) cold_tables: ColdTables,
}

impl ShardCode {
    pub fn new(id: ShardId, family: Arc<FamilyCode>) -> ShardCode {
        ShardCode {
            id,
            family,
            patch_points: PatchPoints::default(),
            slots: InlineSlots::default(),
            generator: None,
            cold_tables: ColdTables::default(),
        }
    }

    /// Whether any machine code leads into the site: a patch point or an inline slot.
    #[inline]
    pub fn has_any(&self, site: SiteIndex) -> bool {
        self.patch_points.has_any(site) || self.slots.has_any(site)
    }

    /// Each address that a callee of the site may return to, in order.
    pub fn return_addresses(&self, site: SiteIndex) -> Vec<ExecAddr> {
        let points = &self.patch_points;
        let of_calls = points.of(site).filter_map(|id| points[id].return_address());
        let of_slots = self.slots.of(site).filter_map(|id| self.slots[id].return_address());
        let mut addresses = Vec::from_iter(of_calls.chain(of_slots));
        addresses.sort_unstable();
        addresses
    }

    /// Whether anything waits for a later reclaim. The family's idle stubs count as garbage of each
    /// of its shards (rule `worklist`).
    pub fn has_garbage(&self) -> bool {
        self.slots.has_garbage()
            || self.cold_tables.has_garbage()
            || safeguard!("shard-unlisted-with-idle-stubs", self.family.stubs.lock().has_idle())
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        self.patch_points.add_stats(stats);
        self.slots.add_stats(stats);
    }
}

/// The generator in a shard's field, which is made if the shard has none yet.
#[inline]
pub(super) fn generator_of<'a>(
    field: &'a mut Option<Box<Generator>>,
    family: &FamilyCode,
) -> &'a mut Generator {
    field.get_or_insert_with(|| Box::new(Generator::new(family)))
}
