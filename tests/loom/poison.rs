//! Overwrites freed memory. A loom atomic in it then names no object, so that loading it panics.
//! A block is held back for a while, or the next allocation would put live atomics there again.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

const HELD_BLOCKS: usize = 1024;

thread_local! {
    static HELD: [Cell<Option<(*mut u8, Layout)>>; HELD_BLOCKS] =
        const { [const { Cell::new(None) }; HELD_BLOCKS] };
    static OLDEST: Cell<usize> = const { Cell::new(0) };
}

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
        // SAFETY: the block is still ours to write.
        unsafe { block.write_bytes(0x5a, layout.size()) };
        let oldest = OLDEST.replace((OLDEST.get() + 1) % HELD_BLOCKS);
        if let Some((block, layout)) = HELD.with(|held| held[oldest].replace(Some((block, layout))))
        {
            // SAFETY: an earlier caller gave it up, with that layout.
            unsafe { System.dealloc(block, layout) };
        }
    }
}
