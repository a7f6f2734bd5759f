//! The one store that changes a gate while other threads run it (rule `gates`).

use std::sync::atomic::{AtomicU64, Ordering};

use super::cpu;

/// Stores `bytes` with one instruction, after all earlier stores. They are four, as a patch has, or
/// else lie in one aligned word.
///
/// # Safety
/// The bytes at `writable` may be written, and no other thread writes them meanwhile.
pub unsafe fn store_at_once(writable: *mut u8, bytes: &[u8]) {
    if let Ok(patch) = bytes.try_into() {
        // SAFETY: the four bytes may be written.
        return unsafe { cpu::store_patch(writable, u32::from_ne_bytes(patch)) };
    }
    let offset = writable.addr() % 8;
    // SAFETY: the word is aligned, and is in the same page as the bytes.
    let word = unsafe { AtomicU64::from_ptr(writable.sub(offset).cast()) };
    // The word's other bytes may belong to a patch point that another thread is patching. An atomic
    // exclusive or cannot undo that thread's store, as a load and a store could.
    let old = word.load(Ordering::Relaxed).to_ne_bytes();
    let mut new = old;
    new[offset..offset + bytes.len()].copy_from_slice(bytes);
    word.fetch_xor(u64::from_ne_bytes(old) ^ u64::from_ne_bytes(new), Ordering::Release);
}
