//! The fastest way into a site: a call in the VM's own code, which the engine patches.

use std::fmt;

use super::code::Code;
use crate::arch::host::site::BRANCH_BYTES;
use crate::error::Error;
use crate::family::Family;
use crate::link::{AttachPlace, PatchPointRef, Relink};
use crate::memory::CodeWriter;
use crate::site::Site;

/// A branch that the engine patches. Drop it before the code is freed or moved.
///
/// Dropping it makes one last write, after which a call that is in flight, or that is made before
/// the next [reclaim](crate::Engine::reclaim), still runs the right method by asking the resolver.
#[must_use = "dropping an attachment detaches the call"]
pub struct Attachment {
    family: Family,
    point: PatchPointRef,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let family = self.family.core();
        let mut shard = family.lock_shard(self.point.shard.number);
        shard.detach(family, self.point.id);
        let writer = shard.code.patch_points.remove(self.point.id);
        // The writer's destructor is the VM's code, so it runs with no lock held.
        drop(shard);
        drop(writer);
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attachment").finish_non_exhaustive()
    }
}

impl Site {
    /// Takes over the direct call or jump at `offset` in `code`, whatever its target was: one from
    /// a [`Sequence`](crate::Sequence), or a `call rel32`, `jmp rel32`, `BL` or `B` that a compiler
    /// emitted.
    ///
    /// Attach before the code can run, then [publish](Code::publish) it. A site can have any number
    /// of attachments, and one that has cases starts linked. On an error nothing has changed.
    pub fn attach(&self, code: &Code, offset: usize) -> Result<Attachment, Error> {
        self.attach_at(&code.place(self.family().engine_core(), offset, BRANCH_BYTES)?)
    }

    /// As [`attach`](Self::attach), for a branch in the VM's own memory, which `writer` writes.
    /// Afterwards use [`Engine::publish`](crate::Engine::publish).
    ///
    /// # Safety
    /// Until the attachment is dropped, the instruction at `branch` stays mapped and readable,
    /// only `writer` changes it, and `writer` makes every store that it is given. No thread runs
    /// the instruction before this returns. If the process forks, the child has its own copy of
    /// the memory, not a shared one.
    pub unsafe fn attach_foreign(
        &self,
        branch: *const u8,
        writer: &CodeWriter,
    ) -> Result<Attachment, Error> {
        // SAFETY: these are the caller's conditions.
        self.attach_at(&unsafe { AttachPlace::foreign(branch, BRANCH_BYTES, writer) })
    }

    fn attach_at(&self, place: &AttachPlace) -> Result<Attachment, Error> {
        let family = self.family().core();
        family.check_resolver()?;
        let mut shard = self.lock_shard();
        let site = self.cell().index();
        let point = family.linker().machine_code()?.attach_call(&mut shard.code, site, place)?;
        shard.relink(family, site, Relink::Start(point.id));
        Ok(Attachment { family: self.family().clone(), point })
    }
}
