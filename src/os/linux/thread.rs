//! What a miss owes the thread that it interrupts (rule `miss-leaves-no-trace`).

use crate::os::stack;

/// Nothing here has a destructor, so `miss` may `longjmp`.
#[inline(always)]
pub fn around_miss<T>(miss: impl FnOnce() -> T) -> T {
    stack::probe();
    // SAFETY: a thread's `errno` is always readable.
    let errno = unsafe { *libc::__errno_location() };
    let outcome = miss();
    // SAFETY: it is always writable. A fiber may be on another thread by now, so it is found again.
    unsafe { *libc::__errno_location() = errno };
    outcome
}
