//! Patching code in the VM's own memory.

use std::fmt;
use std::sync::Arc;

use super::{CodeMemory, WriteScope};
use crate::os::{Host, Os};
use crate::sync;
use crate::types::address::{ExecAddr, WritableAddr};

/// How the engine writes to code in the VM's own memory. Clones are cheap.
#[derive(Clone)]
pub struct CodeWriter(Arc<WriteFn>);

/// Boxed inside the `Arc` so that a writer is one word in each link.
type WriteFn = Box<dyn Fn(&Patch) + Send + Sync>;

impl CodeWriter {
    /// `write` makes the patch's address writable or finds its writable alias, and calls
    /// [`Patch::store`]. The engine flushes afterwards.
    ///
    /// It runs on any thread, under a lock of the engine's, so an engine's writers run one at a
    /// time. It cannot fail, and must not use the engine, fork, or take a lock that is held around
    /// calls into picache. It must leave the code executable throughout if other threads run it. If it unwinds
    /// or skips the store the process aborts, since a removed method might stay reachable.
    pub fn new(write: impl Fn(&Patch) + Send + Sync + 'static) -> CodeWriter {
        CodeWriter(Arc::new(Box::new(write)))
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
    word: u32,
}

impl Patch {
    /// The executable address of the bytes to change.
    pub fn address(&self) -> *const u8 {
        self.address.as_ptr()
    }

    /// How many bytes change.
    pub fn size(&self) -> usize {
        size_of_val(&self.word)
    }

    /// Makes the store, with one instruction.
    ///
    /// # Safety
    /// `writable` is [`address`](Self::address) or an alias of it, and the bytes there are writable.
    pub unsafe fn store(&self, writable: *mut u8) {
        // SAFETY: the caller vouches for the place, which is aligned as the branch is.
        unsafe { Host::store_word(WritableAddr::new(writable), self.word) }
    }
}

impl CodeMemory {
    /// Has `writer` store `word`. Taking `&mut self` is what keeps writers apart.
    ///
    /// # Safety
    /// The four bytes at `address` are mapped and readable.
    pub unsafe fn patch_foreign(&mut self, writer: &CodeWriter, address: ExecAddr, word: u32) {
        // SAFETY: the caller vouches for the bytes.
        let _scope = unsafe { WriteScope::foreign(address..address + 4, &self.garbage.clock) };
        sync::abort_on_panic(|| {
            (writer.0)(&Patch { address, word });
            // SAFETY: as above.
            let stored = unsafe { address.as_ptr().cast::<[u8; 4]>().read_volatile() };
            assert!(stored == word.to_ne_bytes(), "picache: a code writer did not make its store");
        });
    }
}
