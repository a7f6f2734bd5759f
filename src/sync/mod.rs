//! What the protocol is built from: a lock, a clock that orders edits, lists of garbage, and the
//! count of reclaims.
//!
//! Reference counts and approximate counters are not part of the protocol and use `std` directly.

mod clock;
mod garbage;
mod lock;
mod rounds;
mod waiting;

pub use clock::{Clock, Tick};
pub use garbage::{Garbage, Idle, Retired};
pub use lock::{Lock, Locked};
pub use rounds::{Agenda, Round};
pub use waiting::Waiting;

use crate::os::sanitizer::hide_from_sanitizer;
pub use crate::os::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence};
use crate::os::{Host, Os};

/// Runs `body`, and aborts if it panics. Loom reports its findings by panic, so there it unwinds.
///
/// All of a miss's own work runs in here, so this is also where that is hidden from
/// ThreadSanitizer.
#[inline]
pub fn abort_on_panic<T>(body: impl FnOnce() -> T) -> T {
    extern "C" fn without_unwinding<T>(body: impl FnOnce() -> T) -> T {
        body()
    }
    if Host::IS_MODEL { body() } else { hide_from_sanitizer(|| without_unwinding(body)) }
}
