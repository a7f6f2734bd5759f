//! Meeting a stack overflow before a miss takes a lock (rule `miss-leaves-no-trace`).

use std::mem::MaybeUninit;

/// What a miss uses while it holds a lock, and some for a `CodeWriter`. Code that is not optimised
/// has larger frames.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 40 << 10 } else { 10 << 10 };

/// The compiler touches each page of a large frame in turn. Reading below the stack pointer would
/// need no frame, but valgrind does not grow a stack for that.
#[inline(never)]
pub fn probe() {
    let mut frame = MaybeUninit::<[u8; STACK_BYTES]>::uninit();
    // SAFETY: the byte is this frame's.
    unsafe { std::hint::black_box(frame.as_mut_ptr()).cast::<u8>().write_volatile(0) };
}
