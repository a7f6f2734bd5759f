//! Code memory for the VM's own use.

use std::fmt;
use std::sync::Arc;

use super::inline_slot::detach_slot;
use crate::address::{CodePtr, ExecAddr};
use crate::engine::{Engine, EngineCore};
use crate::error::Error;
use crate::link::{AttachPlace, Attached, MachineCode, PatchPointRef};
use crate::memory::{Block, GRANULE, MAX_CODE_BYTES, Spacing};

/// A block of executable memory for the VM's own code, within branch range of the engine's stubs.
///
/// A monomorphic site whose callee is the block's [`start`](Self::start) puts its guard just in
/// front and falls through, with no jump. So give each method a block, with its entry first.
///
/// Dropping it detaches the calls and gates in it. The memory is reused after the next
/// [epoch](Engine::epoch) is reclaimed; invalidate it as a [target](crate::Scope::target) first.
pub struct Code {
    engine: Arc<EngineCore>,
    block: Block,
    len: usize,
}

impl Engine {
    /// A block of `len` bytes, up to 64 MiB, aligned to 32 and full of traps.
    pub fn allocate(&self, len: usize) -> Result<Code, Error> {
        self.allocate_with(len, Spacing::ROOMY)
    }

    /// As [`allocate`](Self::allocate), but aligned to 16 and with half the room for a guard, so
    /// that thousands of small methods take fewer cache lines. On x86-64 the guard for a 32-bit key
    /// with no immediates fits. One that does not costs a jump.
    pub fn allocate_packed(&self, len: usize) -> Result<Code, Error> {
        self.allocate_with(len, Spacing::PACKED)
    }

    fn allocate_with(&self, len: usize, spacing: Spacing) -> Result<Code, Error> {
        let bytes = len as u64;
        Error::check_range("the length of a block of code", bytes, 1..=MAX_CODE_BYTES)?;
        let block = self.core.machine_code()?.allocate(bytes, spacing)?;
        Ok(Code { engine: Arc::clone(&self.core), block, len })
    }

    /// Does for code in the VM's own memory what [`Code::publish`] does: flushes it, and waits
    /// until every thread would fetch it afresh.
    ///
    /// # Safety
    /// The `len` bytes at `code` are mapped and readable.
    pub unsafe fn publish(&self, code: *const u8, len: usize) -> Result<(), Error> {
        let start = ExecAddr::new(code as u64);
        // SAFETY: the caller vouches for the range.
        unsafe { self.core.machine_code()?.flush_foreign(start..start + len as u64) }?;
        self.core.shared.settle_all()
    }
}

