//! Status codes, the last error's message, and the fence that panics do not pass.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use picache::Error;

#[path = "../../src/os/sanitizer.rs"]
mod sanitizer;

/// PICACHE_OK, or one of PICACHE_ERROR_*. Later versions may add errors.
pub type picache_status = i32;

pub const PICACHE_OK: picache_status = 0;
/// A null pointer, an unknown constant or flag, or a bad `size`.
pub const PICACHE_ERROR_INVALID_ARGUMENT: picache_status = 1;
/// No stub could compute the key.
pub const PICACHE_ERROR_INVALID_KEY: picache_status = 2;
/// No stub could follow the convention.
pub const PICACHE_ERROR_INVALID_CONVENTION: picache_status = 3;
/// The tables are impossible, or lack what a site asks of them.
pub const PICACHE_ERROR_INVALID_TABLES: picache_status = 4;
/// A number is past one of the library's limits.
pub const PICACHE_ERROR_OUT_OF_RANGE: picache_status = 5;
/// There is no direct call or jump at the address.
pub const PICACHE_ERROR_NOT_A_CALL: picache_status = 6;
/// The bytes belong to a call, an inline slot or a watchpoint that is attached.
pub const PICACHE_ERROR_ALREADY_ATTACHED: picache_status = 7;
/// No code memory can be placed within branch range of the call.
pub const PICACHE_ERROR_OUT_OF_REACH: picache_status = 8;
/// Code memory is full. Reclaiming may make room.
pub const PICACHE_ERROR_BUDGET_EXHAUSTED: picache_status = 9;
/// A handle belongs to another engine or family.
pub const PICACHE_ERROR_WRONG_OWNER: picache_status = 10;
/// The operating system refused a call.
pub const PICACHE_ERROR_OS: picache_status = 11;
/// This host went on running old code after a patch.
pub const PICACHE_ERROR_PATCHES_IGNORED: picache_status = 12;
/// The engine was made with PICACHE_ENGINE_LOOKUP_ONLY.
pub const PICACHE_ERROR_LOOKUP_ONLY: picache_status = 13;
/// There is no machine-code backend for this operating system and processor.
pub const PICACHE_ERROR_UNSUPPORTED_PLATFORM: picache_status = 14;
/// A struct sets a field that this version of the library does not have.
pub const PICACHE_ERROR_NEWER_OPTION: picache_status = 15;
/// The buffer is too small. The length has been stored, and nothing else.
pub const PICACHE_ERROR_BUFFER_TOO_SMALL: picache_status = 16;
/// The resolver of a lookup returned without an answer.
pub const PICACHE_ERROR_NO_ANSWER: picache_status = 17;
/// A fault in the library. Please report it, and stop using the engine.
pub const PICACHE_ERROR_INTERNAL: picache_status = 18;
/// No stub could run the ops, or picache_family_run lacks a value that they use.
pub const PICACHE_ERROR_INVALID_HANDLER: picache_status = 19;
/// The gate or inline slot is impossible as it was described.
pub const PICACHE_ERROR_INVALID_GATE: picache_status = 20;
/// An invalidation may have removed the case since it was read. Read it again.
pub const PICACHE_ERROR_STALE_CASE: picache_status = 21;
/// The family still has sites, attachments or inline slots.
pub const PICACHE_ERROR_FAMILY_IN_USE: picache_status = 22;

/// The room for a message, in bytes, counting the NUL that ends it. A message that is too long,
/// as a panic's may be, is cut.
const MESSAGE_CAPACITY: usize = 512;

thread_local! {
    /// The message of this thread's latest error, as a C string.
    ///
    /// It is an array so that it needs no destructor. A VM may call the library from an `atexit`
    /// handler or a thread key's destructor, which run after Rust's thread-local destructors. By then
    /// a string on the heap would be gone, and a new one would never be freed.
    static LAST_ERROR: Cell<[u8; MESSAGE_CAPACITY]> = const { Cell::new([0; MESSAGE_CAPACITY]) };
}

