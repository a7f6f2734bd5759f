//! One piece of memory at two addresses, on Windows.

use std::ptr::null;

use windows_sys::Win32::Foundation::{CloseHandle, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_EXECUTE, FILE_MAP_READ, FILE_MAP_WRITE,
    MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFileEx, PAGE_EXECUTE_READWRITE, UnmapViewOfFile,
};

/// The executable view, at `address` if that is free and a multiple of 64 KiB, and the writable one.
pub fn map(address: usize, len: usize) -> Option<[usize; 2]> {
    // SAFETY: only new views of a new section are made.
    unsafe {
        let size = len.try_into().unwrap();
        let section = CreateFileMappingW(
            INVALID_HANDLE_VALUE,
            null(),
            PAGE_EXECUTE_READWRITE,
            0,
            size,
            null(),
        );
        assert!(!section.is_null());
        let map = |at: usize, access| MapViewOfFileEx(section, access, 0, 0, len, at as _).Value;
        let executable = map(address, FILE_MAP_READ | FILE_MAP_EXECUTE);
        if executable.is_null() {
            CloseHandle(section);
            return None;
        }
        let writable = map(0, FILE_MAP_WRITE);
        CloseHandle(section);
        assert!(!writable.is_null());
        Some([executable as usize, writable as usize])
    }
}

/// # Safety
/// The view is from [`map`], and is no longer used.
pub unsafe fn unmap(view: usize, _len: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: view as *mut _ }) };
}
