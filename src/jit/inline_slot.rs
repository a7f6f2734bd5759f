//! A site's dispatch, in the VM's own code.

use std::fmt;
use std::ops::Range;

use super::code::Code;
use crate::address::CodePtr;
use crate::describe::SlotOptions;
use crate::engine::Engine;
use crate::error::Error;
use crate::family::{Family, FamilyCore};
use crate::link::{AttachPlace, SlotFault, SlotRef};
use crate::memory::CodeWriter;
use crate::site::Site;

/// Bytes in the VM's code that stand in for a call through a site. Drop it before the code is freed
/// or moved, which closes it for good.
///
/// While the slot is *armed* it has the best code that fits for what its site is: a guard and an
/// action, a probe of a table, or just the action of a bound site. Any receiver that this code does
/// not serve goes to the slot's *fallback*, an ordinary [attached call](Site::attach), with the
/// arguments intact. So does every receiver while the site is unlinked or counting. A slot holds
/// methods only if it [may call](SlotOptions::may_call). The fallback can be in two places:
///
/// - **Out of line**, with any code of the VM's around it. A hit goes on at the slot's end, and the
///   fallback must jump back there. This is the quickest while the slot serves the site.
/// - **Right at the slot's end.** A hit goes on after the call. This costs less if the slot turns
///   out to be of no use.
///
/// It destroys what that call would, unless it has [registers of its own](SlotOptions). Its first
/// code is written at once. Other code is written by an [`epoch`](Engine::epoch) and its
/// [`reclaim`](Engine::reclaim), or in a [single-threaded](crate::EngineBuilder::single_threaded)
/// engine as soon as the site is hot. So **no point inside a slot is a safepoint**.
#[must_use = "dropping an inline slot closes it"]
pub struct InlineSlot {
    family: Family,
    slot: SlotRef,
}

impl InlineSlot {
    /// Whether it serves some of its site's calls now.
    pub fn is_armed(&self) -> bool {
        let shard = self.family.core().lock_shard(self.slot.shard.number);
        shard.code.slots.find(self.slot).is_some_and(|slot| slot.is_armed())
    }
}

impl Drop for InlineSlot {
    fn drop(&mut self) {
        detach_slot(self.family.core(), self.slot);
    }
}

/// Closes the slot for good, unless that has been done. Both its handle and its block of code do
/// so.
pub(super) fn detach_slot(family: &FamilyCore, slot: SlotRef) {
    let code = family.linker().machine_code().expect("an engine that has had a slot");
    let mut shard = family.lock_shard(slot.shard.number);
    let Some(site) = shard.code.slots.find(slot).map(|found| found.site) else { return };
    let gate = code.detach_slot(&mut shard.code, slot.id);
    shard.free_site_if_unused(family, site);
    // The gate has the VM's writer, whose destructor must run with no lock held.
    drop(shard);
    drop(gate);
}

impl fmt::Debug for InlineSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InlineSlot").finish_non_exhaustive()
    }
}

impl Site {
    /// Takes over the bytes at `slot` in `code`, which start with a gate: as from
    /// [`Sequence::slot`](crate::Sequence::slot). `fallback` is an offset in `code` too, within
    /// 1,000 KiB of the slot on aarch64. If the call comes next, any padding before it is part of
    /// `slot`.
    ///
    /// Attach before the code can run, then [publish](Code::publish) it. A site can have any number
    /// of slots. On an error nothing has changed.
    pub fn attach_slot(
        &self,
        code: &Code,
        slot: Range<usize>,
        fallback: usize,
    ) -> Result<InlineSlot, Error> {
        self.attach_slot_with(code, slot, fallback, &SlotOptions::new())
    }

    /// As [`attach_slot`](Self::attach_slot), for a slot that may call or has its own registers.
    pub fn attach_slot_with(
        &self,
        code: &Code,
        slot: Range<usize>,
        fallback: usize,
        options: &SlotOptions,
    ) -> Result<InlineSlot, Error> {
        let place = code.place(self.family().engine_core(), slot.start, slot.len())?;
        self.attach_slot_at(&place, code.at(fallback)?, options)
    }

    /// As [`attach_slot`](Self::attach_slot), for `len` bytes in the VM's own memory, which
    /// `writer` writes. Afterwards use [`Engine::publish`].
    ///
    /// # Safety
    /// All the bytes are as [`attach_foreign`](Self::attach_foreign) requires of a branch, and the
    /// instruction at `fallback` is readable.
    pub unsafe fn attach_slot_foreign(
        &self,
        gate: *const u8,
        len: usize,
        fallback: impl Into<CodePtr>,
        writer: &CodeWriter,
    ) -> Result<InlineSlot, Error> {
        // SAFETY: these are the caller's conditions.
        unsafe { self.attach_slot_foreign_with(gate, len, fallback, writer, &SlotOptions::new()) }
    }

    /// As [`attach_slot_foreign`](Self::attach_slot_foreign), for a slot that may call or has its
    /// own registers.
    ///
    /// # Safety
    /// As for [`attach_slot_foreign`](Self::attach_slot_foreign).
    pub unsafe fn attach_slot_foreign_with(
        &self,
        gate: *const u8,
        len: usize,
        fallback: impl Into<CodePtr>,
        writer: &CodeWriter,
        options: &SlotOptions,
    ) -> Result<InlineSlot, Error> {
        // SAFETY: these are the caller's conditions.
        let place = unsafe { AttachPlace::foreign(gate, len, writer) };
        self.attach_slot_at(&place, fallback.into(), options)
    }

    fn attach_slot_at(
        &self,
        place: &AttachPlace,
        fallback: CodePtr,
        options: &SlotOptions,
    ) -> Result<InlineSlot, Error> {
        let family = self.family().core();
        let code = family.linker().machine_code()?;
        let form = options.form(family.layout())?;
        let index = self.cell().index();
        let mut shard = self.lock_shard();
        let user_word = shard.cache.miss_site(index).user_word;
        let fault = SlotFault { site: self.id(), user_word, fallback };
        let slot = code.attach_slot(&mut shard.code, index, place, form, fault)?;
        shard.arm_slots(family, vec![slot.id]);
        Ok(InlineSlot { family: self.family().clone(), slot })
    }

    /// Each address that a callee of the site can return to, in order: the end of each attached
    /// call, and of each slot that [may call](SlotOptions::may_call). A tail call or an entry has
    /// its caller's. The list changes only as those are attached and dropped.
    pub fn return_addresses(&self) -> Vec<CodePtr> {
        let addresses = self.lock_shard().code.return_addresses(self.cell().index());
        addresses.into_iter().map(|address| CodePtr(address.get())).collect()
    }
}

impl Engine {
    /// If `pc` is in an inline slot, which. One that has been dropped is known until it is
    /// reclaimed.
    ///
    /// A slot that faults has made no call, and has changed only scratch registers and what its
    /// handler had stored already. Like [`is_stub`](Self::is_stub), this is safe in a signal
    /// handler.
    pub fn faulting_slot(&self, pc: usize) -> Option<SlotFault> {
        self.core.machine_code().ok()?.slot_at(pc as u64)
    }
}
