//! Attaching and detaching: calls, entries, inline slots and watchpoints.
//!
//! Attaching makes all the code that the new thing will ever need in order to miss. So it is the
//! only step that can fail for lack of memory, and an invalidation never can.

use std::ops::Range;

use super::attach_place::AttachPlace;
use super::code_heap::CodeHeap;
use super::gates::{Gate, GateStore};
use super::machine_code::MachineCode;
use super::miss_entries::Thunk;
use super::origins::PatchPointRef;
use super::patch_points::PatchPointKind;
use super::relink;
use super::shard_code::{ShardCode, generator_of};
use super::slots::{SlotFault, check_slot_len};
use super::watch_state::WatchState;
use crate::address::ExecAddr;
use crate::arch::host::site;
use crate::arch::host::site::{BRANCH_BYTES, GUARD_REACH};
use crate::error::Error;
use crate::id::{InlineSlotId, MissSite, PatchPointId, ShardId, SiteIndex};
use crate::stubs::plan::OriginSource;
use crate::stubs::slot::SlotForm;
use crate::sync::Tick;

/// The most code that is searched for calls while the origins stay locked.
const BYTES_PER_SEARCH: u64 = 64 << 10;

/// Something that is attached in the VM's code, with what finds it again.
///
/// Its owner may drop it at any moment, and its id may then go to another. So each variant also has
/// a value that tells the two apart: the branch's end, or a serial number.
#[derive(Clone, Copy)]
pub enum Attached {
    Call { point: PatchPointRef, branch_end: ExecAddr },
    Slot(SlotRef),
    Watchpoint { at: ExecAddr, serial: u64 },
}

/// Finds an inline slot again, or shows that it is gone.
#[derive(Clone, Copy)]
pub struct SlotRef {
    pub shard: ShardId,
    pub id: InlineSlotId,
    pub serial: u64,
}

impl MachineCode {
    /// Takes over the branch at `place`, as a patch point of `site`. The caller relinks it next.
    pub fn attach_call(
        &self,
        shard: &mut ShardCode,
        site: SiteIndex,
        place: &AttachPlace,
    ) -> Result<PatchPointRef, Error> {
        let family = &*shard.family;
        let heap = &mut *self.heap.lock();
        heap.memory.usable()?;
        family.check_arguments()?;
        let address = place.range().start.get() as usize;
        let branch = place.decode_branch(heap, family).ok_or(Error::NotACall { address })?;
        check_unattached(self, heap, branch.range())?;

        // The VM knows the call by its start, and the search for memory by its end.
        let name_the_call = |error| match error {
            Error::OutOfReach { .. } => Error::OutOfReach { address },
            other => other,
        };
        let generator = generator_of(&mut shard.generator, family);
        let CodeHeap { memory, miss_entries, .. } = heap;
        // Another thread could fetch half of an unaligned patch (rule `no-tearing`).
        let could_tear = self.host.barriers && !site::is_patchable(branch.end().get());
        let id = match branch.kind_in_place() {
            Some(kind) if !could_tear => {
                let arena = miss_entries
                    .make_in_reach(memory, family, generator, branch.end(), kind.origin())
                    .map_err(name_the_call)?;
                shard.patch_points.add_in_place(site, &branch, kind, arena)
            }
            _ => {
                let thunk = miss_entries
                    .take_thunk(memory, family, generator, Some(branch.end()), &self.garbage)
                    .map_err(name_the_call)?;
                shard.patch_points.add_thunked(site, &branch, thunk)
            }
        };

        let point = PatchPointRef { shard: shard.id, id };
        let mut origins = self.origins.lock();
        origins.insert(branch.range(), point);
        let origin = shard.patch_points[id].origin;
        if origin != branch.end() {
            origins.insert(origin - BRANCH_BYTES as u64..origin, point);
        }
        drop(origins);
        // The branch is patched last, so that no call can reach the thunk before its origin is
        // known.
        shard.patch_points.divert_to_thunk(id, &branch, memory);
        Ok(point)
    }

    /// Gives `site` an entry. The caller relinks it next.
    pub fn add_entry(&self, shard: &mut ShardCode, site: SiteIndex) -> Result<PatchPointId, Error> {
        let generator = generator_of(&mut shard.generator, &shard.family);
        let CodeHeap { memory, miss_entries, .. } = &mut *self.heap.lock();
        let thunk =
            miss_entries.take_thunk(memory, &shard.family, generator, None, &self.garbage)?;
        let id = shard.patch_points.add_entry(site, thunk);
        let origin = shard.patch_points[id].origin;
        self.origins
            .lock()
            .insert(origin - BRANCH_BYTES as u64..origin, PatchPointRef { shard: shard.id, id });
        Ok(id)
    }

    /// The tick in which an entry's thunk was written. A barrier must cover that before the VM gets
    /// a pointer to the thunk (rule `barrier-before-pointer`).
    pub fn entry_written(&self, shard: &ShardCode, entry: PatchPointId) -> Tick {
        self.heap
            .lock()
            .miss_entries
            .thunks_written(shard.family.id, shard.patch_points[entry].arena)
    }

