//! What a miss owes the thread that it interrupts (rule 14).

use crate::arch::host::thread::touch_stack;

/// What a miss uses while it holds a lock, and some for a `CodeWriter`. Code that is not optimised
/// has larger frames.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 40 << 10 } else { 10 << 10 };
/// No guard is smaller.
const GUARD_BYTES: usize = 4096;

/// Nothing here has a destructor, so `miss` may `longjmp`.
#[inline(always)]
pub fn around_miss<T>(miss: impl FnOnce() -> T) -> T {
    for step in 1..=STACK_BYTES.div_ceil(GUARD_BYTES) {
        touch_stack(STACK_BYTES.min(step * GUARD_BYTES));
    }
    // SAFETY: a thread's `errno` is always readable.
    let errno = unsafe { *libc::__errno_location() };
    let outcome = miss();
    // SAFETY: it is always writable. A fiber may be on another thread by now, so it is found again.
    unsafe { *libc::__errno_location() = errno };
    outcome
}
