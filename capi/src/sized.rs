//! Structs that start with their size, so that either side can be the newer one.

use std::ptr::NonNull;

use crate::pointer::required;
use crate::status::*;

/// Far more than any struct will need, so a larger size was never initialised.
const MAX_SIZE: usize = 4096;

/// # Safety
/// The type is `repr(C)`, starts with `size: usize`, and is valid for any bits. It has no padding,
/// unless only [`read_copy`] takes it.
pub(crate) unsafe trait Growable: Sized {
    /// Its size in the first release. A struct that grows sets this, as a test checks.
    const FIRST_SIZE: usize = size_of::<Self>();
}

/// # Safety
/// Unless it is null, `from` points to a struct with its size set.
unsafe fn size_at<T: Growable>(name: &str, from: *const T) -> Result<usize> {
    // SAFETY: the caller vouches for the struct, whose first field this is.
    let size = unsafe { required(name, NonNull::new(from.cast_mut()))?.cast::<usize>().read() };
    if size < T::FIRST_SIZE || size > MAX_SIZE || size % size_of::<usize>() != 0 {
        return Err(invalid(format_args!(
            "`{name}->size` is {size}; set it to the struct's sizeof"
        )));
    }
    Ok(size)
}

/// Fields that an older caller lacks are zero. Those that only a newer caller has must be.
///
/// # Safety
/// Unless it is null, `from` points to as many bytes as its size says.
pub(crate) unsafe fn read<T: Growable>(name: &str, from: *const T) -> Result<T> {
    // SAFETY: the caller vouches for the bytes.
    let given = unsafe { std::slice::from_raw_parts(from.cast::<u8>(), size_at(name, from)?) };
    let (known, newer) = given.split_at(given.len().min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        let message = format_args!("`{name}` sets a field that this version of picache lacks");
        return Err(fail(PICACHE_ERROR_NEWER_OPTION, message));
    }
    let mut value = zeroed::<T>();
    // SAFETY: the bytes fit, and any are valid.
    unsafe { known.as_ptr().copy_to_nonoverlapping((&raw mut value).cast(), known.len()) };
    Ok(value)
}

/// As [`read`], with null for the defaults.
///
/// # Safety
/// As for [`read`].
pub(crate) unsafe fn read_or_default<T: Growable>(name: &str, from: *const T) -> Result<T> {
    // SAFETY: the caller vouches for it.
    if from.is_null() { Ok(zeroed()) } else { unsafe { read(name, from) } }
}

/// For a caller's copy of a struct that it was shown. That keeps the library's size, though an older
/// header makes it shorter, so no more than `most` bytes are read. The rest are zero.
///
/// # Safety
/// Unless it is null, `from` points to `most` bytes, or as many as its size says if that is fewer.
pub(crate) unsafe fn read_copy<T: Growable>(name: &str, from: *const T, most: usize) -> Result<T> {
    let mut value = zeroed::<T>();
    // SAFETY: the caller vouches for the bytes, they fit, and any are valid.
    unsafe {
        let len = size_at(name, from)?.min(most).min(size_of::<T>());
        from.cast::<u8>().copy_to_nonoverlapping((&raw mut value).cast(), len);
    }
    Ok(value)
}

fn zeroed<T: Growable>() -> T {
    // SAFETY: any bits are valid.
    unsafe { std::mem::zeroed() }
}

/// Fills in the fields that both sides have, zeroes a newer caller's others, and keeps the size.
///
/// # Safety
/// Unless it is null, `out` points to as many writable bytes as its size says.
pub(crate) unsafe fn write<T: Growable>(out: *mut T, value: &T) -> Result<()> {
    // SAFETY: the caller vouches for `size` bytes, and no more than a `T` is read.
    unsafe {
        let size = size_at("out", out)?;
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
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
        use crate::{describe, engine, family, invalidate, observe, site};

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
        ];
        assert_eq!(sizes, [40, 80, 56, 72, 48, 72, 40, 368, 56]);
    }

    #[test]
    fn what_lies_past_an_older_callers_struct_is_left_alone() {
        const WORD: usize = size_of::<usize>();
        #[derive(Debug, PartialEq)]
        #[repr(C)]
        struct Grown([usize; 3]);
        // SAFETY: it is three words, and the first is its size.
        unsafe impl Growable for Grown {
            const FIRST_SIZE: usize = 2 * WORD;
        }
        let mut older = Grown([2 * WORD, 1, 99]);
        // SAFETY: `older` has more bytes than its size says.
        unsafe {
            assert_eq!(read("older", &older).ok(), Some(Grown([2 * WORD, 1, 0])));
            assert!(write(&mut older, &Grown([3 * WORD, 2, 3])).is_ok());
        }
        assert_eq!(older, Grown([2 * WORD, 2, 99]));
    }
}
