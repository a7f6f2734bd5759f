//! Copies structs that start with their size to and from C.
//!
//! Such a struct can grow at its end. The caller's header may be older or newer than the library, so
//! the caller's struct may be shorter or longer than ours, and only its `size` field says which.
//!
//! In each function, `name` is what the header calls the struct's parameter, for an error's message.

use std::ptr;

use crate::pointer::null_error;
use crate::status::*;

/// The largest `size` that is accepted. It is far more than any struct will need, so a larger value
/// means that the caller never set the field.
const MAX_SIZE: usize = 4096;

/// A struct of the C API that can gain fields at its end.
///
/// # Safety
/// The type is `repr(C)`, its first field is `size: usize`, and any bytes are a valid value of it.
pub(crate) unsafe trait Growable: Sized {
    /// The struct's size in the release that introduced it, which is the smallest `size` accepted.
    ///
    /// When a struct first grows, set this to the offset of its first new field. Otherwise every binary
    /// that was built with an older header would be refused. A test below pins each value.
    const FIRST_SIZE: usize = size_of::<Self>();
}

/// Reads the `size` field of a caller's struct, and refuses a size that no header could have given.
///
/// # Safety
/// Unless it is null, `given` points to a readable `size` field.
unsafe fn checked_size<T: Growable>(name: &str, given: *const T) -> Result<usize> {
    if given.is_null() {
        return Err(null_error(name));
    }
    // SAFETY: the pointer is not null, and `size` is the first field of every `Growable`.
    let size = unsafe { given.cast::<usize>().read() };
    if size < T::FIRST_SIZE || size > MAX_SIZE || size % size_of::<usize>() != 0 {
        return Err(invalid(format_args!(
            "`{name}->size` is {size}; set it to the struct's sizeof"
        )));
    }
    Ok(size)
}

/// Copies in a struct that the caller filled in.
///
/// Fields that an older caller lacks become zero. If a newer caller has set a field that this library
/// lacks, the struct is refused, so that no option is silently ignored.
///
/// # Safety
/// Unless it is null, `given` points to as many initialised bytes as its `size` says.
pub(crate) unsafe fn read<T: Growable>(name: &str, given: *const T) -> Result<T> {
    // SAFETY: a struct that is not null has at least its `size` field.
    let size = unsafe { checked_size(name, given) }?;
    if size > size_of::<T>() {
        // SAFETY: the pointer is not null, so it points to `size` initialised bytes.
        let bytes = unsafe { std::slice::from_raw_parts(given.cast::<u8>(), size) };
        let newer_fields = &bytes[size_of::<T>()..];
        if newer_fields.iter().any(|&byte| byte != 0) {
            let message = format_args!("`{name}` sets a field that this version of picache lacks");
            return Err(fail(PICACHE_ERROR_NEWER_OPTION, message));
        }
    }
    // SAFETY: the pointer is not null, so it points to `size` bytes.
    Ok(unsafe { copy_start(given, size) })
}

/// As [`read`], for an optional struct. Null gives all zeros, which means every default.
///
/// # Safety
/// Unless it is null, `given` points to as many initialised bytes as its `size` says.
pub(crate) unsafe fn read_or_default<T: Growable>(name: &str, given: *const T) -> Result<T> {
    if given.is_null() {
        return Ok(zeroed());
    }
    // SAFETY: the pointer is not null, so it points to as many bytes as its `size` says.
    unsafe { read(name, given) }
}

/// As [`read`], for each of an array of `len` structs, which `convert` then checks. The array may be
/// null if it is empty. An error's message says which item it is about.
///
/// The caller's header decides how far apart the structs are, so that is the `size` of the first.
///
/// # Safety
/// Unless it is null, `given` points to `len` structs, each of as many initialised bytes as the first
/// one's `size` says.
pub(crate) unsafe fn read_each<T: Growable, Converted>(
    name: &str,
    given: *const T,
    len: usize,
    convert: impl Fn(T) -> Result<Converted>,
) -> Result<Vec<Converted>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: an array that is not null or empty has at least the `size` field of its first struct.
    let stride = unsafe { checked_size(name, given) }?;
    if len > isize::MAX as usize / stride {
        return Err(invalid(format_args!("`{name}` cannot have {len} items")));
    }
    let read_one = |index: usize| {
        // SAFETY: the array has `len` structs of `stride` bytes, and each starts with its `size`.
        let (item, size) = unsafe {
            let item = given.byte_add(index * stride);
            (item, item.cast::<usize>().read())
        };
        if size != stride {
            return Err(invalid(format_args!(
                "`size` is {size}, but the first item's is {stride}"
            )));
        }
        // SAFETY: the struct has `stride` bytes, which is what its `size` says.
        convert(unsafe { read(name, item) }?)
    };
    let mut converted = Vec::with_capacity(len);
    for index in 0..len {
        let item =
            read_one(index).map_err(|error| error.within(format_args!("{name}[{index}]")))?;
        converted.push(item);
    }
    Ok(converted)
}

