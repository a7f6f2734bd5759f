//! Tells a C caller why a call failed: the status codes, and each thread's last error message.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::fmt::Display;

use picache::Error;

/// PICACHE_OK, or one of PICACHE_ERROR_*. Later versions may add errors.
pub type picache_status = i32;

pub const PICACHE_OK: picache_status = 0;
/// A null pointer, an unknown constant or flag, or a bad `size`.
pub const PICACHE_ERROR_INVALID_ARGUMENT: picache_status = 1;
/// No stub could compute the key.
pub const PICACHE_ERROR_INVALID_KEY: picache_status = 2;
/// No stub could follow the convention, or no inline slot could use the registers in its options.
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
/// The family has PICACHE_FAMILY_NO_RESOLVER, and a lookup missed or machine code was to call a site.
pub const PICACHE_ERROR_NO_RESOLVER: picache_status = 23;
/// The code that a builder was given is not what it has recorded, or a label is not bound.
pub const PICACHE_ERROR_INVALID_CODE: picache_status = 24;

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

/// A copy of the message of this thread's latest error.
pub(crate) fn last_message() -> String {
    let bytes = LAST_ERROR.get();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// Records the message of this thread's latest error. A NUL in it becomes a space, so that C sees all
/// of it.
///
/// It is not inlined, so that the array is on the stack only while an error is recorded.
#[inline(never)]
fn set_last_message(message: &str) {
    let message = message.replace('\0', " ");
    let len = message.floor_char_boundary(MESSAGE_CAPACITY - 1);
    let mut bytes = [0; MESSAGE_CAPACITY];
    bytes[..len].copy_from_slice(&message.as_bytes()[..len]);
    LAST_ERROR.set(bytes);
}

/// The error of a failed call. It holds only the status, because [`fail`] has already recorded the
/// message. So it has no destructor, and is safe in a frame that a `longjmp` may skip.
#[derive(Debug)]
pub(crate) struct Failure(pub(crate) picache_status);

impl Failure {
    /// Adds where the error was found, such as "op 3", to the front of the recorded message.
    #[cold]
    pub(crate) fn within(self, place: impl Display) -> Failure {
        fail(self.0, format_args!("{place}: {}", last_message()))
    }
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Records `message` for picache_last_error, and returns the error.
#[cold]
pub(crate) fn fail(status: picache_status, message: impl Display) -> Failure {
    set_last_message(&message.to_string());
    Failure(status)
}

/// Fails with PICACHE_ERROR_INVALID_ARGUMENT.
pub(crate) fn invalid(message: impl Display) -> Failure {
    fail(PICACHE_ERROR_INVALID_ARGUMENT, message)
}

/// Fails because `value` is none of the constants for `what`, such as "kind of step".
pub(crate) fn unknown(what: &str, value: u32) -> Failure {
    invalid(format_args!("{value} is not a known {what}"))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let status = match error {
            Error::InvalidKey { .. } => PICACHE_ERROR_INVALID_KEY,
            Error::InvalidConvention { .. } => PICACHE_ERROR_INVALID_CONVENTION,
            Error::InvalidTables { .. } => PICACHE_ERROR_INVALID_TABLES,
            Error::InvalidHandler { .. } => PICACHE_ERROR_INVALID_HANDLER,
            Error::InvalidGate { .. } => PICACHE_ERROR_INVALID_GATE,
            Error::InvalidCode { .. } => PICACHE_ERROR_INVALID_CODE,
            Error::NoResolver => PICACHE_ERROR_NO_RESOLVER,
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
    fn a_long_message_is_cut_between_characters() {
        // Each character takes two bytes, and the room is an odd number, so the limit falls inside one.
        invalid("é".repeat(MESSAGE_CAPACITY));
        assert_eq!(last_message(), "é".repeat(MESSAGE_CAPACITY / 2 - 1));
    }
}
