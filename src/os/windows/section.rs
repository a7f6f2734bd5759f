//! Memory that the paging file backs, its views, and the system calls on them.

use std::ops::Range;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::ptr::null;

use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP, FILE_MAP_EXECUTE, FILE_MAP_READ, FILE_MAP_WRITE, MEM_RESET,
    MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFileEx, PAGE_EXECUTE_READWRITE, PAGE_READWRITE,
    SEC_COMMIT, UnmapViewOfFile, VirtualAlloc, VirtualUnlock,
};

use super::refused;
use crate::types::error::Error;

/// It has no name, and no child inherits it. Its views outlive it.
pub struct Section {
    handle: OwnedHandle,
    len: u64,
}

impl Section {
    /// All of it is committed, so no later write can fail. A page takes memory once it is touched.
    pub fn new(len: u64) -> Result<Section, Error> {
        // The most that a view may ask for. None asks for all of it.
        let protection = PAGE_EXECUTE_READWRITE | SEC_COMMIT;
        let (high, low) = ((len >> 32) as u32, len as u32);
        // SAFETY: the null pointers ask for defaults, and the handle is new, so it is ours to close.
        let handle = unsafe {
            let file = INVALID_HANDLE_VALUE;
            let handle = CreateFileMappingW(file, null(), protection, high, low, null());
            HandleOrNull::from_raw_handle(handle)
        };
        Ok(Section { handle: handle.try_into().map_err(|_| refused("CreateFileMappingW"))?, len })
    }

    /// At `address`, or anywhere if that is zero.
    pub fn executable_view(&self, address: u64) -> Result<View, Error> {
        self.view(FILE_MAP_READ | FILE_MAP_EXECUTE, address)
    }

    /// Likewise.
    pub fn writable_view(&self, address: u64) -> Result<View, Error> {
        self.view(FILE_MAP_WRITE, address)
    }

    fn view(&self, access: FILE_MAP, address: u64) -> Result<View, Error> {
        let (handle, len) = (self.handle.as_raw_handle(), self.len);
        // SAFETY: the call fails rather than replace another mapping.
        let view = unsafe { MapViewOfFileEx(handle, access, 0, 0, len as usize, address as _) };
        match view.Value as u64 {
            0 => Err(refused("MapViewOfFileEx")),
            start => Ok(View { start, len }),
        }
    }
}

/// Unmapped on drop.
pub struct View {
    pub start: u64,
    pub len: u64,
}

impl View {
    /// Says that the pages at these offsets need never be written to the paging file. A view's pages
    /// cannot be decommitted.
    ///
    /// # Safety
    /// The view is writable, and nothing reads those bytes before it has written them again.
    pub unsafe fn reset(&self, Range { start, end }: Range<u64>) -> bool {
        let (at, len) = ((self.start + start) as *const _, (end - start) as usize);
        // SAFETY: the caller has given up what the pages hold. The protection is ignored.
        !unsafe { VirtualAlloc(at, len, MEM_RESET, PAGE_READWRITE) }.is_null()
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view is ours. If the call fails it leaks, which harms nothing.
        unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.start as *mut _ }) };
    }
}

/// Takes the pages at these addresses out of the working set. What they hold is unchanged.
pub fn evict(Range { start, end }: Range<u64>) {
    if start < end {
        // SAFETY: it changes no memory. This is what the call is documented to do with pages that are
        // not locked, though it reports a failure.
        unsafe { VirtualUnlock(start as *const _, (end - start) as usize) };
    }
}
