//! An engine's list of families, and how one leaves it (rule `retiring-families`).

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::core::EngineCore;
use crate::error::Error;
use crate::family::{FamilyCore, FamilySpec};
use crate::id::{FamilyId, ShardId};
use crate::observe::Stats;
use crate::sync::{Retired, Tick};
use crate::util::slab::Slab;

#[derive(Default)]
pub struct Families {
    /// Those that are retired too, until they are reclaimed.
    all: Slab<FamilyId, Arc<FamilyCore>>,
    retired: Retired<FamilyId>,
    made: u64,
    /// What freed families counted, so that no total goes down.
    pub past: Stats,
}

impl Families {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<FamilyCore>> {
        self.all.iter()
    }
}

impl EngineCore {
    pub fn add_family(self: &Arc<Self>, spec: FamilySpec) -> Result<Arc<FamilyCore>, Error> {
        let mut families = self.families.lock();
        let count = families.all.len() as u64;
        Error::check_range("the number of families", count + 1, 0..=u16::MAX.into())?;
        families.made += 1;
        let family = FamilyCore::new(self, families.all.next_id(), families.made, spec);
        families.all.insert(Arc::clone(&family));
        Ok(family)
    }

    /// Of a family that cannot have been retired.
    pub fn family(&self, id: FamilyId) -> Arc<FamilyCore> {
        self.find_family(id).expect("a family that is in use")
    }

    /// For an id that was kept with no handle. It may be a later family's by now.
    pub(crate) fn find_family(&self, id: FamilyId) -> Option<Arc<FamilyCore>> {
        self.families.lock().all.get(id).cloned()
    }

    /// The family with this id and serial number, unless it has been freed.
    pub(crate) fn find_family_by_serial(
        &self,
        id: FamilyId,
        serial: u64,
    ) -> Option<Arc<FamilyCore>> {
        self.find_family(id).filter(|family| family.serial == serial)
    }

    /// The family that has the shard's id now, if it has a shard with that number.
    pub(crate) fn find_family_with(&self, shard: ShardId) -> Option<Arc<FamilyCore>> {
        self.find_family(shard.family).filter(|it| it.shards().count() > shard.number.into())
    }

    /// # Safety
    /// The caller has the family's only handle, and gives it up. No call is on its way through it.
    pub unsafe fn retire_family(&self, family: &FamilyCore) {
        // SAFETY: only a call, or a lookup through a handle, uses the resolver.
        let resolver = unsafe { family.resolver.take() };
        self.families.lock().retired.push(family.id(), size_of::<FamilyCore>(), &self.garbage);
        // Its destructor is the VM's code, so no lock is held.
        drop(resolver);
    }

    /// Frees the families that were retired by `epoch`, and with that their ids.
    ///
    /// # Safety
    /// This thread has reclaimed all else that was retired by `epoch`.
    pub(crate) unsafe fn free_families(&self, epoch: Tick) {
        let mut families = self.families.lock();
        let Families { all, retired, past, .. } = &mut *families;
        let epoch =
            if mutant!("newer-families-reclaimed") { self.garbage.clock.now() } else { epoch };
        let due = retired.reclaim(epoch, &self.garbage);
        let freed = Vec::from_iter(due.into_iter().map(|id| all.remove(id)));
        if freed.is_empty() {
            return;
        }
        all.shrink();
        for family in &freed {
            for shard in family.shards() {
                shard.unlisted().lock().add_stats(past);
            }
            family.state.unlisted().lock().add_stats(past);
            self.linker.lock().names().forget(family.id());
        }
        past.hashed_answers = 0;
        if let Some(backend) = self.backend {
            // SAFETY: each was retired by the epoch.
            unsafe { (backend.free_families)(self, &freed) };
        }
        // Freeing large tables should keep no one waiting.
        drop(families);
    }

    /// # Safety
    /// The families have been retired, and a grace period has passed since.
    pub(crate) unsafe fn free_code_of(&self, families: &[Arc<FamilyCore>]) {
        let mut linker = self.linker.lock();
        // SAFETY: the caller's promise is the same.
        families.iter().for_each(|family| unsafe { linker.free_family(family.id()) });
        linker.memory().trim();
    }
}

impl FamilyCore {
    /// Handles that are clones of each other count as one.
    pub fn add_handle(&self) {
        self.handles.fetch_add(1, Ordering::Relaxed);
    }

    pub fn drop_handle(&self) {
        self.handles.fetch_sub(1, Ordering::Release);
    }

    /// Fails unless the caller's handle is the only one. `has_clones` is about that handle.
    pub fn check_unused(&self, has_clones: bool) -> Result<(), Error> {
        if !has_clones && self.handles.load(Ordering::Acquire) == 1 {
            return Ok(());
        }
        let mut stats = Stats::default();
        self.shards().for_each(|shard| shard.lock().add_stats(&mut stats));
        let why = match stats.sites.iter().sum::<u64>() {
            0 => "it has another handle, or an attachment or slot of code that was dropped",
            _ => "it has sites, attachments or slots",
        };
        Err(Error::FamilyInUse { why })
    }
}
