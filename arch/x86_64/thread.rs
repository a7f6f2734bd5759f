//! Saves and restores a thread's floating-point environment (rule `miss-leaves-no-trace`).

use std::arch::asm;

/// The bits of the x87 status word that are exception flags. The others describe the register
/// stack.
const X87_FLAGS: u16 = 0x80ff;

/// A thread's rounding modes, its exception masks, and the exceptions that it has raised so far.
#[derive(Clone, Copy)]
pub struct FloatEnvironment {
    mxcsr: u32,
    x87: X87,
}

impl FloatEnvironment {
    #[inline]
    pub fn read() -> FloatEnvironment {
        let mut mxcsr = 0_u32;
        // SAFETY: the store goes to a local of its size.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack)) };
        FloatEnvironment { mxcsr, x87: X87::read() }
    }

    /// Gives the thread this environment again.
    ///
    /// Loading MXCSR with what it already holds is cheaper than reading it first. For the x87 it is
    /// the other way round.
    #[inline]
    pub fn restore(self) {
        // SAFETY: the thread gets modes that it has run with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const self.mxcsr, options(nostack)) };
        if X87::read() != self.x87 {
            self.x87.load();
        }
    }
}

/// The x87 unit's control word, and the exception flags of its status word.
#[derive(Clone, Copy, PartialEq, Eq)]
struct X87 {
    control: u16,
    flags: u16,
}

impl X87 {
    #[inline]
    fn read() -> X87 {
        let mut control = 0_u16;
        let mut status = 0_u16;
        // SAFETY: the stores go to locals of their sizes.
        unsafe {
            asm!("fnstcw [{}]", "fnstsw [{}]", in(reg) &raw mut control, in(reg) &raw mut status,
                options(nostack));
        }
        X87 { control, flags: status & X87_FLAGS }
    }

    #[cold]
    fn load(self) {
        // Only `fldenv` can set the status word, so the whole environment is stored and edited.
        let mut environment = [0_u16; 14];
        // SAFETY: the buffer has the 28 bytes, and the thread gets modes that it has run with.
        unsafe {
            asm!("fnstenv [{}]", in(reg) &raw mut environment, options(nostack));
            environment[0] = self.control;
            environment[2] = environment[2] & !X87_FLAGS | self.flags;
            asm!("fldenv [{}]", in(reg) &raw const environment, options(nostack));
        }
    }
}
