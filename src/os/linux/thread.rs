//! What a miss owes the thread that it interrupts (rule 14).

use std::mem::MaybeUninit;

/// What a miss uses while it holds a lock, and some for a `CodeWriter`. Code that is not optimised
/// has larger frames.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 40 << 10 } else { 10 << 10 };

/// The compiler touches each page of a large frame in turn. Reading below the stack pointer would
/// need no frame, but valgrind does not grow a stack for that.
#[inline(never)]
fn probe_stack() {
    let mut frame = MaybeUninit::<[u8; STACK_BYTES]>::uninit();
    // SAFETY: the byte is this frame's.
    unsafe { std::hint::black_box(frame.as_mut_ptr()).cast::<u8>().write_volatile(0) };
}

/// Nothing here has a destructor, so `miss` may `longjmp`.
#[inline(always)]
pub fn around_miss<T>(miss: impl FnOnce() -> T) -> T {
    probe_stack();
    // SAFETY: a thread's `errno` is always readable.
    let errno = unsafe { *libc::__errno_location() };
    let outcome = miss();
    // SAFETY: it is always writable. A fiber may be on another thread by now, so it is found again.
    unsafe { *libc::__errno_location() = errno };
    outcome
}
