//! Saves and restores a thread's floating-point environment (rule `miss-leaves-no-trace`).

use std::arch::asm;

/// A thread's rounding modes, its exception masks, and the exceptions that it has raised so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatEnvironment {
    fpcr: u64,
    fpsr: u64,
}

impl FloatEnvironment {
    #[inline]
    pub fn read() -> FloatEnvironment {
        let fpcr;
        let fpsr;
        // SAFETY: it only reads registers.
        unsafe {
            asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) fpcr, out(reg) fpsr,
                options(nostack, preserves_flags));
        }
        FloatEnvironment { fpcr, fpsr }
    }

    /// Gives the thread this environment again. Writing these registers may stall the processor, so
    /// that is done only if they have changed.
    #[inline]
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
