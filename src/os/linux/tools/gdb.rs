//! GDB's JIT interface: a list of object files in memory, and a function that it has a breakpoint in.
//!
//! GDB reads one such list in each program or library, so a VM that is linked with us shares ours, and
//! we cannot take its lock. Our entries therefore lie between two that never leave. The VM changes only
//! their outer pointers, and we change only the inner ones.
//!
//! ```text
//! descriptor ──▶ the VM's ⇄ first ⇄ ours ⇄ last ⇄ the VM's
//! ```

use std::collections::BTreeMap;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, OnceLock};

use super::{Tool, elf, lock_registries};

const REGISTER: u32 = 1;
const UNREGISTER: u32 = 2;

#[repr(C)]
struct Descriptor {
    version: u32,
    action: AtomicU32,
    relevant: AtomicPtr<Entry>,
    first: AtomicPtr<Entry>,
}

#[repr(C)]
struct Entry {
    next: AtomicPtr<Entry>,
    previous: AtomicPtr<Entry>,
    object_address: u64,
    object_len: u64,
}

/// An entry that keeps its address, and the object file that it points to.
struct Owned {
    entry: Arc<Entry>,
    _object: Vec<u8>,
}

unsafe extern "C" {
    safe static __jit_debug_descriptor: Descriptor;
    safe fn __jit_debug_register_code();
}

/// Defines both symbols weakly, so that a VM's own take their place. They are inside a function so that
/// link-time optimisation drops them with it.
#[inline(never)]
#[allow(named_asm_labels, reason = "the function is emitted once")]
fn define_symbols() {
    // SAFETY: it adds no instruction to this function.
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

impl Owned {
    fn new(object: Vec<u8>) -> Owned {
        let (object_address, object_len) = (object.as_ptr() as u64, object.len() as u64);
        let [next, previous] = [null_mut(); 2].map(AtomicPtr::new);
        let entry = Arc::new(Entry { next, previous, object_address, object_len });
        Owned { entry, _object: object }
    }
}

impl Entry {
    fn address(&self) -> *mut Entry {
        ptr::from_ref(self).cast_mut()
    }

    /// Puts it in the list at `link`, which is the `next` of `previous` or else the list's head.
    ///
    /// # Safety
    /// Nothing else changes that link, or the entry that it leads to, meanwhile.
    unsafe fn insert(&self, previous: *mut Entry, link: &AtomicPtr<Entry>) {
        let next = link.load(Relaxed);
        self.next.store(next, Relaxed);
        self.previous.store(previous, Relaxed);
        if !next.is_null() {
            // SAFETY: an entry lasts as long as it is in the list.
            unsafe { &(*next).previous }.store(self.address(), Relaxed);
        }
        // A debugger may attach at any instruction.
        link.store(self.address(), SeqCst);
        self.announce(REGISTER);
    }

    fn announce(&self, action: u32) {
        __jit_debug_descriptor.relevant.store(self.address(), SeqCst);
        __jit_debug_descriptor.action.store(action, SeqCst);
        __jit_debug_register_code();
    }
}

/// An entry that is in the list until it is dropped.
struct Listed(Owned);

impl Drop for Listed {
    fn drop(&mut self) {
        let (_registries, entry) = (lock_registries(), &self.0.entry);
        let (previous, next) = (entry.previous.load(Relaxed), entry.next.load(Relaxed));
        // SAFETY: both neighbours are ours, and leave the list only under the lock.
        unsafe {
            (*previous).next.store(next, SeqCst);
            (*next).previous.store(previous, Relaxed);
        }
        entry.announce(UNREGISTER);
    }
}

pub struct Gdb {
    first: &'static Entry,
    /// By the address of the code.
    listed: BTreeMap<u64, Listed>,
}

impl Gdb {
    pub fn open() -> Gdb {
        /// The last, then the first.
        static ENDS: OnceLock<[Owned; 2]> = OnceLock::new();
        define_symbols();
        let _registries = lock_registries();
        let [_, first] = ENDS.get_or_init(|| {
            let ends = [(); 2].map(|()| Owned::new(elf::empty()));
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
        let owned = Owned::new(elf::describing(start..start + code.len() as u64, name));
        let _registries = lock_registries();
        // SAFETY: the link is between our two ends, and we hold the lock.
        unsafe { owned.entry.insert(self.first.address(), &self.first.next) };
        self.listed.insert(start, Listed(owned));
    }

    fn remove(&mut self, start: u64) {
        self.listed.remove(&start);
    }
}
