//! How much heap and code memory is held.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use picache::Engine;

thread_local! {
    /// By thread, to leave out the harness. The engine has no thread of its own.
    static HEAP_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promises are passed on. A stale read then finds nonsense.
        unsafe {
            memory.write_bytes(0xdb, layout.size());
            System.dealloc(memory, layout);
        }
    }
}

/// For the test's own notes, which outlast a seed.
pub fn uncounted(body: impl FnOnce()) {
    let before = HEAP_BYTES.get();
    body();
    HEAP_BYTES.set(before);
}

#[derive(Debug, PartialEq, Eq)]
pub struct Footprint {
    heap_bytes: isize,
    /// Executable or shared: both views of code memory.
    mapped_bytes: u64,
}

impl Footprint {
    pub fn now() -> Footprint {
        // The process remembers engines for `fork`, and may forget a dead one only when the next is
        // made. So the last one is always the same.
        drop(Engine::for_lookups().unwrap());
        Footprint { heap_bytes: HEAP_BYTES.get(), mapped_bytes: mapped_bytes() }
    }
}

fn mapped_bytes() -> u64 {
    let address = |hex| u64::from_str_radix(hex, 16).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let code_bytes = maps.lines().filter_map(|line| {
        let mut words = line.split(' ');
        let (start, end) = words.next()?.split_once('-')?;
        words.next()?.contains(['x', 's']).then(|| address(end) - address(start))
    });
    code_bytes.sum()
}
