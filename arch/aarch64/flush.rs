//! Makes written code visible to instruction fetch.
//!
//! On aarch64, the instruction cache need not see what is in the data cache. So written lines are
//! cleaned from the one and invalidated in the other, unless `CTR_EL0` says that this processor has
//! no need.

use std::iter::StepBy;
use std::ops::Range;

/// One step of a flush. The steps are data, so that any host can test their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    /// `DC CVAU`: writes a line of the data cache to where instruction fetch can see it.
    CleanData(u64),
    /// `IC IVAU`: discards a line of the instruction cache.
    InvalidateInstructions(u64),
    /// `DSB ISH`: waits until the steps so far have taken effect on every core.
    Complete,
    /// `ISB`: discards instructions that this core fetched early.
    Synchronize,
}

/// The value of `CTR_EL0`, the register that describes the caches.
///
/// ```text
///   29    28        19 … 16        3 … 0
///  DIC   IDC   …   DminLine   …   IminLine      a line has 4 × 2ⁿ bytes
/// ```
#[derive(Clone, Copy, Debug)]
pub(super) struct CacheType(pub u64);

impl CacheType {
    /// The bit that is set if the data cache needs no cleaning.
    const IDC: u64 = 1 << 28;
    /// The bit that is set if the instruction cache needs no invalidating.
    const DIC: u64 = 1 << 29;

    /// Calls `perform` for each step, in order, that makes the `len` bytes at `address` visible to
    /// instruction fetch.
    #[inline]
    pub fn schedule(self, address: u64, len: usize, mut perform: impl FnMut(Operation)) {
        if len == 0 {
            return;
        }
        let CacheType(bits) = self;
        if bits & Self::IDC == 0 {
            for line in lines(address, len, bits >> 16) {
                perform(Operation::CleanData(line));
            }
        }
        // Even with nothing to clean, the stores themselves must have completed.
        perform(Operation::Complete);
        if bits & Self::DIC == 0 {
            for line in lines(address, len, bits) {
                perform(Operation::InvalidateInstructions(line));
            }
            perform(Operation::Complete);
        }
        perform(Operation::Synchronize);
    }
}

/// The addresses of the cache lines that overlap a range. The low four bits of `size_field` give
/// the size of a line.
fn lines(address: u64, len: usize, size_field: u64) -> StepBy<Range<u64>> {
    let bytes = 4 << (size_field & 0xf);
    (address & !(bytes - 1)..address + len as u64).step_by(bytes as usize)
}

#[cfg(all(machine_code, target_arch = "aarch64"))]
pub use native::{flush, store_patch, synchronize_core};

#[cfg(all(machine_code, target_arch = "aarch64"))]
mod native {
    use std::arch::asm;
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::{CacheType, Operation};

    /// Reads `CTR_EL0`, once. Linux gives every core the same safe value, but may trap and emulate
    /// the read to do so.
    fn cache_type() -> CacheType {
        // Bit 31 of the register is always set, so zero means unread.
        static CACHED: AtomicU64 = AtomicU64::new(0);
        let mut value = CACHED.load(Ordering::Relaxed);
        if value == 0 {
            // SAFETY: Linux lets user code read this register.
            unsafe { asm!("mrs {}, ctr_el0", out(reg) value, options(nomem, nostack)) };
            CACHED.store(value, Ordering::Relaxed);
        }
        CacheType(value)
    }

    /// Makes earlier writes to the code at `address` visible to instruction fetch.
    ///
    /// # Safety
    /// The `len` bytes at `address` are mapped and readable.
    #[inline]
    pub unsafe fn flush(address: u64, len: usize) {
        cache_type().schedule(address, len, |operation| {
            // SAFETY: each line overlaps the caller's range, and none of these changes memory.
            unsafe {
                match operation {
                    Operation::CleanData(line) => {
                        asm!("dc cvau, {}", in(reg) line, options(nostack));
                    }
                    Operation::InvalidateInstructions(line) => {
                        asm!("ic ivau, {}", in(reg) line, options(nostack));
                    }
                    Operation::Complete => asm!("dsb ish", options(nostack)),
                    Operation::Synchronize => synchronize_core(),
                }
            }
        });
    }

    /// Stores `patch` with one instruction, after all earlier stores.
    ///
    /// # Safety
    /// The four bytes at `writable` may be written, and are aligned.
    #[inline]
    pub unsafe fn store_patch(writable: *mut u8, patch: u32) {
        // SAFETY: the caller vouches for the address.
        unsafe { asm!("stlr {:w}, [{}]", in(reg) patch, in(reg) writable, options(nostack)) };
    }

    /// Discards instructions that this core fetched early.
    #[inline]
    pub fn synchronize_core() {
        // SAFETY: a barrier has no operands.
        unsafe { asm!("isb", options(nostack)) };
    }
}
