//! The machine code of one engine, and its implementation of [`Linker`].

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::code_heap::CodeHeap;
use super::family_code::FamilyCode;
use super::linker::{AfterFork, ForkSide, Linker};
use super::origins::{AtOrigin, Origins, PatchPointRef};
use super::patch_check::check_patching;
use super::relink::{Relink, SiteToLink};
use super::relocation::RelocatedStubs;
use super::shard_code::ShardCode;
use super::slots::{SlotFault, SlotMap};
use super::watch_state::WatchState;
use super::{attach, relink, relocation};
use crate::address::ExecAddr;
use crate::cache::SiteCache;
use crate::debug::ToolOptions;
use crate::error::Error;
use crate::id::{ArenaId, FamilyId, InlineSlotId, MissSite, PatchPointId, SiteIndex};
use crate::memory::{Arenas, Block, CodeMemory, Spacing, WriteScope};
use crate::observe::Stats;
use crate::os::{Host, HostOptions, Os};
use crate::stubs::handlers::HandlerCode;
use crate::stubs::program::CheckedProgram;
use crate::sync::{Garbage, Lock, Tick};
use crate::words::WordMapper;

/// What the VM has chosen about code memory.
pub struct CodeOptions {
    /// The most bytes of code memory to use.
    pub budget: usize,
    pub host: HostOptions,
    pub tools: ToolOptions,
}

/// The machine code that all of an engine's families share.
pub struct MachineCode {
    pub(super) heap: Lock<CodeHeap>,
    /// It is edited only with the heap locked too. So the holder of the heap's lock knows that no
    /// call is being attached, and a miss can still read it without that lock.
    pub(super) origins: Lock<Origins>,
    pub(super) arenas: Arc<Arenas>,
    pub(super) slot_map: SlotMap,
    /// Some shard may have an inline slot whose site has changed. It only spares an epoch the
    /// search when none has.
    has_changed_slots: AtomicBool,
    /// Some inline slot's site is in use, and a reclaim may give the slot better code for it.
    has_waiting_slot: AtomicBool,
    /// The size of the VM's blocks that have been dropped and not yet freed.
    dropped_code_bytes: AtomicUsize,
    pub(super) garbage: Arc<Garbage>,
    pub(super) host: HostOptions,
    /// A profiler or a debugger wants to be told of each stub.
    pub(super) is_profiled: bool,
    /// The host gave the engine code memory when it was made. If not, no barrier is needed, and
    /// the host might refuse one.
    has_memory: bool,
}

impl MachineCode {
    /// Maps the first code memory. If the host refuses that, there is still a `MachineCode`, and
    /// [`check_usable`](Self::check_usable) gives the reason. Only bad options are an error here.
    pub fn open(options: &CodeOptions, garbage: Arc<Garbage>) -> Result<MachineCode, Error> {
        let host = Host::open(options.host);
        if let Ok(host) = &host {
            Error::check_range("the budget", options.budget as u64, host.page_size()..=u64::MAX)?;
        }
        let unwind_info = options.tools.unwind_info;
        let mut memory = CodeMemory::new(host, unwind_info, options.budget, Arc::clone(&garbage));
        check_patching(&mut memory, options.host);
        memory.open_tools(&options.tools)?;
        Ok(MachineCode {
            has_memory: memory.usable().is_ok(),
            arenas: Arc::clone(memory.arenas()),
            heap: Lock::new(CodeHeap::new(memory)),
            origins: Lock::new(Origins::default()),
            slot_map: SlotMap::default(),
            has_changed_slots: AtomicBool::new(false),
            has_waiting_slot: AtomicBool::new(false),
            dropped_code_bytes: AtomicUsize::new(0),
            garbage,
            host: options.host,
            is_profiled: options.tools.want_names(),
        })
    }

    /// Fails, with the host's reason, unless code can be made.
    pub fn check_usable(&self) -> Result<(), Error> {
        self.heap.lock().memory.usable()
    }

    /// What the engine knows of the call that ends at `origin`, if that is one of `family`'s. The
    /// patch point `except` is passed over.
    #[inline]
    pub fn at_origin(
        &self,
        family: FamilyId,
        origin: ExecAddr,
        except: Option<PatchPointRef>,
    ) -> Option<AtOrigin> {
        self.origins.lock().find(family, origin, except)
    }

