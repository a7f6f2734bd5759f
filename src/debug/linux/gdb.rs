//! GDB's JIT interface: a list of object files in memory, and a function that it has a breakpoint
//! in.
//!
//! GDB reads one such list in each program or library, so a VM that is linked with us shares ours,
//! and we cannot take its lock. Our entries therefore lie between two that never leave. The VM
//! changes only their outer pointers, and we change only the inner ones.
//!
//! ```text
//! descriptor ──▶ the VM's ⇄ first ⇄ ours ⇄ last ⇄ the VM's
//! ```

use std::collections::BTreeMap;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, OnceLock};

use super::elf;
use crate::debug::lock_registries;
use crate::debug::tools::Tool;

/// The actions that GDB can be told of: an entry has joined the list, or has left it.
const REGISTER: u32 = 1;
const UNREGISTER: u32 = 2;

/// GDB's `struct jit_descriptor`: the head of the list, and the latest change to it.
#[repr(C)]
struct JitDescriptor {
    version: u32,
    action: AtomicU32,
    /// The entry that `action` is about.
    relevant: AtomicPtr<JitCodeEntry>,
    first: AtomicPtr<JitCodeEntry>,
}

/// GDB's `struct jit_code_entry`: a node of the list, which points to one object file.
#[repr(C)]
struct JitCodeEntry {
    next: AtomicPtr<JitCodeEntry>,
    previous: AtomicPtr<JitCodeEntry>,
    object_address: u64,
    object_len: u64,
}

/// An entry, and the object file that it points to.
struct OwnedEntry {
    /// The list points to the entry too. Moving a `Box` would invalidate those pointers, and moving
    /// an `Arc` does not.
    entry: Arc<JitCodeEntry>,
    _object: Vec<u8>,
}

unsafe extern "C" {
    safe static __jit_debug_descriptor: JitDescriptor;
    safe fn __jit_debug_register_code();
}

/// Defines both symbols weakly, so that a VM's own take their place. They are inside a function so
/// that link-time optimisation drops them with it.
#[inline(never)]
#[allow(named_asm_labels, reason = "the function is emitted once")]
fn define_symbols() {
    // SAFETY: the assembly only fills other sections, and adds no instruction to this function.
    #[cfg(not(feature = "vm-gdb-symbols"))]
    unsafe {
        std::arch::asm!(
            ".pushsection .data.picache_gdb, \"aw\", %progbits",
            ".balign 8",
            ".weak __jit_debug_descriptor",
            ".type __jit_debug_descriptor, %object",
            ".size __jit_debug_descriptor, 24",
            "__jit_debug_descriptor: .quad 1, 0, 0",
            ".popsection",
            ".pushsection .text.picache_gdb, \"ax\", %progbits",
            ".balign 4",
            ".weak __jit_debug_register_code",
            ".type __jit_debug_register_code, %function",
            "__jit_debug_register_code: .long {landing_pad}",
            "ret",
            ".size __jit_debug_register_code, . - __jit_debug_register_code",
            ".popsection",
            landing_pad = const u32::from_le_bytes(crate::arch::host::site::LANDING_PAD),
        );
    }
}

impl OwnedEntry {
    fn new(object: Vec<u8>) -> OwnedEntry {
        let entry = Arc::new(JitCodeEntry {
            next: AtomicPtr::new(null_mut()),
            previous: AtomicPtr::new(null_mut()),
            object_address: object.as_ptr() as u64,
            object_len: object.len() as u64,
        });
        OwnedEntry { entry, _object: object }
    }
}

impl JitCodeEntry {
    fn address(&self) -> *mut JitCodeEntry {
        ptr::from_ref(self).cast_mut()
    }

    /// Puts the entry in the list, and tells GDB. `pointer` is what will lead to it: the `next` of
    /// `previous`, or the list's head if `previous` is null.
    ///
    /// # Safety
    /// Nothing else changes `pointer`, or the entry that it leads to, meanwhile.
    unsafe fn insert(&self, previous: *mut JitCodeEntry, pointer: &AtomicPtr<JitCodeEntry>) {
        let next = pointer.load(Relaxed);
        self.next.store(next, Relaxed);
        self.previous.store(previous, Relaxed);
        if !next.is_null() {
            // SAFETY: an entry lasts as long as it is in the list.
            unsafe { &(*next).previous }.store(self.address(), Relaxed);
        }
        // A debugger may attach at any instruction, so the entry is complete before the list has
        // it.
        pointer.store(self.address(), SeqCst);
        self.announce(REGISTER);
    }

    /// Tells GDB what has happened to this entry, by calling the function that it has a breakpoint
    /// in.
    fn announce(&self, action: u32) {
        __jit_debug_descriptor.relevant.store(self.address(), SeqCst);
        __jit_debug_descriptor.action.store(action, SeqCst);
        __jit_debug_register_code();
    }
}

/// An entry that is in the list until it is dropped.
struct ListedEntry(OwnedEntry);

impl Drop for ListedEntry {
    fn drop(&mut self) {
        let _registries = lock_registries();
        let entry = &self.0.entry;
        let previous = entry.previous.load(Relaxed);
        let next = entry.next.load(Relaxed);
        // SAFETY: both neighbours are ours, and leave the list only under the lock.
        unsafe {
            (*previous).next.store(next, SeqCst);
            (*next).previous.store(previous, Relaxed);
        }
        entry.announce(UNREGISTER);
    }
}

/// One engine's entries in GDB's list.
pub struct Gdb {
    /// The first of the two fixed entries. New entries go just after it.
    first: &'static JitCodeEntry,
    /// An entry for each routine, by the address of its code.
    listed: BTreeMap<u64, ListedEntry>,
}

impl Gdb {
    /// Joins GDB's list. The first call in the process adds the two fixed entries.
    pub fn open() -> Gdb {
        /// The two fixed entries. Each is put at the head of the list, so the last comes first
        /// here.
        static ENDS: OnceLock<[OwnedEntry; 2]> = OnceLock::new();
        define_symbols();
        let _registries = lock_registries();
        let [_last, first] = ENDS.get_or_init(|| {
            let ends = [OwnedEntry::new(elf::empty()), OwnedEntry::new(elf::empty())];
            for end in &ends {
                // SAFETY: the VM has promised not to edit the list while it builds the engine.
                unsafe { end.entry.insert(null_mut(), &__jit_debug_descriptor.first) };
            }
            ends
        });
        Gdb { first: &first.entry, listed: BTreeMap::new() }
    }
}

impl Tool for Gdb {
    fn add(&mut self, start: u64, code: &[u8], name: &str) {
        self.remove(start);
        let owned = OwnedEntry::new(elf::describing(start..start + code.len() as u64, name));
        let _registries = lock_registries();
        // SAFETY: the place is between our two ends, and we hold the lock.
        unsafe { owned.entry.insert(self.first.address(), &self.first.next) };
        self.listed.insert(start, ListedEntry(owned));
    }

    fn remove(&mut self, start: u64) {
        self.listed.remove(&start);
    }
}
