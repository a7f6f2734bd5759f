//! Memory that the paging file backs, its views, and the system calls on them.

use std::ops::Range;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::ptr::null;

use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP, FILE_MAP_EXECUTE, FILE_MAP_READ, FILE_MAP_WRITE, MEM_COMMIT,
    MEM_RESET, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFileEx, PAGE_EXECUTE_READ,
    PAGE_EXECUTE_READWRITE, PAGE_PROTECTION_FLAGS, PAGE_READWRITE, SEC_RESERVE, UnmapViewOfFile,
    VirtualAlloc, VirtualUnlock,
};

use super::refused;
use crate::error::Error;

/// Memory that can be mapped more than once. It has no name, and no child process inherits it. Its
/// views keep the memory alive after this handle is closed.
pub struct Section {
    handle: OwnedHandle,
    len: u64,
}

impl Section {
    /// Reserves `len` bytes. No page counts against the commit limit, or can be touched, until
    /// [`SectionView::commit`].
    pub fn new(len: u64) -> Result<Section, Error> {
        // This is the most that a view may ask for. No view asks for both writing and execution.
        let protection = PAGE_EXECUTE_READWRITE | SEC_RESERVE;
        let high = (len >> 32) as u32;
        let low = len as u32;
        // SAFETY: the null pointers ask for defaults, and the handle is new, so it is ours to
        // close.
        let handle = unsafe {
            let file = INVALID_HANDLE_VALUE;
            let handle = CreateFileMappingW(file, null(), protection, high, low, null());
            HandleOrNull::from_raw_handle(handle)
        };
        Ok(Section { handle: handle.try_into().map_err(|_| refused("CreateFileMappingW"))?, len })
    }

    /// Maps the section to be run: at `address`, or anywhere if that is zero.
    pub fn executable_view(&self, address: u64) -> Result<SectionView, Error> {
        self.view(FILE_MAP_READ | FILE_MAP_EXECUTE, PAGE_EXECUTE_READ, address)
    }

    /// Maps the section to be written: at `address`, or anywhere if that is zero.
    pub fn writable_view(&self, address: u64) -> Result<SectionView, Error> {
        self.view(FILE_MAP_WRITE, PAGE_READWRITE, address)
    }

    fn view(
        &self,
        access: FILE_MAP,
        protection: PAGE_PROTECTION_FLAGS,
        address: u64,
    ) -> Result<SectionView, Error> {
        let handle = self.handle.as_raw_handle();
        let len = self.len;
        // SAFETY: the call fails rather than replace another mapping.
        let view = unsafe { MapViewOfFileEx(handle, access, 0, 0, len as usize, address as _) };
        match view.Value as u64 {
            0 => Err(refused("MapViewOfFileEx")),
            start => Ok(SectionView { start, len, protection }),
        }
    }
}

/// One mapping of a whole section. It is unmapped on drop.
pub struct SectionView {
    pub start: u64,
    pub len: u64,
    /// The protection that its pages have once they are committed.
    protection: PAGE_PROTECTION_FLAGS,
}

impl SectionView {
    /// Commits the pages at these offsets, so that no later access can fail. They count against the
    /// commit limit once, however many views commit them.
    pub fn commit(&self, offsets: Range<u64>) -> Result<(), Error> {
        assert!(offsets.end <= self.len);
        let at = (self.start + offsets.start) as *const _;
        let len = (offsets.end - offsets.start) as usize;
        // SAFETY: the pages are this view's. One that is committed already keeps what it holds.
        match unsafe { VirtualAlloc(at, len, MEM_COMMIT, self.protection) } as u64 {
            0 => Err(refused("VirtualAlloc")),
            _ => Ok(()),
        }
    }

    /// Tells the system that the pages at these offsets need never be written to the paging file,
    /// and returns whether it agreed. This is the nearest that a view comes to decommitting pages.
    ///
    /// # Safety
    /// The view is writable, and nothing reads those bytes before it has written them again.
    pub unsafe fn reset(&self, offsets: Range<u64>) -> bool {
        let at = (self.start + offsets.start) as *const _;
        let len = (offsets.end - offsets.start) as usize;
        // SAFETY: the caller has given up what the pages hold. The protection is ignored.
        !unsafe { VirtualAlloc(at, len, MEM_RESET, PAGE_READWRITE) }.is_null()
    }
}

impl Drop for SectionView {
    fn drop(&mut self) {
        // SAFETY: the view is ours. If the call fails it leaks, which harms nothing.
        unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.start as *mut _ }) };
    }
}

/// Takes the pages at these addresses out of the working set. What they hold is unchanged.
pub fn evict(pages: Range<u64>) {
    if !pages.is_empty() {
        // The call is documented to evict pages that are not locked, though it then reports a
        // failure.
        // SAFETY: it changes no memory.
        unsafe { VirtualUnlock(pages.start as *const _, (pages.end - pages.start) as usize) };
    }
}
