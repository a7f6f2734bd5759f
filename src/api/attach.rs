//! The fast way in: a call in the VM's own code.

use std::fmt;
use std::sync::Arc;

use crate::arch::Branch;
use crate::arch::host::site::{self, BRANCH_BYTES};
use crate::link::links::Home;
use crate::runtime::engine::Shared;
use crate::runtime::state::State;
use crate::{Code, Error, Site, os, sync};

/// Instructions for a JIT to emit: a branch that can be patched in place, after any padding that
/// this takes. The length varies with the platform and the address.
#[derive(Clone, Debug)]
pub struct Sequence(Vec<u8>);

impl Sequence {
    /// A call, to be emitted at `offset` in a [`Code`], or from any address that is aligned as one.
    pub fn call(offset: usize) -> Sequence {
        Sequence::new(Branch::Call, offset)
    }

    /// As [`call`](Self::call), for a tail call. It goes through a thunk, so costs one more jump.
    pub fn tail_call(offset: usize) -> Sequence {
        Sequence::new(Branch::Jump, offset)
    }

    fn new(branch: Branch, offset: usize) -> Sequence {
        Sequence(site::sequence(branch, offset as u64))
    }

    /// The bytes to emit.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Where in the bytes the branch starts: the place to [attach](Site::attach).
    pub fn branch_offset(&self) -> usize {
        self.0.len() - BRANCH_BYTES
    }
}

/// A branch that the engine patches. Drop it before the code is freed or moved.
///
/// Dropping it makes one last write, after which a call that is in flight, or that is made before
/// the next [reclaim](crate::Engine::reclaim), still runs the right method by asking the resolver.
#[must_use = "dropping an attachment detaches the call"]
pub struct Attachment {
    shared: Arc<Shared>,
    link: u32,
    /// Keeps the writer's destructor, which is the VM's code, from running under our lock.
    _writer: Option<CodeWriter>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.shared.lock().remove_link(self.link);
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attachment").finish_non_exhaustive()
    }
}

/// How the engine writes to code in the VM's own memory. Clones are cheap.
#[derive(Clone)]
pub struct CodeWriter(Arc<WriteFn>);

/// Boxed inside the `Arc` so that a writer is one word in each link.
type WriteFn = Box<dyn Fn(&Patch) + Send + Sync>;

impl CodeWriter {
    /// `write` makes the patch's address writable or finds its writable alias, and calls
    /// [`Patch::store`]. The engine flushes afterwards.
    ///
    /// It runs on any thread, with the engine locked. It cannot fail, must not use the engine or
    /// fork, and must leave the code executable throughout if other threads run it. If it unwinds
    /// or skips the store the process aborts, since a removed method might stay reachable.
    pub fn new(write: impl Fn(&Patch) + Send + Sync + 'static) -> CodeWriter {
        CodeWriter(Arc::new(Box::new(write)))
    }

    /// # Safety
    /// The four bytes at `address` are mapped and readable.
    pub(crate) unsafe fn patch(&self, address: u64, word: u32) {
        sync::abort_on_panic(|| {
            (self.0)(&Patch { address, word });
            // SAFETY: the caller vouches for the bytes.
            let stored = unsafe { (address as *const [u8; 4]).read_volatile() };
            assert!(stored == word.to_ne_bytes(), "picache: a code writer did not make its store");
        });
        // SAFETY: the caller vouches for the range.
        unsafe { os::flush(address, 4) };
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
    address: u64,
    word: u32,
}

impl Patch {
    /// The executable address of the bytes to change.
    pub fn address(&self) -> *const u8 {
        self.address as *const u8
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
        unsafe { os::store_word(writable, self.word) }
    }
}

impl Site {
    /// Takes over the direct call or jump at `offset` in `code`, whatever its target was: one from
    /// a [`Sequence`], or a `call rel32`, `jmp rel32`, `BL` or `B` that a compiler emitted.
    ///
    /// Attach before the code can run, then [publish](Code::publish) it. A site can have any number
    /// of attachments, and one that has cases starts linked. On an error nothing has changed.
    pub fn attach(&self, code: &Code, offset: usize) -> Result<Attachment, Error> {
        if !Arc::ptr_eq(&code.shared, self.family().shared()) {
            return Err(Error::WrongOwner { why: "the code belongs to another engine" });
        }
        let (address, arena) = (code.address(offset, BRANCH_BYTES)?, code.block.arena);
        self.attach_at(address, Home::Arena(arena), |state, bytes| {
            state.space.read(arena, address, bytes);
        })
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
        self.attach_at(branch as u64, Home::Foreign(writer.clone()), |_, bytes| {
            // SAFETY: the caller vouches for the instruction, and our lock keeps patches away.
            unsafe { branch.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
        })
    }

    fn attach_at(
        &self,
        address: u64,
        home: Home,
        read: impl FnOnce(&State, &mut [u8]),
    ) -> Result<Attachment, Error> {
        let shared = Arc::clone(self.family().shared());
        let not_a_call = Error::NotACall { address: address as usize };
        let _writer = match &home {
            Home::Foreign(writer) => Some(writer.clone()),
            Home::Arena(_) => None,
        };
        let mut state = shared.lock();
        state.space.usable()?;
        if address == 0 || !site::is_aligned(address) {
            return Err(not_a_call);
        }
        let mut bytes = [0; BRANCH_BYTES];
        read(&state, &mut bytes);
        let branch = site::decode(&bytes).ok_or(not_a_call)?;
        let link = state.attach(self.index(), address, branch, home, shared.single_threaded)?;
        drop(state);
        Ok(Attachment { shared, link, _writer })
    }
}
