//! A thread's floating-point environment and its stack, as a miss needs them.

use std::arch::asm;

/// The x87 status word's exception flags. The rest describes the register stack.
const X87_FLAGS: u16 = 0x80ff;

/// Rounding modes, exception masks and the exceptions raised so far.
#[derive(Clone, Copy)]
pub struct FloatEnvironment {
    mxcsr: u32,
    x87: X87,
}

impl FloatEnvironment {
    #[inline(always)]
    pub fn read() -> FloatEnvironment {
        let mut mxcsr = 0_u32;
        // SAFETY: the store goes to a local of its size.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack)) };
        FloatEnvironment { mxcsr, x87: X87::read() }
    }

    /// Loading MXCSR with what it holds is cheaper than reading it. For the x87 it is the reverse.
    #[inline(always)]
    pub fn restore(self) {
        // SAFETY: the thread gets modes that it has run with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const self.mxcsr, options(nostack)) };
        if X87::read() != self.x87 {
            self.x87.load();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct X87 {
    control: u16,
    flags: u16,
}

impl X87 {
    #[inline(always)]
    fn read() -> X87 {
        let (mut control, mut status) = (0_u16, 0_u16);
        // SAFETY: the stores go to locals of their sizes.
        unsafe {
            asm!("fnstcw [{}]", "fnstsw [{}]", in(reg) &raw mut control, in(reg) &raw mut status,
                options(nostack));
        }
        X87 { control, flags: status & X87_FLAGS }
    }

    #[cold]
    fn load(self) {
        // As `fnstenv` lays it out. Only `fldenv` can set the status word.
        let mut words = [0_u16; 14];
        // SAFETY: the buffer has the 28 bytes, and the thread gets modes that it has run with.
        unsafe {
            asm!("fnstenv [{}]", in(reg) &raw mut words, options(nostack));
            (words[0], words[2]) = (self.control, words[2] & !X87_FLAGS | self.flags);
            asm!("fldenv [{}]", in(reg) &raw const words, options(nostack));
        }
    }
}
