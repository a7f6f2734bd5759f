//! The race's own machine code. Each ISA's directory has the same files and functions.
//!
//! | file | its code |
//! |---|---|
//! | `mod.rs` | the registers, the driver, and what surrounds a site |
//! | `callees.rs` | methods |
//! | `one_word.rs` | guards and data caches that look at the receiver's class |
//! | `elements.rs` | the checks, reads and writes of `array[index]` |
//! | `empty_caches.rs` | data caches that start empty, and their slow path |
//! | `two_words.rs` | data caches for `object[name]` and for operators |

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod host;

pub use host::*;

use super::vm::operation::Operation;

/// The size of a cache line.
pub const LINE: usize = 64;

/// The form of a site's receiver, which decides the register that has the object's address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Receiver {
    /// The receiver is the address.
    Plain,
    /// [`unbox`] has put the address in a scratch register.
    Boxed,
}

impl Receiver {
    pub fn of(operation: Operation) -> Receiver {
        if operation.is_boxed() { Receiver::Boxed } else { Receiver::Plain }
    }
}
