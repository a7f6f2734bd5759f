//! Code memory is mapped twice, so each byte has two addresses, which must not be confused.

use std::fmt;
use std::ops::{Add, Sub};

/// Where code runs. It can be read, and never written.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExecAddr(u64);

impl ExecAddr {
    pub const fn new(address: u64) -> ExecAddr {
        ExecAddr(address)
    }

    pub const fn get(self) -> u64 {
        self.0
    }

    pub fn as_ptr(self) -> *const u8 {
        self.0 as *const u8
    }

    pub fn distance(self, other: ExecAddr) -> u64 {
        self.0.abs_diff(other.0)
    }
}

impl Add<u64> for ExecAddr {
    type Output = ExecAddr;

    fn add(self, bytes: u64) -> ExecAddr {
        ExecAddr(self.0 + bytes)
    }
}

impl Sub<u64> for ExecAddr {
    type Output = ExecAddr;

    fn sub(self, bytes: u64) -> ExecAddr {
        ExecAddr(self.0 - bytes)
    }
}

impl Sub for ExecAddr {
    type Output = u64;

    fn sub(self, start: ExecAddr) -> u64 {
        self.0 - start.0
    }
}

impl fmt::Debug for ExecAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Where code is written. It never runs.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "only an OS that runs machine code reads it")]
pub struct WritableAddr(*mut u8);

#[allow(dead_code, reason = "as above")]
impl WritableAddr {
    pub fn new(address: *mut u8) -> WritableAddr {
        WritableAddr(address)
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.0
    }
}
