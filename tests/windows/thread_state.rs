//! A callee cannot tell a miss from a hit by the last error, `errno` or the floating-point modes.

use std::arch::asm;

use picache_testkit::grid::before_each_miss;
use picache_testkit::port::Way;
use windows_sys::Win32::Foundation::{GetLastError, SetLastError};

/// MXCSR as a thread starts, and its bits for rounding.
const USUAL: u32 = 0x1f80;
const UPWARD: u32 = 0x4000;
const TOWARD_ZERO: u32 = 0x6000;

unsafe extern "C" {
    safe fn _errno() -> *mut i32;
}

fn set((last_error, errno, mxcsr): (u32, i32, u32)) {
    // SAFETY: all three are this thread's, and the test does no arithmetic on floats.
    unsafe {
        *_errno() = errno;
        SetLastError(last_error);
        asm!("ldmxcsr [{}]", in(reg) &mxcsr);
    }
}

fn state() -> (u32, i32, u32) {
    let mut mxcsr = 0;
    // SAFETY: all three are this thread's.
    unsafe {
        asm!("stmxcsr [{}]", in(reg) &mut mxcsr);
        (GetLastError(), *_errno(), mxcsr)
    }
}

#[test]
fn a_miss_undoes_what_was_done_to_them() {
    before_each_miss(&Way::ALL, |world, site, approach, class| {
        let (port, resolutions) = (approach.open(&site), world.resolutions());
        let callers = (5, 34, USUAL | TOWARD_ZERO);
        // A lookup is an ordinary call, whose resolver must keep the modes itself.
        let mxcsr = if port.function.is_some() { USUAL | UPWARD } else { callers.2 };
        world.intercept(move |_, action| {
            set((87, 4, mxcsr));
            action
        });
        set(callers);
        world.call(&port, class);
        let found = state();
        set((0, 0, USUAL));
        assert_eq!((found, world.resolutions()), (callers, resolutions + 1));
    });
}
