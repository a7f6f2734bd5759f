//! The write scope: the only way to change code.

use std::ops::Range;

use super::arena::Arena;
use crate::address::ExecAddr;
use crate::arch::host::site::TRAP_BYTE;
use crate::os::{CodeMapping, Host, Mapping, Os};
use crate::stubs::plan::Routine;
use crate::stubs::slot::OpenedSlot;
use crate::sync::Clock;

/// An edit of one range of code. When the scope is dropped it flushes the range and tells the
/// clock, so that the next barrier covers the edit (rules `flush-before-patch` and
/// `invalidation-completes`).
///
/// Making a scope is the unsafe step. Its methods are safe, and panic for bytes outside its range.
pub struct WriteScope<'a> {
    /// The mapping that has the range, or `None` for the VM's own memory.
    mapping: Option<&'a Mapping>,
    range: Range<ExecAddr>,
    clock: &'a Clock,
}

impl<'a> WriteScope<'a> {
    /// Begins an edit of `range`, which is in resident or newly prepared pages of `arena`.
    ///
    /// # Safety
    /// No other thread reads or writes the range while the scope exists. If the only edit is a
    /// patch or a gate, other threads may be running it.
    #[inline]
    pub unsafe fn new(arena: &'a Arena, range: Range<ExecAddr>) -> WriteScope<'a> {
        WriteScope { mapping: Some(&arena.mapping), range, clock: &arena.garbage.clock }
    }

    /// Begins an edit of the VM's own memory. The VM does the writing, and the scope only flushes.
    ///
    /// # Safety
    /// The range stays mapped and readable while the scope exists.
    pub unsafe fn foreign(range: Range<ExecAddr>, clock: &'a Clock) -> WriteScope<'a> {
        WriteScope { mapping: None, range, clock }
    }

    /// The mapping through which to write `len` bytes at `at`. Panics unless they are in the range.
    #[inline]
    fn mapping_for(&self, at: ExecAddr, len: usize) -> &Mapping {
        assert!(self.range.start <= at && at + len as u64 <= self.range.end);
        self.mapping.expect("code memory of ours")
    }

    /// Writes code of the VM's at the start of the range.
    pub(super) fn write(&mut self, bytes: &[u8]) {
        let at = self.range.start;
        // SAFETY: the bytes are in the range, which is this scope's alone.
        unsafe { self.mapping_for(at, bytes.len()).write(at, bytes) }
    }

    /// Writes the `bytes` of a generated routine at `at`. Its `entry` and its description as a
    /// `routine` are only passed on for the loom model, which cannot run bytes.
    #[inline]
    pub fn install(&mut self, at: ExecAddr, bytes: &[u8], entry: ExecAddr, routine: &Routine<'_>) {
        // SAFETY: the bytes are in the range, which is this scope's alone.
        unsafe { self.mapping_for(at, bytes.len()).install(at, bytes, entry, routine) }
    }

    /// Stores a patch at the start of the range, with one instruction.
    #[inline]
    pub(super) fn store_patch(&mut self, patch: u32) {
        let at = self.range.start;
        // SAFETY: the bytes are in the range, which no other thread writes.
        unsafe { self.mapping_for(at, size_of_val(&patch)).store_patch(at, patch) }
    }

    /// Stores the bytes of a gate at the start of the range, with one instruction.
    pub(super) fn store_gate(&mut self, bytes: &[u8], opened: Option<OpenedSlot<'_>>) {
        let at = self.range.start;
        // SAFETY: the bytes are in the range, which no other thread writes.
        unsafe { self.mapping_for(at, bytes.len()).store_gate(at, bytes, opened) }
    }

    /// Fills the whole range with traps.
    pub(super) fn fill_with_traps(&mut self) {
        // SAFETY: the range is this scope's alone.
        unsafe { self.mapping_for(self.range.start, 0).fill(self.range.clone(), TRAP_BYTE) }
    }
}

impl Drop for WriteScope<'_> {
    #[inline]
    fn drop(&mut self) {
        mutant!("patch-not-flushed", {
            if self.range.end - self.range.start == 4 {
                self.clock.note_edit();
                return;
            }
        });
        match self.mapping {
            Some(mapping) => mapping.flush(self.range.clone()),
            // SAFETY: whoever called `foreign` promised that the range is still mapped and
            // readable.
            None => unsafe { Host::flush(self.range.clone()) },
        }
        safeguard!("edit-not-noted", self.clock.note_edit());
    }
}
