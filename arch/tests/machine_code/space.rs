//! The memory of a test: code that appears at three distances, callees in it, and data.

use std::cell::Cell;

use super::cpu;
use super::views::FixedViews;
use crate::arch::Branch;
use crate::arch::host::{flush, site};

/// The size of the code, and of the far data.
const SIZE: usize = 1 << 16;
/// The offsets at which the code appears: in reach of every branch, beyond an aarch64 conditional
/// branch, and beyond every branch.
const VIEWS: [u64; 3] = [0, 16 << 20, 5 << 30];
/// The offset of the data that is near the code.
const HEAP: u64 = 32 << 20;
const HEAP_BYTES: u64 = 1 << 18;
/// The offset of the data that is more than 2 GiB from the code.
const FAR_DATA: u64 = 4 << 30;
const RESERVED: usize = 6 << 30;
const CALLEE_BYTES: u64 = 32;

/// How many callees there are. Their ids start at 1.
pub const CALLEES: u64 = 12;

/// The memory of one test. Code and data are allocated upwards, and freed all at once.
pub struct Space {
    base: u64,
    writable: u64,
    code_used: Cell<u64>,
    heap_used: Cell<u64>,
    far_used: Cell<u64>,
    _views: FixedViews,
}

impl Space {
    pub fn new() -> Space {
        let data = [(HEAP, HEAP_BYTES as usize), (FAR_DATA, SIZE)];
        let views = FixedViews::new(RESERVED, &VIEWS, SIZE, &data);
        let base = views.base;
        let space = Space {
            base,
            writable: views.writable,
            code_used: Cell::new(0),
            heap_used: Cell::new(0),
            far_used: Cell::new(0),
            _views: views,
        };
        for id in 1..=CALLEES {
            space.write_code(base + id * CALLEE_BYTES, &cpu::callee(id));
        }
        // Fields are read from wherever their base happens to point.
        let mut rng = fastrand::Rng::with_seed(0);
        for offset in (0..HEAP_BYTES).step_by(8) {
            space.write(base + HEAP + offset, rng.u64(..));
        }
        space.reset();
        space
    }

    /// Frees everything but the callees.
    pub fn reset(&self) {
        self.code_used.set((CALLEES + 1) * CALLEE_BYTES);
        self.heap_used.set(1024);
        self.far_used.set(0);
    }

    /// The address of the callee with `id`, which reports that id and returns. Callees take turns
    /// among the three distances.
    pub fn callee(&self, id: u64) -> u64 {
        self.base + VIEWS[id as usize % VIEWS.len()] + id * CALLEE_BYTES
    }

    /// Adds the code that `generate` returns when it is told the address. Returns that address.
    pub fn add_code(&self, generate: impl FnOnce(u64) -> Vec<u8>) -> u64 {
        let at = self.base + self.code_used.get();
        let code = generate(at);
        self.write_code(at, &code);
        self.code_used.set((self.code_used.get() + code.len() as u64).next_multiple_of(16));
        at
    }

    /// Another address of the code at `at`, which aarch64's conditional branches do not reach.
    pub fn distant_view(&self, at: u64) -> u64 {
        at + VIEWS[1]
    }

    pub fn write_code(&self, at: u64, code: &[u8]) {
        // SAFETY: `writable` checks the range, and no other thread has this space.
        unsafe { self.writable(at, code.len()).copy_from(code.as_ptr(), code.len()) };
        self.flush(at, code.len());
    }

    /// Points the jump that ends at `origin` to `target`.
    pub fn patch(&self, origin: u64, target: u64) {
        let patch = site::patch_for(Branch::Jump, origin, target).unwrap();
        // SAFETY: as in `write_code`, and the four bytes are those of a patch point.
        unsafe { flush::store_patch(self.writable(origin - 4, 4), patch) };
        self.flush(origin - 4, 4);
    }

    /// The address through which to write the `len` bytes of code at `at`.
    fn writable(&self, at: u64, len: usize) -> *mut u8 {
        assert!((at - self.base) as usize + len <= SIZE);
        (self.writable + (at - self.base)) as *mut u8
    }

    fn flush(&self, at: u64, len: usize) {
        for view in VIEWS {
            // SAFETY: the range was checked when it was written, and is mapped in every view.
            unsafe { flush::flush(at + view, len) };
        }
    }

    /// Allocates `len` bytes. Returns a multiple of 16 from which they are at `offset`.
    pub fn allocate(&self, offset: i64, len: u64) -> u64 {
        let free = self.base + HEAP + self.heap_used.get();
        let address = free.wrapping_sub(offset as u64).next_multiple_of(16);
        self.heap_used.set(address.wrapping_add_signed(offset) + len - self.base - HEAP);
        address
    }

    /// Allocates a word with `value`. Returns an address from which it is at `offset`.
    pub fn pointer_to(&self, offset: i64, value: u64) -> u64 {
        let address = self.allocate(offset, 8);
        self.write(address.wrapping_add_signed(offset), value);
        address
    }

    /// Allocates a copy of `words`, and returns its address. If `is_far`, that is more than 2 GiB
    /// from the code.
    pub fn words(&self, words: &[u64], is_far: bool) -> u64 {
        let len = 8 * words.len() as u64;
        let start = if is_far {
            let used = self.far_used.get();
            self.far_used.set(used + len);
            self.base + FAR_DATA + used
        } else {
            self.allocate(0, len)
        };
        for (at, &word) in (start..).step_by(8).zip(words) {
            self.write(at, word);
        }
        start
    }

    /// The word at `address`, or `None` if that is outside the data.
    pub fn read(&self, address: u64) -> Option<u64> {
        if !self.holds(address) {
            return None;
        }
        // SAFETY: the word is in our mappings.
        Some(unsafe { (address as *const u64).read_unaligned() })
    }

    pub fn write(&self, address: u64, value: u64) {
        assert!(self.holds(address));
        // SAFETY: the word is in our writable mappings.
        unsafe { (address as *mut u64).write_unaligned(value) };
    }

    /// Whether the whole word at `address` is in the data.
    fn holds(&self, address: u64) -> bool {
        [(HEAP, HEAP_BYTES), (FAR_DATA, SIZE as u64)]
            .iter()
            .any(|&(start, len)| address.wrapping_sub(self.base + start) <= len - 8)
    }
}
