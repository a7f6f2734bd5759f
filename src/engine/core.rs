//! What all of an engine's families share: code memory, the barrier and reclamation.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashSet;

use super::backend::Backend;
use super::families::Families;
use super::fork;
use super::worklist::{Part, PartRef, Worklist};
use crate::address::ExecAddr;
use crate::error::Error;
use crate::family::{FamilyCore, FamilyState, Shard};
use crate::link::{CodeHeap, ORIGIN_STRIPES, Origins, PatchPointRef, STUB_STRIPES, SlotMap, Stubs};
use crate::memory::{Arenas, Block, CodeMemory, Spacing, Tools, WriteScope};
use crate::observe::{Event, Stats};
use crate::os::{self, Host, Os};
use crate::sync::{Garbage, Lock, Locked, Tick};

pub type Hook = Box<dyn Fn(&Event) + Send + Sync>;

pub struct EngineOptions {
    pub budget: usize,
    pub tools: Tools,
    pub hook: Option<Hook>,
    pub host: os::HostOptions,
}

pub struct EngineCore {
    /// Also held while a shard is made, so that its holder can find every lock there is.
    pub(crate) families: Lock<Families>,
    stubs: [Lock<Stubs>; STUB_STRIPES],
    /// Edited only with the linker locked too, so that its holder sees all stripes at one moment.
    pub(crate) origins: [Lock<Origins>; ORIGIN_STRIPES],
    pub(crate) linker: Lock<CodeHeap>,
    pub(crate) worklist: Arc<Worklist>,
    pub(crate) garbage: Arc<Garbage>,
    pub(crate) options: os::HostOptions,
    pub(crate) backend: Option<&'static Backend>,
    /// There is machine code to keep coherent.
    has_code: bool,
    hook: Option<Hook>,
    pub(crate) arenas: Arc<Arenas>,
    pub(crate) slot_map: SlotMap,
    /// A profiler or a debugger wants to know of each stub.
    pub(crate) is_profiled: bool,
    sites_made: AtomicU64,
}

/// Every lock of an engine.
pub struct Frozen<'a> {
    _worklist: Locked<'a, FxHashSet<PartRef>>,
    pub linker: Locked<'a, CodeHeap>,
    _origins: Vec<Locked<'a, Origins>>,
    stubs: Vec<Locked<'a, Stubs>>,
    states: Vec<Locked<'a, FamilyState>>,
    shards: Vec<Locked<'a, Shard>>,
    families: Locked<'a, Families>,
}

/// By way of a vector, since `array::from_fn` is unrolled into 10 KB of code.
fn stripes<T: Default, const N: usize>() -> [Lock<T>; N] {
    let all = Vec::from_iter((0..N).map(|_| Lock::new(T::default())));
    all.try_into().ok().expect("that many")
}

impl EngineCore {
    /// With no `backend` it has lookups only.
    pub fn new(
        options: EngineOptions,
        backend: Option<&'static Backend>,
    ) -> Result<Arc<EngineCore>, Error> {
        let EngineOptions { budget, tools, mut hook, host: options } = options;
        fork::register(|| {
            let garbage = Arc::new(Garbage::new(budget));
            let memory = match backend {
                Some(backend) => {
                    (backend.open_memory)(options, &tools, budget, Arc::clone(&garbage))?
                }
                None => CodeMemory::empty(Err(Error::LookupOnly), budget, Arc::clone(&garbage)),
            };
            Ok(Arc::new(EngineCore {
                stubs: stripes(),
                origins: stripes(),
                families: Lock::new(Families::default()),
                backend,
                has_code: memory.usable().is_ok(),
                arenas: Arc::clone(memory.arenas()),
                slot_map: SlotMap::default(),
                is_profiled: tools.want_names(),
                linker: Lock::new(CodeHeap::new(memory, Arc::clone(&garbage))),
                worklist: Arc::new(Worklist::new()),
                garbage,
                options,
                hook: hook.take(),
                sites_made: AtomicU64::new(0),
            }))
        })
    }

    pub fn patching(&self) -> Result<(), Error> {
        self.linker.lock().memory().usable()
    }

    pub fn is_stub(&self, pc: u64) -> bool {
        self.arenas.is_stub(ExecAddr::new(pc))
    }

    pub(crate) fn next_site_serial(&self) -> u64 {
        self.sites_made.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Runs `edit`, which takes the locks that it needs, then tells the hook what it did.
    #[inline(always)]
    pub(crate) fn with_events<T>(&self, edit: impl FnOnce(&mut Option<Vec<Event>>) -> T) -> T {
        let mut events = self.hook.is_some().then(Vec::new);
        let outcome = edit(&mut events);
        if let (Some(hook), Some(events)) = (&self.hook, &events) {
            events.iter().for_each(hook);
        }
        outcome
    }

    #[inline]
    pub(crate) fn stubs(&self, stripe: u8) -> Locked<'_, Stubs> {
        self.stubs[usize::from(stripe)].lock()
    }

