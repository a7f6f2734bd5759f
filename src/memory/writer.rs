//! Patching code in the VM's own memory.

use std::fmt;
use std::sync::Arc;

use super::CodeMemory;
use super::scope::WriteScope;
use crate::address::ExecAddr;
use crate::os::cpu;
use crate::sync;

/// No page is smaller.
const PAGE_BYTES: u64 = 4096;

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
    change: Change,
}

#[derive(Debug)]
enum Change {
    /// Other threads may be running it.
    Word(u32),
    /// Part of a slot's body or of a new gate, which none is.
    Bytes(Box<[u8]>),
}

impl Patch {
    /// The executable address of the bytes to change.
    pub fn address(&self) -> *const u8 {
        self.address.as_ptr()
    }

    /// How many bytes change: four, unless they belong to an inline slot or a watchpoint. Those never cross
    /// a multiple of 4,096.
    pub fn size(&self) -> usize {
        match &self.change {
            Change::Word(word) => size_of_val(word),
            Change::Bytes(bytes) => bytes.len(),
        }
    }

    /// Makes the store: with one instruction, if other threads could see it.
    ///
    /// # Safety
    /// `writable` is [`address`](Self::address) or an alias of it, and the bytes there are writable.
    pub unsafe fn store(&self, writable: *mut u8) {
        // SAFETY: the caller vouches for the place, which is aligned as the code is.
        unsafe {
            match &self.change {
                Change::Word(word) => cpu::store_patch(writable, *word),
                Change::Bytes(bytes) => writable.copy_from(bytes.as_ptr(), bytes.len()),
            }
        }
    }
}

impl CodeMemory {
    /// Has `writer` store `word`. Taking `&mut self` is what keeps writers apart.
    ///
    /// # Safety
    /// The four bytes at `address` are mapped and readable.
    pub unsafe fn patch_foreign(&mut self, writer: &CodeWriter, address: ExecAddr, word: u32) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.ask(writer, &Patch { address, change: Change::Word(word) }, &word.to_ne_bytes())
        }
    }

    /// Stores `word` through `writer`, or with none in an arena.
    ///
    /// # Safety
    /// As for [`patch_foreign`](Self::patch_foreign), and no other thread writes the word.
    pub unsafe fn patch(&mut self, writer: Option<&CodeWriter>, at: ExecAddr, word: u32) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match writer {
                Some(writer) => self.patch_foreign(writer, at, word),
                None => self.arenas.containing(at).expect("a word in our memory").patch(at, word),
            }
        }
    }

    /// As [`write_foreign`](Self::write_foreign), or with no writer in an arena.
    ///
    /// # Safety
    /// The same, and no other thread writes them.
    pub unsafe fn write_idle(&mut self, writer: Option<&CodeWriter>, at: ExecAddr, bytes: &[u8]) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match (writer, self.arenas.containing(at)) {
                (Some(writer), _) => self.write_foreign(writer, at, bytes),
                (None, _) if bytes.is_empty() => {}
                (None, arena) => {
                    self.write_vm_code(arena.expect("bytes in our memory").id(), at, bytes)
                }
            }
        }
    }

    /// Has `writer` copy `bytes`, which no thread is running.
    ///
    /// # Safety
    /// As many at `address` are mapped and readable.
    pub unsafe fn write_foreign(
        &mut self,
        writer: &CodeWriter,
        mut address: ExecAddr,
        mut bytes: &[u8],
    ) {
        while !bytes.is_empty() {
            let part;
            (part, bytes) =
                bytes.split_at(bytes.len().min((PAGE_BYTES - address.get() % PAGE_BYTES) as usize));
            // SAFETY: the caller's promise is the same.
            unsafe {
                self.ask(writer, &Patch { address, change: Change::Bytes(part.into()) }, part)
            };
            address = address + part.len() as u64;
        }
    }

    /// # Safety
    /// The bytes of the patch are mapped and readable.
    unsafe fn ask(&mut self, writer: &CodeWriter, patch: &Patch, expected: &[u8]) {
        let range = patch.address..patch.address + expected.len() as u64;
        // SAFETY: the caller vouches for the bytes.
        let _scope = unsafe { WriteScope::foreign(range, &self.garbage.clock) };
        sync::abort_on_panic(|| {
            (writer.0)(patch);
            // SAFETY: as above.
            let stored = |index| unsafe { patch.address.as_ptr().add(index).read_volatile() };
            let is_made = (0..expected.len()).map(stored).eq(expected.iter().copied());
            assert!(is_made, "picache: a code writer did not make its store");
        });
    }
}
