//! Makes written code visible to instruction fetch.
//!
//! On x86-64, fetch is coherent with stores, even across the two mappings of a page. So only the
//! compiler must be kept from reordering.

#[cfg(all(machine_code, target_arch = "x86_64"))]
pub use native::{flush, store_patch, synchronize_core};

#[cfg(all(machine_code, target_arch = "x86_64"))]
mod native {
    use std::arch::asm;
    use std::sync::atomic::{Ordering, compiler_fence};

    /// Makes earlier writes to the code at `address` visible to instruction fetch.
    ///
    /// # Safety
    /// The `len` bytes at `address` are mapped and readable.
    #[inline]
    pub unsafe fn flush(_address: u64, _len: usize) {
        compiler_fence(Ordering::SeqCst);
    }

    /// Stores `patch` with one instruction, after all earlier stores.
    ///
    /// # Safety
    /// The four bytes at `writable` may be written. They need not be aligned.
    #[inline]
    pub unsafe fn store_patch(writable: *mut u8, patch: u32) {
        // SAFETY: the caller vouches for the address. Without `nomem` the compiler keeps earlier
        // stores before this one, and so does the CPU.
        unsafe {
            asm!("mov dword ptr [{}], {:e}", in(reg) writable, in(reg) patch,
                options(nostack, preserves_flags));
        }
    }

    /// Discards instructions that this core fetched early, which takes no work here. Since Linux
    /// 5.10 the barrier serialises its caller too. `CPUID` would do so again, and in a virtual
    /// machine it traps.
    #[inline]
    pub fn synchronize_core() {}
}
