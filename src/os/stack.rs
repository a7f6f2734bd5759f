//! The stack probe, which makes a miss overflow its stack before it takes a lock or not at all
//! (rule `miss-leaves-no-trace`).

use std::mem::MaybeUninit;

/// The most stack that a miss uses while it holds a lock, with some to spare for a `CodeWriter`.
/// Code that is not optimised has larger frames.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 40 << 10 } else { 10 << 10 };

/// Touches the next [`STACK_BYTES`] of the stack.
///
/// It does so by having a frame that large, since the compiler touches each page of a large frame
/// in turn. Reading below the stack pointer would need no frame, but valgrind does not grow a stack
/// for that.
#[inline(never)]
pub fn probe() {
    let mut frame = MaybeUninit::<[u8; STACK_BYTES]>::uninit();
    // SAFETY: the pointer is to the first byte of a local variable.
    unsafe { std::hint::black_box(frame.as_mut_ptr()).cast::<u8>().write_volatile(0) };
}
