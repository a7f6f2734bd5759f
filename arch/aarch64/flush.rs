//! Making written code visible: the cache maintenance that `CTR_EL0` asks for.

use std::iter::StepBy;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    /// `DC CVAU`
    CleanData(u64),
    /// `IC IVAU`
    InvalidateInstructions(u64),
    /// `DSB ISH`
    Complete,
    /// `ISB`
    Synchronize,
}

/// The value of `CTR_EL0`.
///
/// ```text
///   29    28        19 … 16        3 … 0
///  DIC   IDC   …   DminLine   …   IminLine      lines hold 2ⁿ words
/// ```
#[derive(Clone, Copy, Debug)]
pub(super) struct CacheType(pub u64);

impl CacheType {
    const IDC: u64 = 1 << 28;
    const DIC: u64 = 1 << 29;

    /// Performs, in order, what makes the `len` bytes at `address` visible to instruction fetch.
    #[inline]
    pub fn schedule(self, address: u64, len: usize, mut perform: impl FnMut(Operation)) {
        if len == 0 {
            return;
        }
        if self.0 & Self::IDC == 0 {
            lines(address, len, self.0 >> 16).map(Operation::CleanData).for_each(&mut perform);
        }
        // Even with nothing to clean, the stores themselves must have completed.
        perform(Operation::Complete);
        if self.0 & Self::DIC == 0 {
            let lines = lines(address, len, self.0);
            lines.map(Operation::InvalidateInstructions).for_each(&mut perform);
            perform(Operation::Complete);
        }
        perform(Operation::Synchronize);
    }
}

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

    /// Linux gives every core the same, safe value, but may trap and emulate the read to do so.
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
