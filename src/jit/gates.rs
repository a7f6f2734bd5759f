//! Attaching and detaching inline slots and watchpoints.

use std::ops::Range;

use super::attach::Home;
use crate::address::ExecAddr;
use crate::arch::Branch;
use crate::arch::host::site::{self, BRANCH_BYTES, GUARD_REACH};
use crate::cache::SiteCell;
use crate::engine::EngineCore;
use crate::error::Error;
use crate::family::FamilyCore;
use crate::id::{InlineSlotId, ShardId};
use crate::link::{CodeHeap, Gate, GateOwner, SlotRecord, check_slot_len};
use crate::watch::WatchCore;

/// Finds an inline slot again, or shows that it is gone.
#[derive(Clone, Copy)]
pub struct SlotRef {
    shard: u8,
    id: InlineSlotId,
    serial: u64,
}

impl EngineCore {
    /// Takes over the jump that starts `range`.
    ///
    /// # Safety
    /// The range is in the block, or else is as `Site::attach_foreign` requires of a branch. An
    /// instruction at a slot's target is readable.
    unsafe fn take_gate(
        &self,
        linker: &mut CodeHeap,
        range: Range<ExecAddr>,
        (target, is_slot): (ExecAddr, bool),
        home: &Home,
    ) -> Result<Gate, Error> {
        linker.memory().usable()?;
        self.check_unattached(linker, range.clone())?;
        let branch_at = |at: ExecAddr| {
            let mut bytes = [0; BRANCH_BYTES];
            // SAFETY: the caller's promise is the same, and the lock keeps a writer's patches away.
            let read = || unsafe { home.read(self, at, &mut bytes) };
            (at.get() != 0 && site::is_aligned(at.get())).then(read)??;
            site::decode(&bytes)
        };
        let at = range.start;
        let why = if branch_at(at) != Some(Branch::Jump) {
            "it is not a direct jump"
        } else if self.options.barriers && !site::is_patchable(at.get() + 4) {
            "its first four bytes cross a multiple of 8, and so could tear"
        } else if is_slot && target == range.end && branch_at(target) != Some(Branch::Call) {
            "its fallback comes next, but is not a direct call"
        } else if range.contains(&target) {
            "it jumps to itself"
        } else {
            // SAFETY: the caller's promise is the same, and no one else has claimed the bytes.
            return unsafe { Gate::new(linker.memory(), at, target, home.writer().cloned()) };
        };
        Err(Error::InvalidGate { why })
    }

    /// Returns the watchpoint's serial number. The watch outlives it.
    ///
    /// # Safety
    /// The gate is in the block, or else is as `Site::attach_foreign` requires of a branch.
    pub unsafe fn attach_watchpoint(
        &self,
        watch: &WatchCore,
        (at, target): (ExecAddr, ExecAddr),
        home: &Home,
    ) -> Result<u64, Error> {
        let mut linker = self.linker.lock();
        // SAFETY: the caller's promise is the same.
        let gate = unsafe {
            self.take_gate(&mut linker, at..at + BRANCH_BYTES as u64, (target, false), home)
        }?;
        Ok(linker.add_watchpoint(gate, watch.state()))
    }

    pub fn drop_watchpoint(&self, at: ExecAddr, serial: u64) {
        let _writer = self.linker.lock().remove_watchpoint(at, serial);
    }

    /// Detaches the slots and watchpoints in a block that has been dropped.
    pub(crate) fn drop_gates_in(&self, range: Range<ExecAddr>) {
        let found = Vec::from_iter(self.linker.lock().gates().overlapping(range));
        for (at, serial, owner) in found {
            match owner {
                GateOwner::Watch => self.drop_watchpoint(at, serial),
                GateOwner::Slot(shard, id) => {
                    let Some(family) = self.find_family_with(shard) else { continue };
                    family.drop_slot(self, SlotRef { shard: shard.number, id, serial });
                }
            }
        }
    }

    /// It takes no lock.
    pub fn slot_at(&self, pc: u64) -> Option<SlotRecord> {
        self.slot_map.find(pc)
    }
}

impl FamilyCore {
    /// # Safety
    /// The range is in the block, or else is as `Site::attach_foreign` requires of a branch.
    pub unsafe fn attach_slot(
        &self,
        engine: &EngineCore,
        cell: &SiteCell,
        (start, len): (ExecAddr, u64),
        fallback: ExecAddr,
        home: &Home,
    ) -> Result<SlotRef, Error> {
        check_slot_len(len)?;
        self.linkage.check_arguments()?;
        if start.distance(fallback) > GUARD_REACH {
            return Err(Error::InvalidGate { why: "its fallback is out of a guard's range" });
        }
        let (shard, site, end) = (cell.shard(), cell.slot(), start + len);
        self.edit(engine, shard, |editor| {
            let mut linker = engine.linker.lock();
            // SAFETY: the caller's promise is the same.
            let gate =
                unsafe { engine.take_gate(&mut linker, start..end, (fallback, true), home) }?;
            let id = editor.shard.slots.next_id();
            let owner = GateOwner::Slot(ShardId { family: self.id(), number: shard }, id);
            let serial = linker.gates().claim(start..end, owner);
            let user_word = editor.shard.cache.miss_site(site).user_word;
            engine.slot_map.insert(
                start..end,
                serial,
                SlotRecord { site: cell.id(), user_word, fallback },
            );
            drop(linker);
            // SAFETY: the caller's promise is the same, and the bytes have been claimed.
            unsafe { editor.shard.slots.add(site, gate, end, serial) };
            editor.reconcile_slot(id);
            Ok(SlotRef { shard, id, serial })
        })
    }

    /// Closes the slot for good, unless that has been done.
    pub fn drop_slot(&self, engine: &EngineCore, SlotRef { shard, id, serial }: SlotRef) {
        let _writer = self.edit(engine, shard, |editor| {
            if !editor.shard.slots.has(id, serial) {
                return None;
            }
            let site = editor.shard.slots.view(id).site;
            let gate = editor.shard.slots.remove(id, || engine.linker.lock());
            engine.linker.lock().gates().release_slot(gate.at(), &engine.garbage);
            editor.free_site_if_unused(site);
            Some(gate)
        });
    }

    pub fn is_armed(&self, SlotRef { shard, id, serial }: SlotRef) -> bool {
        let slots = &self.shard(shard).lock().slots;
        slots.has(id, serial) && slots.view(id).is_armed
    }
}
