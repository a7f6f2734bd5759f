//! The fast way in: a call in the VM's own code.

use std::fmt;

use super::attach::Home;
use super::code::Code;
use crate::address::ExecAddr;
use crate::arch::Branch;
use crate::arch::host::site::{self, BRANCH_BYTES};
use crate::error::Error;
use crate::family::Family;
use crate::link::{PatchPointRef, check_slot_len};
use crate::memory::CodeWriter;
use crate::site::Site;

/// Instructions for a JIT to emit: a branch that can be patched in place, after any padding that
/// this takes. The length varies with the platform and the address, and on an ISA with no backend
/// there are no instructions.
#[derive(Clone, Debug)]
pub struct Sequence {
    bytes: Vec<u8>,
    branch_offset: usize,
}

impl Sequence {
    /// A call, to be emitted at `offset` in a [`Code`], or from any address that is aligned as one.
    pub fn call(offset: usize) -> Sequence {
        Sequence::new(&[], Branch::Call, offset)
    }

    /// As [`call`](Self::call), for a tail call. It goes through a thunk, so costs one more jump
    /// than [`tail_call_for`](Self::tail_call_for).
    pub fn tail_call(offset: usize) -> Sequence {
        Sequence::new(&[], Branch::Jump, offset)
    }

    /// A tail call that is patched in place, for a site of `family`. Its jump follows an instruction
    /// that writes one of the family's scratch registers. The branch is the two together: attach at
    /// the first, and never jump past it.
    pub fn tail_call_for(family: &Family, offset: usize) -> Sequence {
        Sequence::new(&family.core().origin_load(), Branch::Jump, offset)
    }

    /// A gate, for a [watchpoint](crate::Watch::attach): a jump that is aligned to be opened and closed.
    pub fn gate(offset: usize) -> Sequence {
        let bytes = site::gate(offset as u64);
        Sequence { branch_offset: bytes.len() - BRANCH_BYTES, bytes }
    }

    /// An [inline slot](Site::attach_slot) of `len` bytes, as [`Family::slot_len`] gives them: a gate,
    /// and then traps. The slot runs from the branch to the end of the bytes.
    pub fn slot(offset: usize, len: usize) -> Result<Sequence, Error> {
        check_slot_len(len as u64)?;
        let mut sequence = Sequence::gate(offset);
        sequence.bytes.resize(sequence.branch_offset + len, site::TRAP_BYTE);
        Ok(sequence)
    }

    fn new(lead: &[u8], branch: Branch, offset: usize) -> Sequence {
        let bytes = site::sequence(lead, branch, offset as u64);
        Sequence { branch_offset: bytes.len() - BRANCH_BYTES - lead.len(), bytes }
    }

    /// The bytes to emit.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where in the bytes the branch starts: the place to [attach](Site::attach).
    pub fn branch_offset(&self) -> usize {
        self.branch_offset
    }
}

/// A branch that the engine patches. Drop it before the code is freed or moved.
///
/// Dropping it makes one last write, after which a call that is in flight, or that is made before
/// the next [reclaim](crate::Engine::reclaim), still runs the right method by asking the resolver.
#[must_use = "dropping an attachment detaches the call"]
pub struct Attachment {
    family: Family,
    link: PatchPointRef,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.family.core().drop_link(self.family.engine_core(), self.link);
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attachment").finish_non_exhaustive()
    }
}

impl Site {
    /// Takes over the direct call or jump at `offset` in `code`, whatever its target was: one from
    /// a [`Sequence`], or a `call rel32`, `jmp rel32`, `BL` or `B` that a compiler emitted.
    ///
    /// Attach before the code can run, then [publish](Code::publish) it. A site can have any number
    /// of attachments, and one that has cases starts linked. On an error nothing has changed.
    pub fn attach(&self, code: &Code, offset: usize) -> Result<Attachment, Error> {
        code.check_engine(self.family().engine_core())?;
        let address = code.address(offset, BRANCH_BYTES)?;
        // SAFETY: the address is in the block.
        unsafe { self.attach_at(address, &Home::Block(code.block)) }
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
        // SAFETY: the caller's promise is the same.
        unsafe { self.attach_at(ExecAddr::new(branch as u64), &Home::Foreign(writer.clone())) }
    }

    /// # Safety
    /// The branch starts in the block, or else is as `attach_foreign` requires.
    unsafe fn attach_at(&self, address: ExecAddr, home: &Home) -> Result<Attachment, Error> {
        let family = self.family();
        // SAFETY: the caller's promise is the same.
        let link =
            unsafe { family.core().attach(family.engine_core(), self.cell(), address, home) }?;
        Ok(Attachment { family: family.clone(), link })
    }
}
