//! A site's only case, in the VM's own code.

use std::fmt;
use std::ops::Range;

use super::code::Code;
use crate::address::CodePtr;
use crate::engine::Engine;
use crate::error::Error;
use crate::family::{Family, FamilyCore, Shard};
use crate::link::{AttachPlace, SlotFault, SlotRef};
use crate::memory::CodeWriter;
use crate::site::Site;
use crate::stubs::action::Action;
use crate::stubs::plan::InlineCase;

/// Bytes in the VM's code that stand in for a call through a site. Drop it before the code is freed
/// or moved, which closes it for good.
///
/// While the site has one case, or is bound, and is not counting, the slot is *armed*: it has that
/// guard and that handler. Otherwise it goes to its *fallback*, an ordinary [attached
/// call](Site::attach), with the arguments intact. So does any other receiver, and so does a case
/// that is too long, or whose handler ends in a jump. The call can be in two places:
///
/// - **Right at the slot's end.** A hit goes on after the call. This costs little if the site turns
///   polymorphic.
/// - **Out of line**, with any code of the VM's around it. A hit goes on at the slot's end, and the
///   fallback must jump back there. This is a little quicker when armed, and much slower when not.
///
/// It destroys what that call would. Its first case is written at once, and a different one at the
/// next [`reclaim`](Engine::reclaim). So **no point inside a slot is a safepoint**.
#[must_use = "dropping an inline slot closes it"]
pub struct InlineSlot {
    family: Family,
    slot: SlotRef,
}

impl InlineSlot {
    /// Whether it holds its site's case now.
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

impl Family {
    /// The length of an inline slot, gate included, that holds this case, and every other with the
    /// same handler whose keys and operands have no more bits. That includes the keys of
    /// immediates, offsets of either sign, and a bound site's action. So ask about the largest keys
    /// and operands that you expect. `second_key` is ignored in a family with one word.
    ///
    /// If objects can have the same key as an immediate, the length is for the immediates. Such an
    /// object then takes the call, unless the slot has room to test for both.
    ///
    /// It is 256, the longest slot, for a handler that uses its operands in too many places to
    /// measure each form of its code: about half a dozen. It is `None` if no slot can hold this
    /// case: the handler ends in a jump or is another family's, or it takes more than 256 bytes.
    pub fn slot_len(&self, key: u64, second_key: u64, action: Action) -> Option<usize> {
        let largest = InlineCase { key: Some(self.core().keys(key, second_key)), action };
        self.core().code().slot_len(largest)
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
        let place = code.place(self.family().engine_core(), slot.start, slot.len())?;
        self.attach_slot_at(&place, CodePtr(code.address(fallback, 1)?.get()))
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
        self.attach_slot_at(&unsafe { AttachPlace::foreign(gate, len, writer) }, fallback.into())
    }

    fn attach_slot_at(&self, place: &AttachPlace, fallback: CodePtr) -> Result<InlineSlot, Error> {
        let linker = self.family().core().linker();
        let index = self.cell().index();
        let Shard { cache, code, .. } = &mut *self.lock_shard();
        let fault =
            SlotFault { site: self.id(), user_word: cache.miss_site(index).user_word, fallback };
        let slot =
            linker.machine_code()?.attach_slot(code, index, cache.case_set(index), place, fault)?;
        Ok(InlineSlot { family: self.family().clone(), slot })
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
