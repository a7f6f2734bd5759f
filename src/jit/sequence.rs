//! The instructions that a JIT emits where it will attach something.

use crate::arch::Branch;
use crate::arch::host::site;
use crate::arch::host::site::BRANCH_BYTES;
use crate::error::Error;
use crate::family::Family;
use crate::link::check_slot_len;

/// Instructions for a JIT to emit: a branch that can be patched in place, after any padding that
/// this takes. The length varies with the platform and the address, and on an ISA with no backend
/// there are no instructions.
#[derive(Clone, Debug)]
pub struct Sequence {
    bytes: Vec<u8>,
    branch_offset: usize,
}

impl Sequence {
    /// A call, to be emitted at `offset` in a [`Code`](crate::Code), or from any address that is
    /// aligned as one.
    pub fn call(offset: usize) -> Sequence {
        Sequence::new(&[], Branch::Call, offset)
    }

    /// As [`call`](Self::call), for a tail call through a site of `family`. Its jump follows an
    /// instruction that writes one of the family's scratch registers. The branch is the two
    /// together: attach at the first, and never jump past it.
    pub fn tail_call_for(family: &Family, offset: usize) -> Sequence {
        Sequence::new(&family.core().code().origin_load(), Branch::Jump, offset)
    }

    /// A gate, for a [watchpoint](crate::Watch::attach): a jump that is aligned to be opened and
    /// closed.
    pub fn gate(offset: usize) -> Sequence {
        let bytes = site::gate(offset as u64);
        Sequence { branch_offset: bytes.len() - BRANCH_BYTES, bytes }
    }

    /// An [inline slot](crate::InlineSlot) of `len` bytes, as
    /// [`Site::slot_len`](crate::Site::slot_len) gives them: a gate, and then traps. The slot runs
    /// from the branch to the end of the bytes.
    ///
    /// On x86-64 any padding puts the gate's five bytes in one aligned word. A slot that is aligned
    /// only as [`gate`](Self::gate) aligns it needs five bytes more.
    pub fn slot(offset: usize, len: usize) -> Result<Sequence, Error> {
        check_slot_len(len as u64)?;
        let mut bytes = site::slot_gate(offset as u64);
        let branch_offset = bytes.len() - BRANCH_BYTES;
        bytes.resize(branch_offset + len, site::TRAP_BYTE);
        Ok(Sequence { bytes, branch_offset })
    }

    /// A branch that comes straight after the instructions in `before`, which count as part of it.
    fn new(before: &[u8], branch: Branch, offset: usize) -> Sequence {
        let bytes = site::sequence(before, branch, offset as u64);
        Sequence { branch_offset: bytes.len() - BRANCH_BYTES - before.len(), bytes }
    }

    /// The bytes to emit.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where in the bytes the branch starts: the place to [attach](crate::Site::attach).
    pub fn branch_offset(&self) -> usize {
        self.branch_offset
    }
}
