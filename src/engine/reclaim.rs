//! Reclamation: freeing what nothing leads to any longer (rule `grace-period`).
//!
//! Calls and lookups take no lock, so a stub or a case set cannot be freed when it is replaced: a
//! thread may still be in it. It waits as garbage, and the VM frees it in three steps:
//!
//! ```text
//! replaced ──▶ Engine::epoch ──▶ the VM brings each thread to a safepoint ──▶ Engine::reclaim
//!              no thread can     (the *grace period*) no thread is still      it is freed
//!              newly enter it    in it
//! ```
//!
//! Reclaims are also the clock by which caches recover. Each ends a *round*, and an epoch *reviews*
//! the sites and the answers whose time has come.

use std::sync::{Arc, Weak};

use super::Engine;
use super::core::EngineCore;
use super::worklist::Part;
use crate::error::Error;
use crate::observe::Event;
use crate::sync::Tick;

/// A point in an engine's history, from [`Engine::epoch`].
#[derive(Debug)]
#[must_use = "nothing is freed until the epoch is reclaimed"]
pub struct Epoch {
    engine: Weak<EngineCore>,
    tick: Tick,
}

impl Engine {
    /// Takes an epoch, which covers all that has been replaced or dropped so far.
    ///
    /// Once this returns, no thread can newly enter any of it. Bring each thread past a safepoint,
    /// then [`reclaim`](Self::reclaim). The only error is a refused barrier.
    ///
    /// It also closes each [inline slot](crate::InlineSlot) that could hold better code for what
    /// its site has become. Such a slot takes its fallback until the reclaim. So both calls may run
    /// a [`CodeWriter`](crate::CodeWriter). And it is when sites
    /// [recover](crate::FamilyBuilder::recovery), of which it tells the
    /// [hook](crate::EngineBuilder::on_event).
    pub fn epoch(&self) -> Result<Epoch, Error> {
        let shared = &self.core.shared;
        shared.notify(&review(&self.core));
        let tick = take_epoch(&self.core)?;
        mutant!("no-grace-period", {
            // SAFETY: this is not safe, and a model must notice.
            unsafe { reclaim(&self.core, tick) };
        });
        Ok(Epoch { engine: Arc::downgrade(&self.core), tick })
    }

    /// Frees what was replaced or dropped before `epoch` was taken: stubs, tables, entries, code.
    /// Inline slots that were closed by then take their sites' present cases.
    ///
    /// A VM that never reclaims stays correct, but its sites do not recover, and once its budget
    /// fills they take a slower path. The only error is an epoch of another engine.
    ///
    /// # Safety
    /// Each thread that uses the engine has been at a safepoint, which happened after `epoch` was
    /// taken and before this call. At a safepoint a thread is:
    ///
    /// - in no call through a site, unless it has reached the callee or the resolver;
    /// - in no lookup, unless it has reached the resolver;
    /// - in no peek, and in no [inline slot](crate::InlineSlot).
    ///
    /// No thread will use what was dropped before `epoch` was taken. It will not start a call
    /// through such an entry or attachment, and will not run, return to or be sent by a resolver to
    /// such a [`Code`](crate::Code).
    pub unsafe fn reclaim(&self, epoch: Epoch) -> Result<(), Error> {
        if epoch.engine.as_ptr() != Arc::as_ptr(&self.core) {
            return Err(Error::WrongOwner { why: "the epoch belongs to another engine" });
        }
        // SAFETY: the caller vouches for the grace period.
        unsafe { reclaim(&self.core, epoch.tick) };
        Ok(())
    }

    /// Whether a [reclaim](Self::reclaim) is worth its cost now: it would free a 256th of the
    /// [budget](crate::EngineBuilder::budget), or give better code to an inline slot that is in
    /// use. This takes a few loads and no lock, so a VM can ask at every poll.
    ///
    /// It does not say when sites could [recover](crate::FamilyBuilder::recovery), which no one can
    /// know. So reclaim now and then anyway, as after each collection.
    pub fn wants_reclaim(&self) -> bool {
        let shared = &self.core.shared;
        shared.garbage.bytes() >= shared.garbage.worthwhile_bytes() || shared.linker.wants_reclaim()
    }
}

/// Reviews the sites and the answers whose time has come. Returns the events, for the hook.
pub(super) fn review(engine: &EngineCore) -> Vec<Event> {
    let shared = &engine.shared;
    let mut events = Vec::new();
    let due = shared.worklist.due_for_review(shared.garbage.round());
    // A review gives up caches that work, so it waits until there is room to fill them again.
    if due.is_empty() || !shared.garbage.has_room_to_spare() || !shared.linker.has_room_to_spare() {
        return events;
    }
    for part in due {
        let family = engine.lock_families().find(part.family);
        match (family, part.part) {
            (Some(family), Part::State) => family.lock().tables.review(),
            (Some(family), Part::Shard(number)) => {
                family.lock_shard(number).review(&family, &mut events);
            }
            (None, _) => shared.worklist.cancel_alarm(part),
        }
    }
    events
}

/// Ends the current tick, which is then an epoch.
pub(super) fn take_epoch(engine: &EngineCore) -> Result<Tick, Error> {
    let shared = &engine.shared;
    // This comes first, so that the barrier covers the closing of their gates.
    improve_slots(engine);
    let barrier = || safeguard!("epoch-with-no-barrier", shared.linker.barrier(), mutant = Ok(()));
    shared.garbage.clock.end_tick(barrier)
}

/// Closes the inline slots for which there is a better body. A shard with such a slot is on the
/// worklist.
fn improve_slots(engine: &EngineCore) {
    if !engine.shared.linker.take_changed_slots() {
        return;
    }
    for listed in engine.shared.worklist.parts() {
        let Part::Shard(number) = listed.part else { continue };
        let family = engine.lock_families().find(listed.family);
        if let Some(family) = family {
            family.lock_shard(number).improve_slots(&family);
        }
    }
}

/// # Safety
/// A grace period has passed since `epoch` was taken, and no thread will use what the VM dropped
/// before it.
unsafe fn reclaim(engine: &EngineCore, epoch: Tick) {
    let shared = &engine.shared;
    // SAFETY: the caller vouches for the grace period.
    unsafe { reclaim_caches(engine, epoch) };
    // SAFETY: the caller vouches for that, and for what the VM dropped.
    unsafe { shared.linker.reclaim(epoch) };
    // Retired families come last, since the garbage above may have had their ids.
    // SAFETY: all of the epoch's other garbage has just been reclaimed.
    let freed = unsafe { engine.lock_families().reclaim(epoch, shared) };
    drop(freed);
    shared.tidying.start_again(&shared.garbage);
}

/// Frees the garbage that the VM cannot see, such as stubs, case sets and tables, and ends the
/// round.
///
/// # Safety
/// A grace period has passed since `epoch` was taken.
pub(super) unsafe fn reclaim_caches(engine: &EngineCore, epoch: Tick) {
    let shared = &engine.shared;
    for listed in shared.worklist.parts() {
        let family = engine.lock_families().find(listed.family);
        match (family, listed.part) {
            (Some(family), Part::State) => family.reclaim_state(epoch),
            // SAFETY: the caller vouches for the grace period.
            (Some(family), Part::Shard(number)) => unsafe { family.reclaim_shard(number, epoch) },
            (None, _) => shared.worklist.remove(listed),
        }
    }
    shared.garbage.end_round();
}
