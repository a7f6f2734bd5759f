//! A thread's floating-point environment and its stack, as a miss needs them.

use std::arch::asm;

/// Rounding modes, exception masks and the exceptions raised so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatEnvironment {
    fpcr: u64,
    fpsr: u64,
}

impl FloatEnvironment {
    #[inline(always)]
    pub fn read() -> FloatEnvironment {
        let (fpcr, fpsr);
        // SAFETY: it only reads registers.
        unsafe {
            asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) fpcr, out(reg) fpsr,
                options(nostack, preserves_flags));
        }
        FloatEnvironment { fpcr, fpsr }
    }

    /// Writing these registers may stall the processor, so that is done only if they changed.
    #[inline(always)]
    pub fn restore(self) {
        if FloatEnvironment::read() == self {
            return;
        }
        // SAFETY: the thread gets modes that it has run with.
        unsafe {
            asm!("msr fpcr, {}", "msr fpsr, {}", in(reg) self.fpcr, in(reg) self.fpsr,
                options(nostack));
        }
    }
}