    /// The stripe for a branch that ends at `end`.
    #[inline]
    pub(crate) fn origins(&self, end: ExecAddr) -> Locked<'_, Origins> {
        self.origins[Origins::stripe_for(end)].lock()
    }

    /// The bytes and the link of each attached branch with a byte in `range`.
    pub(crate) fn attached_in(
        &self,
        range: Range<ExecAddr>,
    ) -> Vec<(Range<ExecAddr>, PatchPointRef)> {
        let mut found = Vec::new();
        Origins::ends_overlapping(range.clone())
            .for_each(|part| found.extend(self.origins(part.start).ending_in(part)));
        found.retain(|(branch, _)| branch.start < range.end);
        found
    }

    /// The answer holds for as long as the linker stays locked.
    pub(crate) fn check_unattached(
        &self,
        linker: &mut CodeHeap,
        range: Range<ExecAddr>,
    ) -> Result<(), Error> {
        let gate = linker.gates().overlapping(range.clone()).next().map(|(start, ..)| start);
        match gate.or_else(|| self.attached_in(range).first().map(|(branch, _)| branch.start)) {
            Some(start) => Err(Error::AlreadyAttached { address: start.get() as usize }),
            None => Ok(()),
        }
    }

    /// Of the edits that happened before this call.
    pub fn last_edit(&self) -> Tick {
        self.garbage.clock.last_edit()
    }

    /// Returns once every thread sees the edits up to `edit`.
    pub fn settle(&self, edit: Tick) -> Result<(), Error> {
        self.garbage.clock.settle(edit, || self.barrier())
    }

    fn barrier(&self) -> Result<(), Error> {
        if self.has_code { Host::barrier(self.options) } else { Ok(()) }
    }

    pub fn allocate(&self, len: u64, spacing: Spacing) -> Result<Block, Error> {
        self.linker.lock().memory().allocate(len, spacing)
    }

    /// # Safety
    /// The bytes are in `block`, which the caller owns.
    pub unsafe fn write(&self, block: Block, at: ExecAddr, bytes: &[u8]) -> Result<(), Error> {
        let mut linker = self.linker.lock();
        linker.memory().usable()?;
        self.check_unattached(&mut linker, at..at + bytes.len() as u64)?;
        // SAFETY: no call is attached there, and none can be while the linker is locked.
        unsafe { linker.memory().write_vm_code(block.arena, at, bytes) };
        Ok(())
    }

    /// # Safety
    /// The range is mapped and readable.
    pub unsafe fn publish_foreign(&self, range: Range<ExecAddr>) -> Result<(), Error> {
        self.patching()?;
        // SAFETY: the caller vouches for the range, which the VM has already written.
        drop(unsafe { WriteScope::foreign(range, &self.garbage.clock) });
        self.settle(self.last_edit())
    }

    /// Once this returns, no thread can newly enter what was retired by the tick (rule `grace-period`).
    pub fn epoch(&self) -> Result<Tick, Error> {
        let barrier = || if mutant!("epoch-with-no-barrier") { Ok(()) } else { self.barrier() };
        let tick = self.garbage.clock.close(barrier)?;
        if mutant!("no-grace-period") {
            // SAFETY: there is none, and the model must notice.
            unsafe { self.reclaim(tick) };
        }
        Ok(tick)
    }

    /// # Safety
    /// A grace period has passed since `epoch` was taken.
    pub unsafe fn reclaim(&self, epoch: Tick) {
        for listed in self.worklist.parts() {
            match (self.find_family_by_serial(listed.family, listed.serial), listed.part) {
                (Some(family), Part::State) => family.reclaim_state(self, epoch),
                (Some(family), Part::Shard(number)) => family.reclaim_shard(self, number, epoch),
                (None, _) => self.worklist.remove(listed),
            }
        }
        if let Some(backend) = self.backend {
            // SAFETY: the caller's promise is the same.
            unsafe { (backend.reclaim)(self, epoch) };
        }
        // SAFETY: all else has just been reclaimed.
        unsafe { self.free_families(epoch) };
    }

    /// # Safety
    /// As for [`reclaim`](Self::reclaim).
    pub(crate) unsafe fn reclaim_code(&self, epoch: Tick) {
        for stubs in &self.stubs {
            let mut stubs = stubs.lock();
            let epoch = if mutant!("newer-stubs-reclaimed") { self.last_edit() } else { epoch };
            for code in stubs.reclaim(epoch, &self.garbage) {
                // SAFETY: no word has led to it since before the epoch.
                unsafe { self.linker.lock().memory().free_generated(code) };
            }
        }
        let mut linker = self.linker.lock();
        self.origins.iter().for_each(|origins| origins.lock().reclaim(epoch, &self.garbage));
        linker.gates().reclaim(epoch, &self.slot_map, &self.garbage);
        // SAFETY: the caller's promise is the same.
        unsafe { linker.reclaim(epoch) };
    }

    pub(crate) fn freeze(&self) -> Frozen<'_> {
        let families = self.families.lock();
        // SAFETY: a family stays in the list while that is locked, and `Frozen` unlocks it last.
        let cores = || families.iter().map(|family| unsafe { &*Arc::as_ptr(family) });
        let shards =
            cores().flat_map(FamilyCore::shards).map(|shard| shard.unlisted().lock()).collect();
        let states = cores().map(|family| family.state.unlisted().lock()).collect();
        let (stubs, linker) = (self.stubs.iter().map(Lock::lock).collect(), self.linker.lock());
        let _origins = self.origins.iter().map(Lock::lock).collect();
        let _worklist = self.worklist.freeze();
        Frozen { _worklist, linker, _origins, stubs, states, shards, families }
    }

    pub(crate) fn forget_sleepers(&self, frozen: &Frozen<'_>) {
        let shards = frozen.families.iter().flat_map(|family| family.shards());
        for shard in shards {
            shard.unlisted().forget_sleepers();
        }
        self.linker.forget_sleepers();
    }

    pub fn stats(&self) -> Stats {
        let mut frozen = self.freeze();
        let mut stats = frozen.families.past.clone();
        frozen.shards.iter().for_each(|shard| shard.add_stats(&mut stats));
        frozen.states.iter().for_each(|state| state.add_stats(&mut stats));
        frozen.stubs.iter().for_each(|stubs| stubs.add_stats(&mut stats));
        frozen.linker.memory().add_stats(&mut stats);
        Stats { garbage_bytes: self.garbage.bytes() as u64, ..stats }
    }
}