/// Copies in a struct that the library showed to a callback, and that the caller has kept a copy of.
///
/// The library wrote the `size` of such a struct. If the caller's header is older than the library, the
/// copy is shorter than its `size` says, and [`read`] would run past its end. So this reads no more
/// than `most` bytes, which is a length that every caller's copy has. The other fields become zero.
///
/// # Safety
/// Unless it is null, `given` points to `most` bytes, or as many as its `size` says if that is fewer.
pub(crate) unsafe fn read_copy<T: Growable>(name: &str, given: *const T, most: usize) -> Result<T> {
    // SAFETY: a struct that is not null has at least its `size` field.
    let size = unsafe { checked_size(name, given) }?;
    // SAFETY: the pointer is not null, so it points to the lesser of `size` and `most` bytes.
    Ok(unsafe { copy_start(given, size.min(most)) })
}

/// Makes a `T` from as many of the first `len` bytes at `given` as fit. The rest of it is zero.
///
/// # Safety
/// `given` points to `len` readable bytes.
unsafe fn copy_start<T: Growable>(given: *const T, len: usize) -> T {
    let mut value = zeroed::<T>();
    let len = len.min(size_of::<T>());
    // SAFETY: both structs have `len` bytes, and any bytes are a valid `Growable`.
    unsafe { ptr::copy_nonoverlapping(given.cast::<u8>(), (&raw mut value).cast::<u8>(), len) };
    value
}

fn zeroed<T: Growable>() -> T {
    // SAFETY: any bytes are a valid `Growable`, zeros included.
    unsafe { std::mem::zeroed() }
}

/// Copies a result out to a caller's struct, whose `size` stays as the caller set it.
///
/// An older caller gets only the fields that it has. A newer caller's extra fields become zero.
///
/// # Safety
/// Unless it is null, `out` points to as many writable bytes as its `size` says.
pub(crate) unsafe fn write<T: Growable>(out: *mut T, value: &T) -> Result<()> {
    // SAFETY: a struct that is not null has at least its `size` field.
    let size = unsafe { checked_size("out", out) }?;
    let shared_len = size.min(size_of::<T>());
    // SAFETY: `out` has `size` writable bytes, which include the `size` field. `value` has at least
    // `shared_len` bytes.
    unsafe {
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>().copy_from(ptr::from_ref(value).cast(), shared_len);
        out.cast::<usize>().write(size);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_pointer_width = "64")]
    fn the_first_releases_sizes_stay_acceptable() {
        use crate::{describe, engine, family, invalidate, observe, site, slot_options};

        let sizes = [
            engine::picache_engine_options::FIRST_SIZE,
            family::picache_family_options::FIRST_SIZE,
            describe::picache_convention::FIRST_SIZE,
            describe::picache_tables::FIRST_SIZE,
            site::picache_site_options::FIRST_SIZE,
            invalidate::picache_scope::FIRST_SIZE,
            observe::picache_profile::FIRST_SIZE,
            observe::picache_stats::FIRST_SIZE,
            observe::picache_case::FIRST_SIZE,
            slot_options::picache_slot_options::FIRST_SIZE,
        ];
        assert_eq!(sizes, [40, 80, 56, 72, 48, 72, 40, 368, 56, 80]);
    }

    #[test]
    fn what_lies_past_an_older_callers_struct_is_left_alone() {
        const FIELD: usize = size_of::<usize>();
        #[derive(Debug, PartialEq)]
        #[repr(C)]
        struct Grown([usize; 3]);
        // SAFETY: it is three integers, and the first is its size.
        unsafe impl Growable for Grown {
            const FIRST_SIZE: usize = 2 * FIELD;
        }
        let mut older = Grown([2 * FIELD, 1, 99]);
        // SAFETY: `older` has more bytes than its size says.
        unsafe {
            assert_eq!(read("older", &older).ok(), Some(Grown([2 * FIELD, 1, 0])));
            assert!(write(&mut older, &Grown([3 * FIELD, 2, 3])).is_ok());
        }
        assert_eq!(older, Grown([2 * FIELD, 2, 99]));
    }
}