    /// Whether `pc` is in code that the engine generated. It takes no lock.
    pub fn is_stub(&self, pc: ExecAddr) -> bool {
        self.arenas.is_stub(pc)
    }

    /// The inline slot that contains `pc`. It takes no lock.
    pub fn slot_at(&self, pc: u64) -> Option<SlotFault> {
        self.slot_map.find(pc)
    }

    /// Has the next epoch look for inline slots whose sites have changed.
    pub(super) fn note_changed_slots(&self) {
        self.has_changed_slots.store(true, Ordering::Relaxed);
    }

    /// Has the engine want a reclaim, until the next epoch.
    pub(super) fn note_waiting_slot(&self) {
        self.has_waiting_slot.store(true, Ordering::Relaxed);
    }

    /// Has the only thread of a single-threaded engine drop the instructions that it has fetched.
    pub(super) fn resynchronise(&self) {
        Host::barrier(self.host).expect("a barrier for one thread makes no system call");
    }

    /// An address in each arena, any of which may get the VM's next block of code.
    pub fn addresses_of_blocks(&self) -> Result<Vec<ExecAddr>, Error> {
        let memory = &self.heap.lock().memory;
        memory.usable()?;
        Ok((0..memory.arena_count()).map(|id| memory.next_address(ArenaId(id as u8))).collect())
    }

    /// Takes a block for the VM's own code.
    pub fn allocate(&self, len: u64, spacing: Spacing) -> Result<Block, Error> {
        self.heap.lock().memory.allocate(len, spacing)
    }

    /// Writes the VM's code, unless that would overwrite something that is attached.
    ///
    /// # Safety
    /// The bytes are in a block that the caller owns.
    pub unsafe fn write(&self, at: ExecAddr, bytes: &[u8]) -> Result<(), Error> {
        let mut heap = self.heap.lock();
        heap.memory.usable()?;
        attach::check_unattached(self, &heap, at..at + bytes.len() as u64)?;
        // SAFETY: nothing is attached there, and nothing can be while the heap is locked.
        unsafe { heap.memory.write(None, at, bytes) };
        Ok(())
    }

    /// Has a later reclaim free a block of the VM's. Nothing in the block is attached any longer.
    pub fn retire_block(&self, block: Block) {
        self.dropped_code_bytes.fetch_add(block.len as usize, Ordering::Relaxed);
        self.heap.lock().dropped_blocks.push(block, 0, &self.garbage);
    }

    /// Frees a block of the VM's, in which nothing is attached any longer.
    ///
    /// # Safety
    /// The caller hands over the block, which no thread can be running or about to run.
    pub unsafe fn free_block(&self, block: Block) {
        // SAFETY: these are the caller's conditions.
        unsafe { self.heap.lock().memory.free_vm_code(block) };
    }

    /// Flushes code that the VM has written in its own memory, and has the next barrier cover it.
    ///
    /// # Safety
    /// The range is mapped and readable.
    pub unsafe fn flush_foreign(&self, range: Range<ExecAddr>) -> Result<(), Error> {
        self.check_usable()?;
        // SAFETY: the range is readable. The VM has written it already, so the scope only flushes.
        drop(unsafe { WriteScope::foreign(range, &self.garbage.clock) });
        Ok(())
    }
}

impl Linker for MachineCode {
    fn machine_code(&self) -> Result<&MachineCode, Error> {
        Ok(self)
    }

    fn relink(&self, shard: &mut ShardCode, site: SiteToLink<'_>, why: Relink) -> bool {
        relink::relink_site(self, shard, site, why)
    }

    fn detach(&self, shard: &mut ShardCode, point: PatchPointId, site: MissSite) {
        attach::detach_call(self, shard, point, site);
    }

    fn make_handler(
        &self,
        family: &FamilyCode,
        program: &CheckedProgram,
    ) -> Result<HandlerCode, Error> {
        self.heap.lock().make_handler(family, program)
    }

