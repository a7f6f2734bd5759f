//! The trait through which the operations reach machine code.
//!
//! It has what every engine does, such as relinking a site and reclaiming. What only a JIT does,
//! such as attaching a call, is on [`MachineCode`] itself, which [`Linker::machine_code`] gives
//! out.
//!
//! It is a trait so that a program whose engines are all made for lookups contains no encoder, no
//! backend and no code memory. Only `EngineBuilder::build` names [`MachineCode`]'s implementation.

use super::family_code::FamilyCode;
use super::machine_code::MachineCode;
use super::relink::{Relink, SiteToLink};
use super::relocation::RelocatedStubs;
use super::shard_code::ShardCode;
use super::watch_state::WatchState;
use crate::cache::SiteCache;
use crate::error::Error;
use crate::id::{FamilyId, InlineSlotId, MissSite, PatchPointId, SiteIndex};
use crate::observe::Stats;
use crate::stubs::handlers::HandlerCode;
use crate::stubs::program::CheckedProgram;
use crate::sync::Tick;
use crate::words::WordMapper;

/// What every engine asks of its machine code, whether or not it has any.
///
/// [`MachineCode`] is the real implementation, in `machine_code.rs`. Each default here is what an
/// engine with no machine code does, which is nearly always nothing.
pub trait Linker: Send + Sync {
    /// The machine code itself, for what only a JIT asks for, such as attaching a call.
    fn machine_code(&self) -> Result<&MachineCode, Error> {
        Err(Error::LookupOnly)
    }

    /// Brings a site's patch points and inline slots into line with its cases. Returns whether that
    /// made a new stub.
    fn relink(&self, _shard: &mut ShardCode, _site: SiteToLink<'_>, _why: Relink) -> bool {
        false
    }

    /// Points a patch point at its miss entry for good. `site` is what the resolver is told of any
    /// call that still comes through it.
    fn detach(&self, _shard: &mut ShardCode, _point: PatchPointId, _site: MissSite) {}

    /// Makes the code of a new handler.
    fn make_handler(
        &self,
        _family: &FamilyCode,
        _program: &CheckedProgram,
    ) -> Result<HandlerCode, Error> {
        Ok(HandlerCode::default())
    }

    /// Fires a watch, and closes its watchpoints. Returns whether it had not fired before.
    fn fire(&self, watch: &WatchState) -> bool {
        watch.fire()
    }

    /// Returns once no thread runs an instruction that it fetched before this call.
    fn barrier(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Lets threads that are asleep on the code heap's lock have it, between the steps of a sweep.
    fn give_way(&self) {}

    /// Shows `mapper` the VM's words that are kept for the family's detached calls, and stores what
    /// it returns.
    fn map_detached_words(&self, _family: FamilyId, _mapper: &mut WordMapper<'_>) {}

    /// Gives a site's machine code the words that `mapper` gives, which its record has already.
    /// Returns the inline slots that this has emptied, to be armed.
    ///
    /// # Safety
    /// No thread is in one of the family's stubs or slots, or enters one before the next barrier.
    unsafe fn relocate_site(
        &self,
        _shard: &mut ShardCode,
        _sites: &SiteCache,
        _site: SiteIndex,
        _stubs: &mut RelocatedStubs,
        _mapper: &mut WordMapper<'_>,
    ) -> Vec<InlineSlotId> {
        Vec::new()
    }

    /// Whether a site that has inline slots has changed since this was last asked.
    fn take_changed_slots(&self) -> bool {
        false
    }

    /// Whether a reclaim would give a slot better code, or free much of the VM's.
    fn wants_reclaim(&self) -> bool {
        false
    }

    /// Whether there is enough code memory left to replace stubs that work.
    fn has_room_to_spare(&self) -> bool {
        true
    }

    /// Frees the family's stubs that became idle before `epoch` was taken, and empties the shard's
    /// inline slots that have been closed since then. Returns those slots, to be armed.
    ///
    /// # Safety
    /// A grace period has passed since `epoch` was taken.
    unsafe fn reclaim_shard(&self, _shard: &mut ShardCode, _epoch: Tick) -> Vec<InlineSlotId> {
        Vec::new()
    }

    /// Frees the thunks, the blocks of the VM's and the detached calls that were dropped by
    /// `epoch`.
    ///
    /// # Safety
    /// A grace period has passed since `epoch` was taken.
    unsafe fn reclaim(&self, _epoch: Tick) {}

    /// Frees the miss entries, thunks and handlers' code of these families.
    ///
    /// # Safety
    /// They were retired before an epoch whose other garbage has all been reclaimed.
    unsafe fn free_families(&self, _families: &[FamilyId]) {}

    /// Adds the bytes of code memory that are in use.
    fn add_stats(&self, _stats: &mut Stats) {}

    /// Takes the engine-wide locks and prepares code memory for a fork. The caller holds every
    /// shard's lock, so no code is being written.
    fn before_fork(&self) -> AfterFork<'_> {
        Box::new(|_| ())
    }
}

/// The linker of an engine that has only lookups.
pub struct LookupsOnly;

impl Linker for LookupsOnly {}

/// Finishes a fork, in one of its two processes, and lets go of the locks that were taken for it.
pub type AfterFork<'a> = Box<dyn FnOnce(ForkSide) + 'a>;

/// One of the two processes that return from a fork.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ForkSide {
    Parent,
    Child,
}
