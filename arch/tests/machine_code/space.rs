//! Address space for a test: code that is mapped twice, callees at three distances, and data.

use std::cell::Cell;

use super::cpu;
use super::views::FixedViews;
use crate::arch::Branch;
use crate::arch::host::{flush, site};

const SIZE: usize = 1 << 16;
/// Where the code appears again: in reach of every branch, beyond an aarch64 conditional branch,
/// and beyond every branch.
const VIEWS: [u64; 3] = [0, 16 << 20, 5 << 30];
const HEAP: u64 = 32 << 20;
const HEAP_BYTES: u64 = 1 << 18;
const FAR_DATA: u64 = 4 << 30;
const RESERVED: usize = 6 << 30;
const CALLEE_BYTES: u64 = 32;

pub const CALLEES: u64 = 12;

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
        let views = FixedViews::new(RESERVED, (&VIEWS, SIZE), &data);
        let FixedViews { base, writable, .. } = views;
        let [code_used, heap_used, far_used] = Default::default();
        let space = Space { base, writable, code_used, heap_used, far_used, _views: views };
        for id in 1..=CALLEES {
            space.write_code(base + id * CALLEE_BYTES, &cpu::callee(id));
        }
        // Fields are read from wherever their base happens to point.
        let mut rng = fastrand::Rng::with_seed(0);
        (0..HEAP_BYTES).step_by(8).for_each(|at| space.write(base + HEAP + at, rng.u64(..)));
        space.reset();
        space
    }

    /// Frees everything but the callees.
    pub fn reset(&self) {
        self.code_used.set((CALLEES + 1) * CALLEE_BYTES);
        self.heap_used.set(1024);
        self.far_used.set(0);
    }

    /// Code that reports `id`, from 1 to [`CALLEES`], and returns.
    pub fn callee(&self, id: u64) -> u64 {
        self.base + VIEWS[id as usize % VIEWS.len()] + id * CALLEE_BYTES
    }

    /// Adds the code that `generate` gives for its address.
    pub fn add_code(&self, generate: impl FnOnce(u64) -> Vec<u8>) -> u64 {
        let at = self.base + self.code_used.get();
        let code = generate(at);
        self.write_code(at, &code);
        self.code_used.set((self.code_used.get() + code.len() as u64).next_multiple_of(16));
        at
    }

    /// The same code at an address that aarch64's conditional branches do not reach.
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
        // SAFETY: as in `write_code`, and the word is an instruction's.
        unsafe { flush::store_patch(self.writable(origin - 4, 4), patch) };
        self.flush(origin - 4, 4);
    }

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

    /// An address that is a multiple of 16, with `len` fresh bytes at `offset` from it.
    pub fn allocate(&self, offset: i64, len: u64) -> u64 {
        let free = self.base + HEAP + self.heap_used.get();
        let address = free.wrapping_sub(offset as u64).next_multiple_of(16);
        self.heap_used.set(address.wrapping_add_signed(offset) + len - self.base - HEAP);
        address
    }

    /// An address with `value` at `offset` from it.
    pub fn pointer_to(&self, offset: i64, value: u64) -> u64 {
        let address = self.allocate(offset, 8);
        self.write(address.wrapping_add_signed(offset), value);
        address
    }

    /// The address of a copy of `words`, which may be more than 2 GiB from the code.
    pub fn words(&self, words: &[u64], is_far: bool) -> u64 {
        let len = 8 * words.len() as u64;
        let start = match is_far {
            true => self.base + FAR_DATA + self.far_used.replace(self.far_used.get() + len),
            false => self.allocate(0, len),
        };
        (start..).step_by(8).zip(words).for_each(|(at, &word)| self.write(at, word));
        start
    }

    /// `None` outside the data.
    pub fn read(&self, address: u64) -> Option<u64> {
        // SAFETY: the word is in our mappings.
        self.holds(address).then(|| unsafe { (address as *const u64).read_unaligned() })
    }

    pub fn write(&self, address: u64, value: u64) {
        assert!(self.holds(address));
        // SAFETY: the word is in our writable mappings.
        unsafe { (address as *mut u64).write_unaligned(value) };
    }

    fn holds(&self, address: u64) -> bool {
        [(HEAP, HEAP_BYTES), (FAR_DATA, SIZE as u64)]
            .iter()
            .any(|&(start, len)| address.wrapping_sub(self.base + start) <= len - 8)
    }
}