impl Code {
    /// The instruction to start with wherever code is reached indirectly: `BTI c`, or `ENDBR64`.
    /// Any callee may be, since misses, veneers and megamorphic stubs jump through a register.
    pub fn landing_pad() -> &'static [u8] {
        &crate::arch::host::site::LANDING_PAD
    }

    /// The address of the block's first byte. It is readable and executable, and not writable.
    pub fn start(&self) -> CodePtr {
        CodePtr(self.block.start.get())
    }

    /// The address of the byte at `offset`, unless that is past the block's end.
    pub fn at(&self, offset: usize) -> Result<CodePtr, Error> {
        Ok(CodePtr(self.address(offset, 1)?.get()))
    }

    /// Whether `address`, a program counter say, is in the block.
    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.start().addr()) < self.len
    }

    /// Copies `bytes` to `offset`, unless they would leave the block or cover what is attached.
    /// No thread may be running the bytes that they replace.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let address = self.address(offset, bytes.len())?;
        // SAFETY: the bytes are in our block.
        unsafe { self.engine.machine_code()?.write(address, bytes) }
    }

    /// Makes all that has been written and attached safe to run on any thread, and returns
    /// [`start`](Self::start). Call it before a pointer to the code is used or shared.
    ///
    /// One barrier covers every block, so after writing many, only the first call waits.
    pub fn publish(&self) -> Result<CodePtr, Error> {
        self.engine.shared.settle_all()?;
        Ok(self.start())
    }

    /// Splits the block in two, and returns the bytes from `offset` on as a block of their own, which
    /// can be dropped separately. No byte moves, so this is safe while the code runs.
    ///
    /// `offset` is inside the block, and is a multiple of 16 other than zero. The new block has no
    /// room for a guard in front of it.
    pub fn split_off(&mut self, offset: usize) -> Result<Code, Error> {
        let allowed = GRANULE..=self.len as u64 - 1;
        Error::check_range("the offset at which a block is split", offset as u64, allowed)?;
        Error::check_range("that offset's remainder by 16", offset as u64 % GRANULE, 0..=0)?;
        let block = self.block.split_off(offset as u32);
        let len = std::mem::replace(&mut self.len, offset) - offset;
        Ok(Code { engine: Arc::clone(&self.engine), block, len })
    }

    /// As dropping the block, but its memory is free at once. It is for a VM that has kept the block
    /// through a grace period, so that frames in it could go on calling at full speed.
    ///
    /// # Safety
    /// No thread is in the block or will enter it: each way in was cut before some
    /// [epoch](Engine::epoch) whose grace period is over. The block has had no inline slot.
    pub unsafe fn free_now(mut self) {
        self.detach_all();
        // SAFETY: the block is ours, and the caller vouches that no thread can run it.
        unsafe { self.machine_code().free_block(self.block) };
        // This leaves the destructor nothing to free.
        self.block.len = 0;
    }

    fn machine_code(&self) -> &MachineCode {
        self.engine.machine_code().expect("an engine that gave out a block")
    }

    /// Detaches the calls, the slots and the watchpoints in the block.
    fn detach_all(&self) {
        let code = self.machine_code();
        for attached in code.attached_in(self.block.range()) {
            match attached {
                Attached::Call { point, branch_end } => {
                    detach_call(&self.engine, point, branch_end)
                }
                Attached::Slot(slot) => {
                    let family = self.engine.lock_families().find_with(slot.shard);
                    if let Some(family) = family {
                        detach_slot(&family, slot);
                    }
                }
                Attached::Watchpoint { at, serial } => code.detach_watchpoint(at, serial),
            }
        }
    }

    /// The `len` bytes at `offset`, as a place to attach something of `engine`'s.
    pub(crate) fn place(
        &self,
        engine: &Arc<EngineCore>,
        offset: usize,
        len: usize,
    ) -> Result<AttachPlace, Error> {
        if !Arc::ptr_eq(&self.engine, engine) {
            return Err(Error::WrongOwner { why: "the code belongs to another engine" });
        }
        Ok(AttachPlace::in_block(self.block, self.address(offset, len)?, len))
    }

    /// The address of `len` bytes at `offset`, if they are in the block.
    fn address(&self, offset: usize, len: usize) -> Result<ExecAddr, Error> {
        let end = offset.saturating_add(len) as u64;
        Error::check_range("the end of a range in a block of code", end, 0..=self.len as u64)?;
        Ok(self.block.start + offset as u64)
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if self.block.len > 0 {
            self.detach_all();
            self.machine_code().retire_block(self.block);
        }
    }
}

/// Detaches the call that ends at `branch_end`. Another thread may have dropped its attachment
/// meanwhile, and even its family, so `point` may name some other call by now.
fn detach_call(engine: &EngineCore, point: PatchPointRef, branch_end: ExecAddr) {
    let Some(family) = engine.lock_families().find_with(point.shard) else { return };
    let mut shard = family.lock_shard(point.shard.number);
    if shard
        .code
        .patch_points
        .get(point.id)
        .is_some_and(|found| found.branch_end() == Some(branch_end))
    {
        shard.detach(&family, point.id);
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Code").field("start", &self.start()).field("len", &self.len).finish()
    }
}
