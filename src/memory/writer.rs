//! Changing code in the VM's own memory, which the engine cannot write and so asks the VM to.

use std::fmt;
use std::sync::Arc;

use super::scope::WriteScope;
use crate::address::ExecAddr;
use crate::os::store_at_once;
use crate::sync::{self, Clock};

/// The smallest page size of any system. No [`Patch`] of several instructions crosses a multiple of
/// this, so a writer need unprotect only one page for it.
const PAGE_BYTES: u64 = 4096;

/// How the engine writes to code in the VM's own memory. Clones are cheap.
#[derive(Clone)]
pub struct CodeWriter(Arc<WriteFn>);

/// The VM's function. It is boxed inside the `Arc`, so that a writer is one pointer in each patch
/// point.
type WriteFn = Box<dyn Fn(&Patch) + Send + Sync>;

impl CodeWriter {
    /// Makes a writer from a function of the VM's.
    ///
    /// `write` makes the patch's address writable or finds its writable alias, and calls
    /// [`Patch::store`]. The engine flushes afterwards.
    ///
    /// It runs on any thread, under a lock of the engine's, so an engine's writers run one at a
    /// time. It cannot fail, and must not use the engine, fork, or take a lock that is held around
    /// calls into picache. It must leave the code executable throughout if other threads run it. If
    /// it unwinds or skips the store the process aborts, since a removed method might stay
    /// reachable.
    pub fn new(write: impl Fn(&Patch) + Send + Sync + 'static) -> CodeWriter {
        CodeWriter(Arc::new(Box::new(write)))
    }

    /// On a platform with machine code, a writer that changes the protection of pages. Here it fails.
    #[cfg(not(machine_code))]
    pub fn changing_protection() -> Result<CodeWriter, crate::error::Error> {
        Err(crate::error::Error::UnsupportedPlatform)
    }

    /// Has the VM store `bytes` with one instruction, and flushes them.
    ///
    /// # Safety
    /// As many bytes at `address` are mapped and readable, and the code heap's lock is held. They
    /// are four, or lie in one aligned word.
    pub(super) unsafe fn write_at_once(&self, address: ExecAddr, bytes: &[u8], clock: &Clock) {
        let patch = Patch { address, bytes: bytes.into(), is_running: true };
        // SAFETY: the patch covers just those bytes.
        unsafe { self.apply(&patch, clock) };
    }

    /// Has the VM copy `bytes`, which no thread is running, and flushes them. It asks once for each
    /// page.
    ///
    /// # Safety
    /// As many bytes at `address` are mapped and readable, and the code heap's lock is held.
    pub(super) unsafe fn write_bytes(
        &self,
        mut address: ExecAddr,
        mut bytes: &[u8],
        clock: &Clock,
    ) {
        while !bytes.is_empty() {
            let left_in_page = (PAGE_BYTES - address.get() % PAGE_BYTES) as usize;
            let (part, rest) = bytes.split_at(bytes.len().min(left_in_page));
            let patch = Patch { address, bytes: part.into(), is_running: false };
            // SAFETY: the patch covers a part of those bytes.
            unsafe { self.apply(&patch, clock) };
            address = address + part.len() as u64;
            bytes = rest;
        }
    }

    /// Calls the VM's function, checks that it made the store, and flushes the bytes.
    ///
    /// # Safety
    /// The bytes that `patch` changes are mapped and readable.
    unsafe fn apply(&self, patch: &Patch, clock: &Clock) {
        let range = patch.address..patch.address + patch.size() as u64;
        // SAFETY: the range is that of the patch, so is mapped and readable.
        let _flush_on_drop = unsafe { WriteScope::foreign(range, clock) };
        sync::abort_on_panic(|| {
            (self.0)(patch);
            for (offset, &expected) in patch.bytes.iter().enumerate() {
                // SAFETY: the byte is one of the patch's, so is readable.
                let stored = unsafe { patch.address().add(offset).read_volatile() };
                assert!(stored == expected, "picache: a code writer did not make its store");
            }
        });
    }
}

impl fmt::Debug for CodeWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeWriter").finish_non_exhaustive()
    }
}

/// One store that a [`CodeWriter`] must make.
#[derive(Debug)]
pub struct Patch {
    address: ExecAddr,
    /// What the bytes at the address must become.
    bytes: Box<[u8]>,
    /// Whether other threads may be running them, as they may a patch point or a gate. No thread
    /// runs a slot's body while it is written.
    is_running: bool,
}

impl Patch {
    /// The executable address of the bytes to change.
    pub fn address(&self) -> *const u8 {
        self.address.as_ptr()
    }

    /// How many bytes change: four, unless they belong to an inline slot or a watchpoint.
    ///
    /// They never cross a multiple of 4,096, with one exception: a single-threaded engine does not
    /// align its branches, so four bytes of one may lie in two pages.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Makes the store: with one instruction, if other threads could see it.
    ///
    /// # Safety
    /// `writable` is [`address`](Self::address) or an alias of it, and the bytes there are
    /// writable.
    pub unsafe fn store(&self, writable: *mut u8) {
        if self.is_running {
            // SAFETY: the bytes are writable, and an alias is aligned as the code is.
            unsafe { store_at_once(writable, &self.bytes) }
        } else {
            // SAFETY: that many bytes are writable, and no thread is running them.
            unsafe { writable.copy_from(self.bytes.as_ptr(), self.bytes.len()) }
        }
    }
}