    /// Takes over the bytes at `place` as a vacant inline slot of `site`. The caller relinks it
    /// next. `fault` is what a signal handler will be told of it, and has its fallback.
    pub fn attach_slot(
        &self,
        shard: &mut ShardCode,
        site: SiteIndex,
        place: &AttachPlace,
        form: SlotForm,
        fault: SlotFault,
    ) -> Result<SlotRef, Error> {
        let range = place.range();
        let fallback = ExecAddr::new(fault.fallback.0);
        check_slot_len(range.end - range.start)?;
        shard.family.check_arguments()?;
        if range.start.distance(fallback) > GUARD_REACH {
            return Err(Error::InvalidGate { why: "its fallback is out of a guard's range" });
        }

        if fallback == range.end && form.needs_call_out_of_line {
            return Err(Error::InvalidGate {
                why: "it may call, or has other registers than its call, \
                      so its fallback must be out of line",
            });
        }

        let mut heap = self.heap.lock();
        self.check_gate(&heap, place)?;
        if fallback == range.end && !place.is_followed_by_call(&heap) {
            return Err(Error::InvalidGate {
                why: "its fallback comes next, but is not a direct call",
            });
        }
        if form.may_call {
            // A mixed table leads to the code of the built-in handlers, which comes with the
            // family's first miss entry.
            let generator = generator_of(&mut shard.generator, &shard.family);
            let CodeHeap { memory, miss_entries, .. } = &mut *heap;
            let origin = OriginSource::ReturnAddress;
            miss_entries.make_in_reach(memory, &shard.family, generator, range.start, origin)?;
        }
        let store = GateStore::for_slot(range.start, self.host.barriers);
        let gate = Gate::new(&mut heap.memory, place, fallback, store)?;
        let slot = heap.gates.add_slot(range.clone(), shard.id, shard.slots.next_id());
        self.slot_map.insert(range, slot.serial, fault);
        drop(heap);

        shard.slots.add(site, slot.serial, gate, form);
        Ok(slot)
    }

    /// Closes a slot for good. The gate has the VM's writer, so the caller must drop it with no
    /// lock held.
    #[must_use]
    pub fn detach_slot(&self, shard: &mut ShardCode, slot: InlineSlotId) -> Gate {
        let mut heap = self.heap.lock();
        let gate = shard.slots.remove(&mut heap.memory, slot, &self.garbage);
        heap.gates.remove_slot(gate.range().start, &self.garbage);
        gate
    }

    /// Takes over the jump at `place` as a watchpoint of `watch`, which outlives it. Returns its
    /// serial number.
    pub fn attach_watchpoint(
        &self,
        watch: &WatchState,
        place: &AttachPlace,
        target: ExecAddr,
    ) -> Result<u64, Error> {
        let heap = &mut *self.heap.lock();
        self.check_gate(heap, place)?;
        let gate = Gate::new(&mut heap.memory, place, target, GateStore::FirstFour)?;
        Ok(heap.gates.add_watchpoint(&mut heap.memory, gate, watch))
    }

    /// Closes a watchpoint for good, unless that has been done.
    pub fn detach_watchpoint(&self, at: ExecAddr, serial: u64) {
        let mut locked = self.heap.lock();
        let heap = &mut *locked;
        let gate = heap.gates.remove_watchpoint(&mut heap.memory, at, serial);
        // The gate has the VM's writer, whose destructor must run with no lock held.
        drop(locked);
        drop(gate);
    }

    /// All that is attached with a byte in `range`: the calls first, and then the gates.
    pub fn attached_in(&self, range: Range<ExecAddr>) -> Vec<Attached> {
        let mut attached = Vec::new();
        // Every miss takes the origins' lock, so a large range is searched a part at a time.
        let mut start = range.start;
        while start < range.end {
            let end = range.end.min(start + BYTES_PER_SEARCH);
            for (branch, point) in self.origins.lock().overlapping(start..end) {
                // A branch that straddles two parts is listed with the first.
                if branch.start >= start || start == range.start {
                    attached.push(Attached::Call { point, branch_end: branch.end });
                }
            }
            start = end;
        }
        attached.extend(self.heap.lock().gates.overlapping(range).map(|(_, gate)| gate));
        attached
    }

    /// Fails unless `place` is free, and starts with a jump that can be opened and closed.
    fn check_gate(&self, heap: &CodeHeap, place: &AttachPlace) -> Result<(), Error> {
        heap.memory.usable()?;
        check_unattached(self, heap, place.range())?;
        if !place.starts_with_jump(heap) {
            return Err(Error::InvalidGate { why: "it is not a direct jump" });
        }
        if self.host.barriers && !site::is_patchable(place.range().start.get() + 4) {
            return Err(Error::InvalidGate {
                why: "its first four bytes cross a multiple of 8, and so could tear",
            });
        }
        Ok(())
    }
}

/// Fails if anything is attached in `range`. The answer holds for as long as `heap` stays locked.
pub(super) fn check_unattached(
    code: &MachineCode,
    heap: &CodeHeap,
    range: Range<ExecAddr>,
) -> Result<(), Error> {
    let gate = heap.gates.overlapping(range.clone()).next().map(|(start, _)| start);
    let call = || code.origins.lock().overlapping(range).next().map(|(branch, _)| branch.start);
    match gate.or_else(call) {
        Some(start) => Err(Error::AlreadyAttached { address: start.get() as usize }),
        None => Ok(()),
    }
}

/// Makes the last store to a patch point, which sends later calls to the resolver. Only then are
/// its bytes free for other uses.
pub(super) fn detach_call(
    code: &MachineCode,
    shard: &mut ShardCode,
    id: PatchPointId,
    site: MissSite,
) {
    let miss_entry = relink::miss_entry(shard, id);
    relink::patch(code, shard, id, miss_entry, false);
    shard.patch_points.detach(id);

    let family = shard.family.id;
    let point = &shard.patch_points[id];
    let mut heap = code.heap.lock();
    if let Some(start) = point.thunk() {
        heap.miss_entries.retire_thunk(family, Thunk { start, arena: point.arena }, &code.garbage);
    }
    let now = code.garbage.clock.note_edit();
    let mut origins = code.origins.lock();
    origins.detach(family, point.origin, site, now, &code.garbage);
    if let PatchPointKind::Thunked { branch_end, .. } = point.kind {
        origins.remove(branch_end);
    }
}
