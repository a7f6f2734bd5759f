//! Meeting a stack overflow before a miss takes a lock (rule 14).

use crate::arch::host::thread::touch_stack;

/// What a miss uses while it holds a lock, and some for a `CodeWriter`. Code that is not optimised
/// has larger frames.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 40 << 10 } else { 10 << 10 };
/// No guard is smaller.
const GUARD_BYTES: usize = 4096;

/// Reads each page in turn, which is also how Windows wants a stack to grow.
#[inline(always)]
pub fn probe() {
    for step in 1..=STACK_BYTES.div_ceil(GUARD_BYTES) {
        touch_stack(STACK_BYTES.min(step * GUARD_BYTES));
    }
}
