//! The write scope: the only way to change code.

use std::ops::Range;

use crate::address::ExecAddr;
use crate::arch::host::site::TRAP_BYTE;
use crate::os::{CodeMapping, Host, Mapping, Os};
use crate::stubs::plan::Routine;
use crate::sync::Clock;

/// An edit of one range of code. As it ends it flushes the range and tells the clock, so that the
/// next barrier covers the edit (rules `flush-before-patch` and `invalidation-completes`).
pub struct WriteScope<'a> {
    /// `None` for the VM's own memory, which the VM writes.
    mapping: Option<&'a Mapping>,
    range: Range<ExecAddr>,
    clock: &'a Clock,
}

impl<'a> WriteScope<'a> {
    /// # Safety
    /// No other thread reads or writes the range while the scope lasts.
    #[inline]
    pub(super) unsafe fn new(
        mapping: &'a Mapping,
        range: Range<ExecAddr>,
        clock: &'a Clock,
    ) -> Self {
        WriteScope { mapping: Some(mapping), range, clock }
    }

    /// # Safety
    /// The range stays mapped and readable while the scope lasts.
    pub unsafe fn foreign(range: Range<ExecAddr>, clock: &'a Clock) -> WriteScope<'a> {
        WriteScope { mapping: None, range, clock }
    }

    #[inline]
    fn mapping(&self, at: ExecAddr, len: usize) -> &Mapping {
        assert!(self.range.start <= at && at + len as u64 <= self.range.end);
        self.mapping.expect("code memory of ours")
    }

    pub(super) fn write(&mut self, bytes: &[u8]) {
        let at = self.range.start;
        // SAFETY: the bytes are in the range, which is this scope's alone.
        unsafe { self.mapping(at, bytes.len()).write(at, bytes) }
    }

    #[inline]
    pub(super) fn install(
        &mut self,
        at: ExecAddr,
        bytes: &[u8],
        entry: ExecAddr,
        routine: &Routine<'_>,
    ) {
        // SAFETY: as for `write`.
        unsafe { self.mapping(at, bytes.len()).install(at, bytes, entry, routine) }
    }

    #[inline]
    pub(super) fn store_patch(&mut self, word: u32) {
        let at = self.range.start;
        // SAFETY: as for `write`.
        unsafe { self.mapping(at, size_of_val(&word)).store_patch(at, word) }
    }

    pub(super) fn fill_with_traps(&mut self) {
        // SAFETY: as for `write`.
        unsafe { self.mapping(self.range.start, 0).fill(self.range.clone(), TRAP_BYTE) }
    }
}

impl Drop for WriteScope<'_> {
    #[inline]
    fn drop(&mut self) {
        match self.mapping {
            Some(_) if mutant!("patch-not-flushed") && self.range.end - self.range.start == 4 => {}
            Some(mapping) => mapping.flush(self.range.clone()),
            // SAFETY: `foreign` was promised the range.
            None => unsafe { Host::flush(self.range.clone()) },
        }
        if !mutant!("edit-not-noted") {
            self.clock.note_edit();
        }
    }
}
