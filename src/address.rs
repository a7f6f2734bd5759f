//! Addresses of machine code.
//!
//! The VM sees a [`CodePtr`]. Inside the library each byte of code memory has two addresses, which
//! must not be confused, since that memory is mapped once to run and once to be written.

use std::fmt;
use std::ops::{Add, Sub};

/// Machine code that can be called.
///
/// Any raw pointer converts to one, as in `f as *const ()`. But Rust may give one function two
/// addresses, or two functions with the same body one, so that does not name a method: a
/// [`retarget`](crate::Family::retarget), a [`replace`](crate::Family::replace) or a
/// [`Scope::target`](crate::Scope::target) could miss it, or hit another. Take the address once and
/// keep it with the method, and tell methods apart by a [data word](crate::Action::call_with) or a
/// [token](crate::Action::depends_on).
///
/// No platform of today's signs code pointers; on one that does, `as_ptr` is the plain address and
/// `cast` is callable.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CodePtr(pub(crate) u64);

impl CodePtr {
    /// The code's first byte.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.0 as *const u8
    }

    /// The code's address as a number, to emit or to compare with a program counter.
    #[inline]
    pub fn addr(self) -> usize {
        self.0 as usize
    }

    /// Turns the address into a function pointer of type `F`.
    ///
    /// # Safety
    /// `F` is a function pointer type, and the code has that signature for as long as the pointer
    /// is called. If the code is a site's entry or holds an attached call, every call also meets
    /// [the conditions for calling a site](crate#calling-a-site).
    #[inline]
    pub unsafe fn cast<F: Copy>(self) -> F {
        const { assert!(size_of::<F>() == size_of::<*const u8>(), "F must be a function pointer") };
        // SAFETY: the sizes agree, and the caller vouches for the type.
        unsafe { std::mem::transmute_copy(&self.as_ptr()) }
    }
}

impl<T> From<*const T> for CodePtr {
    #[inline]
    fn from(code: *const T) -> CodePtr {
        CodePtr(code as u64)
    }
}

impl<T> From<*mut T> for CodePtr {
    #[inline]
    fn from(code: *mut T) -> CodePtr {
        CodePtr(code as u64)
    }
}

impl fmt::Debug for CodePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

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

#[allow(dead_code, reason = "only an OS that runs machine code uses it")]
impl WritableAddr {
    pub fn new(address: *mut u8) -> WritableAddr {
        WritableAddr(address)
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.0
    }
}
