//! An allocator that counts, and that can be kept from asking the kernel.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

thread_local! {
    static REQUESTED: Cell<usize> = const { Cell::new(0) };
    /// The start and end of what is left after [`stock`].
    static STOCK: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

struct Counting(AtomicIsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicIsize::new(0));

// SAFETY: the system's allocator does the work, or else each byte of the stock is given out once.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        REQUESTED.set(REQUESTED.get() + layout.size());
        self.0.fetch_add(layout.size() as isize, Ordering::Relaxed);
        let Some((free, end)) = STOCK.get() else {
            // SAFETY: the caller's contract is the same.
            return unsafe { System.alloc(layout) };
        };
        let start = free.next_multiple_of(layout.align());
        STOCK.set(Some((start + layout.size(), end)));
        if start + layout.size() <= end { start as *mut u8 } else { std::ptr::null_mut() }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        if STOCK.get().is_none() {
            // SAFETY: the caller's contract is the same.
            unsafe { System.dealloc(block, layout) }
        }
    }
}

/// From now on allocations come out of `bytes` that are set aside here, and nothing is freed.
///
/// # Safety
/// The process has no other thread, which would hand such a block to the system's allocator.
pub unsafe fn stock(bytes: usize) {
    let room = vec![0_u8; bytes].leak().as_mut_ptr_range();
    STOCK.set(Some((room.start as usize, room.end as usize)));
}

/// What the whole process holds.
pub fn heap_bytes() -> isize {
    HEAP.0.load(Ordering::Relaxed)
}

/// The bytes that `body` asks for, whether or not it frees them.
pub fn requested_by(body: impl FnOnce()) -> usize {
    let before = REQUESTED.get();
    body();
    REQUESTED.get() - before
}
