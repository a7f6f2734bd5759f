//! Another static library that is written in Rust, and so has a copy of Rust's runtime.

use std::panic::{catch_unwind, resume_unwind};

/// Gives twice `number`, by way of this library's own allocator and unwinding.
#[unsafe(no_mangle)]
pub extern "C" fn neighbour_double(number: u64) -> u64 {
    let payload = catch_unwind(|| resume_unwind(Box::new(2 * number))).unwrap_err();
    *payload.downcast().unwrap()
}
