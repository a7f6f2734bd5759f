//! Checks the pointers that a C caller passes, and turns them into references, slices and strings.
//!
//! In each function, `name` is what the header calls the parameter or field. It goes in the message
//! of an error.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use crate::Address;
use crate::status::*;

/// Unwraps a nullable pointer, and refuses null.
#[inline]
pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| null_error(name))
}

/// Records the error for a null pointer. It is out of line, to keep formatting out of lookups.
#[cold]
#[inline(never)]
pub(crate) fn null_error(name: &str) -> Failure {
    invalid(format_args!("`{name}` is null"))
}

/// Turns the address of some code into a pointer, and refuses zero.
pub(crate) fn code_at(name: &str, address: Address) -> Result<*const u8> {
    if address == 0 {
        return Err(null_error(name));
    }
    Ok(address as *const u8)
}

/// Borrows a C array as a slice. The pointer may be null if the array is empty.
///
/// # Safety
/// Unless it is null, `items` points to `len` items, which nothing changes while the slice is in use.
pub(crate) unsafe fn array<'a, T>(name: &str, items: *const T, len: usize) -> Result<&'a [T]> {
    let start = slice_start(name, items.cast_mut(), len)?;
    // SAFETY: `start` is not null, and the length is not too great for a slice. Either the slice is
    // empty, or it is the `len` items that the caller provides.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// Borrows a C array as a mutable slice. The pointer may be null if the array is empty.
///
/// # Safety
/// Unless it is null, `items` points to `len` writable items, which nothing else uses while the slice
/// is in use.
pub(crate) unsafe fn array_mut<'a, T>(
    name: &str,
    items: *mut T,
    len: usize,
) -> Result<&'a mut [T]> {
    let start = slice_start(name, items, len)?;
    // SAFETY: `start` is not null, and the length is not too great for a slice. Either the slice is
    // empty, or it is the `len` items that the caller provides for our use alone.
    Ok(unsafe { slice::from_raw_parts_mut(start, len) })
}

/// The pointer from which to make a slice of a C array. An empty C array may be null, but a slice never
/// is, so an empty array gets a dangling pointer.
fn slice_start<T>(name: &str, items: *mut T, len: usize) -> Result<*mut T> {
    if len == 0 {
        return Ok(ptr::dangling_mut());
    }
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format_args!("`{name}` cannot have {len} items")));
    }
    if items.is_null() {
        return Err(null_error(name));
    }
    Ok(items)
}

/// Borrows a C string, and refuses one that is null or not UTF-8.
///
/// # Safety
/// Unless it is null, `start` points to a string that ends with a NUL, and that nothing changes while
/// the result is in use.
pub(crate) unsafe fn text<'a>(name: &str, start: *const c_char) -> Result<&'a str> {
    if start.is_null() {
        return Err(null_error(name));
    }
    // SAFETY: `start` is not null, so it points to a string that ends with a NUL.
    let text = unsafe { CStr::from_ptr(start) };
    text.to_str().map_err(|_| invalid(format_args!("`{name}` is not UTF-8")))
}

/// Copies `items` into a caller's buffer, which may be null if it has no capacity. If they do not all
/// fit, it copies nothing. `unit` is what the message calls them, such as "bytes".
///
/// # Safety
/// Unless it is null, `buffer` has `capacity` writable items.
pub(crate) unsafe fn fill<T: Copy>(
    buffer: *mut T,
    capacity: usize,
    items: &[T],
    unit: &str,
) -> Result<()> {
    if capacity < items.len() {
        let message = format_args!("the buffer has {capacity} {unit}, and needs {}", items.len());
        return Err(fail(PICACHE_ERROR_BUFFER_TOO_SMALL, message));
    }
    if capacity == 0 {
        return Ok(());
    }
    let buffer = required("buffer", NonNull::new(buffer))?;
    // SAFETY: the buffer is not null, and has room for the items. They are the library's own, so they
    // do not overlap it.
    unsafe { items.as_ptr().copy_to_nonoverlapping(buffer.as_ptr(), items.len()) };
    Ok(())
}

/// The context pointer of a callback that the library keeps. The wrapper lets a closure that must be
/// `Send` and `Sync` capture the pointer.
#[derive(Clone, Copy)]
pub(crate) struct Context(*mut c_void);

// SAFETY: the library never dereferences the pointer. It only passes it to the callback, which the
// header says may run on any thread.
unsafe impl Send for Context {}
// SAFETY: a shared `Context` gives only a copy of the pointer, which may go to any thread.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(context: *mut c_void) -> Context {
        Context(context)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}
