//! Why a request was refused.

use std::fmt;
use std::ops::RangeInclusive;

/// Why a request was refused. The engine stays usable after any of these.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// No stub could compute this [`Key`](crate::Key).
    #[non_exhaustive]
    InvalidKey {
        /// What is wrong, for a person to read.
        why: &'static str,
    },
    /// No stub could follow this [`Convention`](crate::Convention).
    #[non_exhaustive]
    InvalidConvention {
        /// What is wrong, for a person to read.
        why: &'static str,
    },
    /// The [`Tables`](crate::Tables) are impossible, or lack what a site asks of them.
    #[non_exhaustive]
    InvalidTables {
        /// What is wrong, for a person to read.
        why: &'static str,
    },
    /// No stub could run this [`Program`](crate::Program), or [`Family::run`](crate::Family::run)
    /// lacks a value that it reads.
    #[non_exhaustive]
    InvalidHandler {
        /// What is wrong, for a person to read.
        why: &'static str,
    },
    /// The gate or inline slot is impossible as it was described.
    #[non_exhaustive]
    InvalidGate {
        /// What is wrong, for a person to read.
        why: &'static str,
    },
    /// The code that a [`CodeBuilder`](crate::CodeBuilder) was given is not what it has recorded.
    #[non_exhaustive]
    InvalidCode {
        /// What is wrong, for a person to read.
        why: &'static str,
        /// The offset of the call, slot or watchpoint that is wrong.
        offset: usize,
    },
    /// Machine code cannot call through a family that has
    /// [no resolver](crate::Engine::family_without_resolver).
    NoResolver,
    /// An invalidation may have removed the case since it was read. Read it again.
    StaleCase,
    /// A number is past one of the library's limits.
    #[non_exhaustive]
    OutOfRange {
        /// What the number means.
        what: &'static str,
        /// The number given.
        value: u64,
        /// The numbers allowed.
        allowed: RangeInclusive<u64>,
    },
    /// There is no direct call or jump at the address.
    #[non_exhaustive]
    NotACall {
        /// The address given.
        address: usize,
    },
    /// The bytes at the address belong to a call, an inline slot or a watchpoint that is attached.
    #[non_exhaustive]
    AlreadyAttached {
        /// The attached call.
        address: usize,
    },
    /// No code memory can be placed within branch range of the address.
    #[non_exhaustive]
    OutOfReach {
        /// The call to be attached.
        address: usize,
    },
    /// Code memory is full. [`Engine::reclaim`](crate::Engine::reclaim) may make room.
    #[non_exhaustive]
    BudgetExhausted {
        /// The engine's budget in bytes.
        budget: usize,
    },
    /// A handle belongs to another engine or family.
    #[non_exhaustive]
    WrongOwner {
        /// What is wrong, for a person to read.
        why: &'static str,
    },
    /// The operating system refused a call.
    #[non_exhaustive]
    Os {
        /// The name of the call.
        call: &'static str,
        /// Its `errno`, or on Windows its `GetLastError` code.
        errno: i32,
    },
    /// This host went on running old code after a patch, as Rosetta does, QEMU 7.2 for aarch64, and
    /// valgrind without `--smc-check=all`.
    PatchesIgnored,
    /// The engine was built [for lookups](crate::EngineBuilder::build_for_lookups).
    LookupOnly,
    /// There is no machine-code backend for this operating system and processor.
    UnsupportedPlatform,
    /// The family cannot be [retired](crate::Family::retire) yet.
    #[non_exhaustive]
    FamilyInUse {
        /// What it still has, for a person to read.
        why: &'static str,
    },
}

impl Error {
    /// Fails unless `value` is in `allowed`. `what` says what the number means, for the message.
    pub(crate) fn check_range(
        what: &'static str,
        value: u64,
        allowed: RangeInclusive<u64>,
    ) -> Result<(), Error> {
        if allowed.contains(&value) {
            return Ok(());
        }
        Err(Error::OutOfRange { what, value, allowed })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::InvalidKey { why } => write!(f, "invalid key: {why}"),
            Error::InvalidConvention { why } => write!(f, "invalid convention: {why}"),
            Error::InvalidTables { why } => write!(f, "invalid tables: {why}"),
            Error::InvalidHandler { why } => write!(f, "invalid handler: {why}"),
            Error::InvalidGate { why } => write!(f, "invalid gate: {why}"),
            Error::InvalidCode { why, offset } => {
                write!(f, "invalid code at offset {offset}: {why}")
            }
            Error::NoResolver => {
                f.write_str("the family has no resolver, so machine code cannot call its sites")
            }
            Error::StaleCase => f.write_str("the case may have been invalidated since it was read"),
            Error::OutOfRange { what, value, allowed } => {
                let least = allowed.start();
                let most = allowed.end();
                write!(f, "{what} is {value}, but must be from {least} to {most}")
            }
            Error::NotACall { address } => write!(f, "no direct call or jump at {address:#x}"),
            Error::AlreadyAttached { address } => {
                write!(f, "the call at {address:#x} is already attached")
            }
            Error::OutOfReach { address } => {
                write!(f, "no room for code memory within branch range of {address:#x}")
            }
            Error::BudgetExhausted { budget } => {
                write!(f, "the budget of {budget} bytes of code memory is used up")
            }
            Error::FamilyInUse { why } => write!(f, "the family is in use: {why}"),
            Error::WrongOwner { why } => f.write_str(why),
            Error::Os { call, errno } => {
                write!(f, "{call} failed: {}", std::io::Error::from_raw_os_error(*errno))
            }
            Error::PatchesIgnored => f.write_str(
                "this host runs stale code after a patch; give valgrind --smc-check=all, \
                 use a newer emulator than QEMU 7.2, or use lookup",
            ),
            Error::LookupOnly => f.write_str("the engine is lookup-only and has no machine code"),
            Error::UnsupportedPlatform => {
                f.write_str("machine code needs Linux on x86-64 or aarch64, or Windows on x86-64; lookup works here")
            }
        }
    }
}

impl std::error::Error for Error {}
