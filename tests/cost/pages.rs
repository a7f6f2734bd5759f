//! Counts the pages of the heap that some code touches.
//!
//! Unlike time, that count does not depend on the machine's load, and a walk over records that should
//! have been left alone cannot avoid adding to it. The test's thread allocates from one region. While a count is
//! taken the region is inaccessible, and each fault opens one page.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

const REGION_BYTES: usize = 1 << 30;
/// A count stops here, since each open page may be a mapping, and a process has only so many.
const MOST_PAGES: usize = 10_000;
/// The number of pages that stay open while visits are counted. It is more than one step of an
/// operation keeps returning to.
const WINDOW_PAGES: usize = 48;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// The start of the region, or zero until it is mapped.
static START: AtomicUsize = AtomicUsize::new(0);
static PAGE_BYTES: AtomicUsize = AtomicUsize::new(0);
static TOUCHED: AtomicUsize = AtomicUsize::new(0);
/// Whether each fault also closes the page that has been open longest.
static COUNTS_VISITS: AtomicBool = AtomicBool::new(false);
/// The addresses of the open pages, as a ring, while visits are counted.
static WINDOW: [AtomicUsize; WINDOW_PAGES] = [const { AtomicUsize::new(0) }; WINDOW_PAGES];

thread_local! {
    /// The first unused address of the region, on the one thread that allocates there. Otherwise zero.
    static TOP: Cell<usize> = const { Cell::new(0) };
}

/// Hands out the region from the bottom up. Only the topmost block is ever used again, so what a
/// measured operation allocates is always in one run of pages.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: a byte of the region belongs to one block at a time, and the system's allocator has the rest.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if TOP.get() == 0 {
            // SAFETY: the caller vouches for the layout.
            return unsafe { System.alloc(layout) };
        }
        let block = TOP.get().next_multiple_of(layout.align());
        if !is_in_region(block + layout.size()) {
            return ptr::null_mut();
        }
        TOP.set(block + layout.size());
        block as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !is_in_region(block as usize) {
            // SAFETY: the block came from the system's allocator.
            unsafe { System.dealloc(block, layout) }
        } else if block as usize + layout.size() == TOP.get() {
            TOP.set(block as usize);
        }
    }
}

fn is_in_region(address: usize) -> bool {
    let start = START.load(Relaxed);
    start != 0 && (start..start + REGION_BYTES).contains(&address)
}

fn protect(start: usize, len: usize, protection: i32) {
    // SAFETY: the range is in the region, where `on_fault` mends any fault.
    assert_eq!(unsafe { libc::mprotect(start as *mut _, len, protection) }, 0);
}

extern "C" fn on_fault(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes the details of the fault.
    let address = unsafe { (*info).si_addr() } as usize;
    if !is_in_region(address) {
        std::process::abort();
    }
    let page = PAGE_BYTES.load(Relaxed);
    let start = address / page * page;
    let earlier = TOUCHED.fetch_add(1, Relaxed);
    if COUNTS_VISITS.load(Relaxed) {
        let oldest = WINDOW[earlier % WINDOW_PAGES].swap(start, Relaxed);
        if earlier >= WINDOW_PAGES {
            protect(oldest, page, libc::PROT_NONE);
        }
        protect(start, page, READ_WRITE);
    } else if earlier < MOST_PAGES {
        protect(start, page, READ_WRITE);
    } else {
        protect(START.load(Relaxed), REGION_BYTES, READ_WRITE);
    }
}

/// From now on this thread allocates in the region. Only one thread of the process may call this.
pub fn watch_this_thread() {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: it maps new memory, and the handler has the signature that `SA_SIGINFO` asks for.
    let start = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut()), 0);
        libc::mmap(ptr::null_mut(), REGION_BYTES, READ_WRITE, flags, -1, 0)
    };
    assert_ne!(start, libc::MAP_FAILED);
    PAGE_BYTES.store(region::page::size(), Relaxed);
    assert_eq!(START.swap(start as usize, Relaxed), 0, "another thread has the region");
    TOP.set(start as usize);
}

/// The number of pages in the region that `operation` reads or writes.
pub fn touched_by(operation: impl FnOnce()) -> usize {
    TOUCHED.store(0, Relaxed);
    protect(START.load(Relaxed), REGION_BYTES, libc::PROT_NONE);
    operation();
    protect(START.load(Relaxed), REGION_BYTES, READ_WRITE);
    TOUCHED.load(Relaxed)
}

/// As [`touched_by`], but a page counts again if `operation` returns to it after many others. So this
/// also shows a walk that is repeated over the operation's own records.
pub fn visited_by(operation: impl FnOnce()) -> usize {
    COUNTS_VISITS.store(true, Relaxed);
    let visits = touched_by(operation);
    COUNTS_VISITS.store(false, Relaxed);
    visits
}
