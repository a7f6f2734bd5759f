//! A place in the VM's code that it hands over to be patched, and the checks of what is there.
//!
//! This is the only file that reads the VM's own memory in order to attach something. A value of
//! either type here is the proof that the engine may write those bytes.

use std::ops::Range;

use super::code_heap::CodeHeap;
use super::family_code::FamilyCode;
use super::patch_points::PatchPointKind;
use crate::address::ExecAddr;
use crate::arch::Branch;
use crate::arch::host::site;
use crate::arch::host::site::BRANCH_BYTES;
use crate::memory::{Block, CodeWriter};

/// The bytes of a call, an inline slot or a watchpoint that is about to be attached.
pub struct AttachPlace {
    range: Range<ExecAddr>,
    memory: Owner,
}

/// Whose memory some code of the VM's is in.
enum Owner {
    /// A block of the engine's code memory. Dropping the block detaches all that is in it.
    Engine(Block),
    /// The VM's own memory, which only the VM knows how to write.
    Vm(CodeWriter),
}

impl AttachPlace {
    /// The `len` bytes at `start`, in a block that the VM holds.
    pub fn in_block(block: Block, start: ExecAddr, len: usize) -> AttachPlace {
        let range = start..start + len as u64;
        assert!(block.start <= range.start && range.end <= block.range().end);
        AttachPlace { range, memory: Owner::Engine(block) }
    }

    /// The `len` bytes at `start`, in the VM's own memory.
    ///
    /// # Safety
    /// The bytes are as `Site::attach_foreign` requires of a branch, until what is attached there
    /// is dropped. If they start a tail call, so is the rest of it. If they are a slot whose
    /// fallback comes next, that instruction is readable.
    pub unsafe fn foreign(start: *const u8, len: usize, writer: &CodeWriter) -> AttachPlace {
        let start = start as u64;
        // A length that is far too great is refused later, and must not overflow first.
        let range = ExecAddr::new(start)..ExecAddr::new(start.saturating_add(len as u64));
        AttachPlace { range, memory: Owner::Vm(writer.clone()) }
    }

    pub fn range(&self) -> Range<ExecAddr> {
        self.range.clone()
    }

    /// The VM's way to write the bytes. `None` if they are in the engine's memory.
    pub(super) fn writer(&self) -> Option<&CodeWriter> {
        match &self.memory {
            Owner::Engine(_) => None,
            Owner::Vm(writer) => Some(writer),
        }
    }

    /// The direct call or jump that starts here, or the tail call of `family` that does. It takes
    /// the locked heap, since that keeps writers from patching what it reads.
    pub(super) fn decode_branch(
        &self,
        heap: &CodeHeap,
        family: &FamilyCode,
    ) -> Option<VmBranch<'_>> {
        let start = self.range.start;
        // SAFETY: the place starts with an instruction.
        let first = unsafe { self.read_instruction(heap, start) }?;
        if let Some(instruction) = site::decode(&first) {
            return Some(VmBranch { place: self, instruction, end: start + BRANCH_BYTES as u64 });
        }

        // Otherwise it can only be the load of an origin, and then a jump. Each read goes only as
        // far as the bytes before it show the instructions to go.
        let expected = family.origin_load();
        let mut found = vec![0; expected.len()];
        // SAFETY: the bytes so far are those of the load.
        let is_load = expected.starts_with(&first)
            && unsafe { self.read(heap, start, &mut found) }
            && found == expected;
        if !is_load {
            return None;
        }
        let jump = start + expected.len() as u64;
        // SAFETY: this is the rest of a tail call.
        let instruction = site::decode(&unsafe { self.read_instruction(heap, jump) }?)?;
        let end = jump + BRANCH_BYTES as u64;
        (instruction == Branch::Jump).then_some(VmBranch { place: self, instruction, end })
    }

    /// Whether the place starts with a direct jump, as a gate must.
    pub(super) fn starts_with_jump(&self, heap: &CodeHeap) -> bool {
        // SAFETY: the place starts with an instruction.
        let first = unsafe { self.read_instruction(heap, self.range.start) };
        first.and_then(|bytes| site::decode(&bytes)) == Some(Branch::Jump)
    }

    /// Whether a direct call comes next. It is for a slot whose fallback is there.
    pub(super) fn is_followed_by_call(&self, heap: &CodeHeap) -> bool {
        // SAFETY: the instruction at a slot's fallback is readable.
        let next = unsafe { self.read_instruction(heap, self.range.end) };
        next.and_then(|bytes| site::decode(&bytes)) == Some(Branch::Call)
    }

    /// As many bytes at `at` as a branch has. `None` if no instruction can be there.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_instruction(&self, heap: &CodeHeap, at: ExecAddr) -> Option<[u8; BRANCH_BYTES]> {
        if at.get() == 0 || !site::is_aligned(at.get()) {
            return None;
        }
        let mut bytes = [0; BRANCH_BYTES];
        // SAFETY: the caller vouches for these bytes.
        unsafe { self.read(heap, at, &mut bytes) }.then_some(bytes)
    }

    /// Fills `bytes` from `at`. Returns false if they go past the end of the block.
    ///
    /// # Safety
    /// If the place is in the VM's own memory, the bytes are among those that it vouched for.
    unsafe fn read(&self, heap: &CodeHeap, at: ExecAddr, bytes: &mut [u8]) -> bool {
        match &self.memory {
            Owner::Engine(block) if at + bytes.len() as u64 > block.range().end => return false,
            Owner::Engine(block) => heap.memory.arenas().get(block.arena).read(at, bytes),
            // SAFETY: the bytes are readable, and no writer runs while the heap is locked.
            Owner::Vm(_) => unsafe {
                bytes.as_mut_ptr().copy_from_nonoverlapping(at.as_ptr(), bytes.len())
            },
        }
        true
    }
}

/// A direct call or jump that has been found at an [`AttachPlace`].
pub struct VmBranch<'a> {
    place: &'a AttachPlace,
    instruction: Branch,
    end: ExecAddr,
}

impl VmBranch<'_> {
    pub fn instruction(&self) -> Branch {
        self.instruction
    }

    pub fn end(&self) -> ExecAddr {
        self.end
    }

    /// Its bytes, with those of the load that starts a tail call.
    pub fn range(&self) -> Range<ExecAddr> {
        self.place.range.start..self.end
    }

    pub fn writer(&self) -> Option<&CodeWriter> {
        self.place.writer()
    }

    /// The kind of patch point that the branch itself could be. A bare jump can be none, since it
    /// leaves nothing by which a miss could find its site.
    pub fn kind_in_place(&self) -> Option<PatchPointKind> {
        let has_origin_load = self.end - self.place.range.start > BRANCH_BYTES as u64;
        match self.instruction {
            Branch::Call => Some(PatchPointKind::Call),
            Branch::Jump if has_origin_load => Some(PatchPointKind::TailCall),
            Branch::Jump => None,
        }
    }
}
