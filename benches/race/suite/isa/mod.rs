//! The race's own machine code. Each ISA's directory has the same files and functions.
//!
//! A caller takes the first receiver's place, the end of the receivers, and its data caches. It
//! returns the sum of its calls' results. A callee takes a receiver and returns 32 bits.

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod host;

pub use host::*;

/// The size of a cache line.
pub const LINE: usize = 64;

/// What a stub does for one class.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Exit {
    Jump(u64),
    /// Returns the 32 bits at this offset in the receiver.
    Load(u32),
}