pub(crate) fn last_message() -> String {
    let bytes = LAST_ERROR.get();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

// Not inlined, so that the array is on the stack only while an error is recorded.
#[inline(never)]
fn set_last_message(message: &str) {
    let message = message.replace('\0', " ");
    let len = message.floor_char_boundary(MESSAGE_CAPACITY - 1);
    let mut bytes = [0; MESSAGE_CAPACITY];
    bytes[..len].copy_from_slice(&message.as_bytes()[..len]);
    LAST_ERROR.set(bytes);
}

/// An error whose message has been recorded. It has no destructor.
#[derive(Debug)]
pub(crate) struct Failure(pub(crate) picache_status);

impl Failure {
    /// Puts `place` in front of the message.
    #[cold]
    pub(crate) fn within(self, place: impl Display) -> Failure {
        fail(self.0, format_args!("{place}: {}", last_message()))
    }
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

#[cold]
pub(crate) fn fail(status: picache_status, message: impl Display) -> Failure {
    set_last_message(&message.to_string());
    Failure(status)
}

pub(crate) fn invalid(message: impl Display) -> Failure {
    fail(PICACHE_ERROR_INVALID_ARGUMENT, message)
}

pub(crate) fn unknown(what: &str, value: u32) -> Failure {
    invalid(format_args!("{value} is not a known {what}"))
}

/// Refuses flags outside `known`, and gives a test for the rest.
pub(crate) fn flags(what: &str, given: u32, known: u32) -> Result<impl Fn(u32) -> bool + use<>> {
    match given & !known {
        0 => Ok(move |flag| given & flag != 0),
        rest => Err(invalid(format_args!("{rest:#x} is not a known {what} flag"))),
    }
}

pub(crate) fn narrow<T: TryFrom<F>, F: Copy + Display>(what: &str, value: F) -> Result<T> {
    T::try_from(value).map_err(|_| {
        let bits = 8 * size_of::<T>();
        fail(
            PICACHE_ERROR_OUT_OF_RANGE,
            format_args!("{what} is {value}, which is past {bits} bits"),
        )
    })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let status = match error {
            Error::InvalidKey { .. } => PICACHE_ERROR_INVALID_KEY,
            Error::InvalidConvention { .. } => PICACHE_ERROR_INVALID_CONVENTION,
            Error::InvalidTables { .. } => PICACHE_ERROR_INVALID_TABLES,
            Error::InvalidHandler { .. } => PICACHE_ERROR_INVALID_HANDLER,
            Error::InvalidGate { .. } => PICACHE_ERROR_INVALID_GATE,
            Error::StaleCase => PICACHE_ERROR_STALE_CASE,
            Error::FamilyInUse { .. } => PICACHE_ERROR_FAMILY_IN_USE,
            Error::OutOfRange { .. } => PICACHE_ERROR_OUT_OF_RANGE,
            Error::NotACall { .. } => PICACHE_ERROR_NOT_A_CALL,
            Error::AlreadyAttached { .. } => PICACHE_ERROR_ALREADY_ATTACHED,
            Error::OutOfReach { .. } => PICACHE_ERROR_OUT_OF_REACH,
            Error::BudgetExhausted { .. } => PICACHE_ERROR_BUDGET_EXHAUSTED,
            Error::WrongOwner { .. } => PICACHE_ERROR_WRONG_OWNER,
            Error::Os { .. } => PICACHE_ERROR_OS,
            Error::PatchesIgnored => PICACHE_ERROR_PATCHES_IGNORED,
            Error::LookupOnly => PICACHE_ERROR_LOOKUP_ONLY,
            Error::UnsupportedPlatform => PICACHE_ERROR_UNSUPPORTED_PLATFORM,
            _ => PICACHE_ERROR_INTERNAL,
        };
        fail(status, error)
    }
}

/// Runs `body` and turns a panic into a status. It must never span a resolver.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> picache_status {
    unguarded(|| {
        let outcome = sanitizer::hide_from_sanitizer(|| catch_unwind(AssertUnwindSafe(body)));
        outcome.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(fail(PICACHE_ERROR_INTERNAL, format_args!("picache panicked: {text}")))
        })
    })
}

/// For lookups, whose resolver may throw or `longjmp` through the frame.
#[inline(always)]
pub(crate) fn unguarded(body: impl FnOnce() -> Result<()>) -> picache_status {
    body().map_or_else(|Failure(status)| status, |()| PICACHE_OK)
}

/// Why this thread's latest failed call failed, or "". The text lasts until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn picache_last_error() -> *const c_char {
    LAST_ERROR.with(Cell::as_ptr).cast()
}

/// The library's version, as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn picache_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("lost {}", "\0it".to_owned())), PICACHE_ERROR_INTERNAL);
        assert_eq!(last_message(), "picache panicked: lost  it");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        // Each takes two bytes, so the last one that starts within the room does not end there.
        invalid("é".repeat(MESSAGE_CAPACITY));
        assert_eq!(last_message(), "é".repeat(MESSAGE_CAPACITY / 2 - 1));
    }
}
