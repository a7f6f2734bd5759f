//! An engine's list of families, and how one leaves it (rule `retiring-families`).

use std::sync::Arc;

use super::core::{EngineCore, Shared};
use super::worklist::{Part, PartRef};
use crate::error::Error;
use crate::family::{FamilyCore, FamilySpec};
use crate::id::{FamilyId, ShardId};
use crate::observe::Stats;
use crate::sync::{Garbage, Retired, Tick};
use crate::util::slab::Slab;

/// Finds a family again, or shows that it has been freed. Its id alone may be a later family's by
/// then.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FamilyRef {
    pub id: FamilyId,
    pub serial: u64,
}

/// All of an engine's families. One that has been retired stays among them until it is reclaimed.
#[derive(Default)]
pub struct Families {
    all: Slab<FamilyId, Arc<FamilyCore>>,
    retired: Retired<FamilyId>,
    /// The serial number of the latest family.
    last_serial: u64,
    /// What the families that have been freed had counted, so that no total goes down.
    freed_stats: Stats,
}

impl Families {
    /// Fails if the engine has as many families as it can.
    pub(super) fn check_room(&self) -> Result<(), Error> {
        Error::check_range("the number of families", self.all.len() as u64 + 1, 0..=u16::MAX.into())
    }

    /// Makes a family of `engine`, whose list this is and has room.
    pub(super) fn add(&mut self, engine: &Arc<EngineCore>, spec: FamilySpec) -> Arc<FamilyCore> {
        self.last_serial += 1;
        let family = FamilyCore::new(engine, self.all.next_id(), self.last_serial, spec);
        self.all.insert(Arc::clone(&family));
        family
    }

    /// This very family, unless it has been freed.
    pub fn find(&self, family: FamilyRef) -> Option<Arc<FamilyCore>> {
        self.all.get(family.id).filter(|found| found.reference() == family).cloned()
    }

    /// The family that has the shard's id now, if it has a shard with that number. It may be a
    /// later family than the caller knew, so the caller must check what it finds in the shard.
    pub fn find_with(&self, shard: ShardId) -> Option<Arc<FamilyCore>> {
        self.all.get(shard.family).filter(|found| found.shard_count() > shard.number).cloned()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<FamilyCore>> {
        self.all.iter().map(|(_, family)| family)
    }

    pub(super) fn stats_of_freed(&self) -> Stats {
        self.freed_stats.clone()
    }

    /// Has the reclaim of a later epoch free the family.
    pub fn retire(&mut self, family: FamilyId, garbage: &Garbage) {
        self.retired.push(family, size_of::<FamilyCore>(), garbage);
    }

    /// Frees the code and the ids of the families that were retired before `epoch` was taken. It
    /// returns the families, so that the caller can drop their large tables once the list is
    /// unlocked.
    ///
    /// # Safety
    /// A grace period has passed since `epoch`, and this thread has reclaimed all of its other
    /// garbage. Until then a dropped thunk or a detached call may still have one of those ids.
    #[must_use]
    pub(super) unsafe fn reclaim(&mut self, epoch: Tick, shared: &Shared) -> Vec<Arc<FamilyCore>> {
        let epoch =
            safeguard!("newer-families-reclaimed", epoch, mutant = shared.garbage.clock.now());
        let ids = self.retired.reclaim(epoch, &shared.garbage);
        if ids.is_empty() {
            return Vec::new();
        }
        let freed = Vec::from_iter(ids.iter().map(|&id| self.all.remove(id)));
        self.all.shrink();
        for family in &freed {
            family.freeze().add_stats(&mut self.freed_stats);
            // It has no sites, but its tables may have answers.
            shared.worklist.cancel_alarm(PartRef { family: family.reference(), part: Part::State });
        }
        // The answers go with their family. Its other counts of live things are zero already.
        self.freed_stats.hashed_answers = 0;
        self.freed_stats.hashed_bytes = 0;
        // SAFETY: each was retired by the epoch, whose other garbage has been reclaimed.
        unsafe { shared.linker.free_families(&ids) };
        freed
    }
}
