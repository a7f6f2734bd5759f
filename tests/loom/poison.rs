//! Overwrites freed memory. A loom atomic in it then names no object, so that loading it panics.

use std::alloc::{GlobalAlloc, Layout, System};

struct Poisoning;

#[global_allocator]
static HEAP: Poisoning = Poisoning;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Poisoning {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is still ours to write, and the caller's contract is the same.
        unsafe {
            std::hint::black_box(block).write_bytes(0x5a, layout.size());
            System.dealloc(std::hint::black_box(block), layout);
        }
    }
}
