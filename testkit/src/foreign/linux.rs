//! One piece of memory at two addresses, on Linux.

/// The executable view, at `address` if that is free, and the writable one.
pub fn map(address: usize, len: usize) -> Option<[usize; 2]> {
    // SAFETY: only new mappings of a new file are made, and only those are unmapped.
    unsafe {
        let fd = libc::memfd_create(c"vm".as_ptr(), libc::MFD_CLOEXEC);
        assert!(fd >= 0 && libc::ftruncate(fd, len as i64) == 0);
        let views = [(address, libc::PROT_EXEC), (0, libc::PROT_WRITE)].map(|(hint, access)| {
            let flags = libc::MAP_SHARED;
            let view = libc::mmap(hint as *mut _, len, libc::PROT_READ | access, flags, fd, 0);
            assert_ne!(view, libc::MAP_FAILED);
            view as usize
        });
        libc::close(fd);
        if views[0] != address {
            for view in views {
                unmap(view, len);
            }
            return None;
        }
        Some(views)
    }
}

/// # Safety
/// The view is from [`map`], and is no longer used.
pub unsafe fn unmap(view: usize, len: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe { libc::munmap(view as *mut _, len) };
}
