//! Runs the body of an exported function, and hands its outcome to C as a status and a result.

use std::any::Any;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use crate::pointer::{array_mut, required};
use crate::status::*;

// The library's own module, which is not part of its public API.
#[path = "../../src/os/sanitizer.rs"]
mod sanitizer;

/// Runs `body`, and turns its result into a status.
///
/// It catches nothing, so a lookup can use it: a resolver may throw or `longjmp` through this frame.
#[inline(always)]
pub(crate) fn status_of(body: impl FnOnce() -> Result<()>) -> picache_status {
    match body() {
        Ok(()) => PICACHE_OK,
        Err(Failure(status)) => status,
    }
}

/// Runs `body` as [`status_of`] does, and turns a panic into PICACHE_ERROR_INTERNAL. It also hides
/// the body's work from ThreadSanitizer.
///
/// `body` must never call a resolver, because a C++ exception or a `longjmp` cannot pass
/// `catch_unwind`.
pub(crate) fn catch_panics(body: impl FnOnce() -> Result<()>) -> picache_status {
    status_of(|| match sanitizer::hide_from_sanitizer(|| catch_unwind(AssertUnwindSafe(body))) {
        Ok(result) => result,
        Err(panic) => {
            let message = panic_message(&*panic);
            Err(fail(PICACHE_ERROR_INTERNAL, format_args!("picache panicked: {message}")))
        }
    })
}

/// The message of a panic, whose payload is a `String` if it was formatted and a `&str` if not.
fn panic_message(payload: &(dyn Any + Send)) -> &str {
    if let Some(message) = payload.downcast_ref::<String>() {
        message
    } else if let Some(message) = payload.downcast_ref::<&str>() {
        message
    } else {
        "no message"
    }
}

/// The body of a function that has one result: runs `make`, and stores its value in `out`. A null
/// `out` is an error, and `make` then does not run.
pub(crate) fn produce<T>(
    out: Option<&mut MaybeUninit<T>>,
    make: impl FnOnce() -> Result<T>,
) -> picache_status {
    catch_panics(|| {
        let out = required("out", out)?;
        out.write(make()?);
        Ok(())
    })
}

/// The body of a function that makes a handle: boxes the value from `make`, and stores the box's
/// pointer in `out`. On an error it stores null.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> picache_status {
    create_raw(out, || Ok(Box::into_raw(Box::new(make()?))))
}

/// As [`create`], for a handle that is not a box, so `make` returns the pointer itself.
pub(crate) fn create_raw<T>(
    mut out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<*mut T>,
) -> picache_status {
    if let Some(out) = &mut out {
        out.write(ptr::null_mut());
    }
    produce(out, make)
}

/// Borrows the array `name`, in which a function is to store `len` handles, and fills it with nulls.
/// Those are what the caller finds after an error.
///
/// # Safety
/// Unless it is null, `handles` has room for `len` pointers, which nothing else uses while the slice is
/// in use.
pub(crate) unsafe fn clear_handles<'a, T>(
    name: &str,
    handles: *mut *mut T,
    len: usize,
) -> Result<&'a mut [MaybeUninit<*mut T>]> {
    // SAFETY: the array is null or has `len` writable items, which need not be initialised.
    let handles = unsafe { array_mut(name, handles.cast::<MaybeUninit<*mut T>>(), len) }?;
    handles.fill(MaybeUninit::new(ptr::null_mut()));
    Ok(handles)
}

/// The body of a function that frees a handle from [`create`]. Such a function returns no status, so
/// a panic in a destructor only sets the last error's message.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    catch_panics(|| {
        drop(handle);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(catch_panics(|| panic!("lost {}", "\0it".to_owned())), PICACHE_ERROR_INTERNAL);
        assert_eq!(last_message(), "picache panicked: lost  it");
    }
}
