//! What an [`Engine`](super::Engine) is a handle to: its families, and what they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::families::Families;
use super::tidy::Tidying;
use super::worklist::Worklist;
use crate::arch::MissCallback;
use crate::error::Error;
use crate::family::{FamilyCore, FamilySpec};
use crate::link::{Linker, MachineCode};
use crate::observe::{Event, Stats};
use crate::sync::{Garbage, Lock, Locked, Tick};

/// The VM's function that is told of each change to a site.
pub type Hook = Box<dyn Fn(&Event) + Send + Sync>;

/// An engine. It lasts until its last handle is dropped.
pub struct EngineCore {
    pub shared: Arc<Shared>,
    /// It is also locked while a shard is made, so that its holder can find every lock that there
    /// is.
    families: Lock<Families>,
    sites_made: AtomicU64,
}

/// The part of an engine that its families use. Each family holds a reference to it.
pub struct Shared {
    pub linker: Box<dyn Linker>,
    /// The function that the trampoline calls, if the engine has machine code.
    pub on_miss: Option<MissCallback>,
    pub garbage: Arc<Garbage>,
    pub worklist: Arc<Worklist>,
    pub tidying: Tidying,
    pub(super) hook: Option<Hook>,
}

impl Shared {
    /// Tells the VM's hook of `events`. The hook is the VM's code, so the caller holds no lock.
    #[inline]
    pub fn notify(&self, events: &[Event]) {
        if let Some(hook) = &self.hook {
            for event in events {
                hook(event);
            }
        }
    }

    /// Returns once every thread sees the edits of code that were made up to the tick `edit`.
    pub fn settle(&self, edit: Tick) -> Result<(), Error> {
        self.garbage.clock.settle(edit, || self.linker.barrier())
    }

    /// Returns once every thread sees all edits so far, whichever thread made them.
    pub fn settle_all(&self) -> Result<(), Error> {
        self.settle(self.garbage.clock.last_edit())
    }
}

impl EngineCore {
    pub(super) fn new(shared: Shared) -> EngineCore {
        EngineCore {
            shared: Arc::new(shared),
            families: Lock::new(Families::default()),
            sites_made: AtomicU64::new(0),
        }
    }

    /// The engine's machine code. It fails for an engine that has only lookups.
    pub fn machine_code(&self) -> Result<&MachineCode, Error> {
        self.shared.linker.machine_code()
    }

    pub fn lock_families(&self) -> Locked<'_, Families> {
        self.families.lock()
    }

    pub fn add_family(self: &Arc<Self>, spec: FamilySpec) -> Result<Arc<FamilyCore>, Error> {
        // If there is no room, the list is unlocked before `spec` is dropped with the VM's resolver
        // in it.
        let mut families = self.lock_families();
        families.check_room()?;
        Ok(families.add(self, spec))
    }

    /// A number for a new site, from 1 up.
    pub fn next_site_serial(&self) -> u64 {
        self.sites_made.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// The engine's totals. Every family is held still, so that they are those of one moment.
    pub(super) fn stats(&self) -> Stats {
        let families = self.lock_families();
        let frozen = Vec::from_iter(families.iter().map(|family| family.freeze()));
        let mut stats = families.stats_of_freed();
        for family in &frozen {
            family.add_stats(&mut stats);
        }
        self.shared.linker.add_stats(&mut stats);
        stats.garbage_bytes = self.shared.garbage.bytes() as u64;
        stats
    }
}