    fn fire(&self, watch: &WatchState) -> bool {
        let heap = &mut *self.heap.lock();
        heap.gates.close_watchpoints(&mut heap.memory, watch);
        watch.fire()
    }

    fn barrier(&self) -> Result<(), Error> {
        if self.has_memory { Host::barrier(self.host) } else { Ok(()) }
    }

    fn give_way(&self) {
        self.heap.give_way();
    }

    fn map_detached_words(&self, family: FamilyId, mapper: &mut WordMapper<'_>) {
        self.origins.lock().map_words(family, mapper);
    }

    unsafe fn relocate_site(
        &self,
        shard: &mut ShardCode,
        sites: &SiteCache,
        site: SiteIndex,
        stubs: &mut RelocatedStubs,
        mapper: &mut WordMapper<'_>,
    ) -> Vec<InlineSlotId> {
        // SAFETY: the caller keeps every thread out of the family's stubs.
        unsafe { relocation::relocate_patch_points(self, shard, site, stubs, mapper) };
        if !shard.slots.has_any(site) {
            return Vec::new();
        }
        let user_word = sites.miss_site(site).user_word;
        // SAFETY: the caller keeps every thread out of the site's slots.
        unsafe { relocation::vacate_slots(self, shard, site, user_word, mapper) }
    }

    fn take_changed_slots(&self) -> bool {
        self.has_waiting_slot.store(false, Ordering::Relaxed);
        self.has_changed_slots.swap(false, Ordering::Relaxed)
    }

    fn wants_reclaim(&self) -> bool {
        self.has_waiting_slot.load(Ordering::Relaxed)
            || self.dropped_code_bytes.load(Ordering::Relaxed) >= self.garbage.worthwhile_bytes()
    }

    fn has_room_to_spare(&self) -> bool {
        self.heap.lock().memory.has_room_to_spare()
    }

    unsafe fn reclaim_shard(&self, shard: &mut ShardCode, epoch: Tick) -> Vec<InlineSlotId> {
        shard.patch_points.shrink();
        if let Some(generator) = &mut shard.generator {
            generator.return_run(self);
        }
        shard.cold_tables.reclaim(epoch, &self.garbage);
        let vacated = shard.slots.reclaim(&shard.family, epoch, &self.garbage);

        let epoch =
            safeguard!("newer-stubs-reclaimed", epoch, mutant = self.garbage.clock.last_edit());
        let due = shard.family.stubs.lock().reclaim(epoch, &self.garbage);
        for code in due {
            // SAFETY: no patch point has led to it since before the epoch, and the grace period has
            // seen out the threads that were in it.
            unsafe { code.free(&mut self.heap.lock().memory) };
        }
        vacated
    }

    unsafe fn reclaim(&self, epoch: Tick) {
        let mut heap = self.heap.lock();
        self.origins.lock().reclaim(epoch, &self.garbage);
        heap.gates.reclaim(epoch, &self.slot_map, &self.garbage);
        // SAFETY: the caller vouches for the grace period.
        let freed_bytes = unsafe { heap.reclaim(epoch, &self.garbage) };
        self.dropped_code_bytes.fetch_sub(freed_bytes, Ordering::Relaxed);
    }

    unsafe fn free_families(&self, families: &[FamilyId]) {
        let heap = &mut *self.heap.lock();
        for &family in families {
            // SAFETY: no call is in the family's code, and the stubs that led there have been
            // freed.
            unsafe { heap.miss_entries.forget(family).free(&mut heap.memory) };
        }
        heap.memory.trim();
    }

    fn add_stats(&self, stats: &mut Stats) {
        let heap = self.heap.lock();
        heap.memory.add_stats(stats);
        stats.stub_bytes += heap.miss_entries.bytes();
    }

    fn before_fork(&self) -> AfterFork<'_> {
        let mut heap = self.heap.lock();
        let origins = self.origins.lock();
        let carried = heap.memory.before_fork();
        Box::new(move |side| {
            match side {
                ForkSide::Parent => heap.memory.after_fork_in_parent(),
                ForkSide::Child => {
                    self.heap.forget_sleepers();
                    heap.memory.after_fork_in_child(carried);
                }
            }
            drop(origins);
        })
    }
}
