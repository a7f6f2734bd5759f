//! Pointers from C, and results for it.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::Address;
use crate::status::*;

#[inline]
pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    #[cold]
    #[inline(never)]
    fn null(name: &str) -> Failure {
        invalid(format_args!("`{name}` is null"))
    }
    pointer.ok_or_else(|| null(name))
}

pub(crate) fn code_at(name: &str, address: Address) -> Result<*const u8> {
    required(name, (address != 0).then_some(address as *const u8))
}

/// Stores what `make` gives, which runs only if there is a place for it.
pub(crate) fn produce<T>(
    out: Option<&mut MaybeUninit<T>>,
    make: impl FnOnce() -> Result<T>,
) -> picache_status {
    guard(|| {
        required("out", out)?.write(make()?);
        Ok(())
    })
}

/// Stores a new handle, or null on an error.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> picache_status {
    create_raw(out, || Ok(Box::into_raw(Box::new(make()?))))
}

pub(crate) fn create_raw<T>(
    mut out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<*mut T>,
) -> picache_status {
    if let Some(out) = &mut out {
        out.write(ptr::null_mut());
    }
    produce(out, make)
}

pub(crate) fn free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

/// # Safety
/// Unless it is null, `items` points to `len` of them.
pub(crate) unsafe fn array<'a, T>(name: &str, items: *const T, len: usize) -> Result<&'a [T]> {
    // SAFETY: the caller vouches for the items.
    Ok(unsafe { slice::from_raw_parts(start_of(name, items.cast_mut(), len)?, len) })
}

/// # Safety
/// As for [`array`], and the items are writable and not otherwise in use.
pub(crate) unsafe fn array_mut<'a, T>(
    name: &str,
    items: *mut T,
    len: usize,
) -> Result<&'a mut [T]> {
    // SAFETY: the caller vouches for the items.
    Ok(unsafe { slice::from_raw_parts_mut(start_of(name, items, len)?, len) })
}

/// # Safety
/// Unless it is null, `start` points to a C string.
pub(crate) unsafe fn text<'a>(name: &str, start: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller vouches for the string.
    let text = unsafe { CStr::from_ptr(required(name, (!start.is_null()).then_some(start))?) };
    text.to_str().map_err(|_| invalid(format_args!("`{name}` is not UTF-8")))
}

/// A slice is never null, though an empty array from C may be.
fn start_of<T>(name: &str, items: *mut T, len: usize) -> Result<*mut T> {
    if len == 0 {
        return Ok(ptr::dangling_mut());
    }
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format_args!("`{name}` cannot have {len} items")));
    }
    required(name, (!items.is_null()).then_some(items))
}

/// Copies `bytes` out, if they fit.
///
/// # Safety
/// Unless it is null, `buffer` has `capacity` writable bytes.
pub(crate) unsafe fn fill(buffer: *mut u8, capacity: usize, bytes: &[u8]) -> Result<()> {
    if capacity < bytes.len() {
        let message = format_args!("the buffer has {capacity} bytes, and needs {}", bytes.len());
        return Err(fail(PICACHE_ERROR_BUFFER_TOO_SMALL, message));
    }
    let buffer = required("buffer", ptr::NonNull::new(buffer))?;
    // SAFETY: the caller vouches for the buffer, which is large enough.
    unsafe { bytes.as_ptr().copy_to_nonoverlapping(buffer.as_ptr(), bytes.len()) };
    Ok(())
}

/// A callback's context, which the library only hands back.
#[derive(Clone, Copy)]
pub(crate) struct Context(*mut std::ffi::c_void);

// SAFETY: it is never dereferenced here, and callbacks may run on any thread by the contract.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(context: *mut std::ffi::c_void) -> Context {
        Context(context)
    }

    pub(crate) fn get(self) -> *mut std::ffi::c_void {
        self.0
    }
}
