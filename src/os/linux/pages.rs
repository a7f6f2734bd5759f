//! Pages that we own, and the system calls on them.

use std::ops::Range;

use super::refused;
use crate::error::Error;

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
/// The flags for plain memory that costs nothing until it is touched.
pub const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// A range of address space that the engine has mapped. It is unmapped on drop.
pub struct Pages {
    pub start: u64,
    pub len: u64,
}

impl Pages {
    /// Maps new pages, at `hint` if that is free.
    pub fn map(hint: u64, len: u64, protection: i32, flags: i32, fd: i32) -> Result<Pages, Error> {
        debug_assert_eq!(flags & libc::MAP_FIXED, 0);
        // SAFETY: without MAP_FIXED no existing mapping is touched.
        match unsafe { libc::mmap(hint as *mut _, len as usize, protection, flags, fd, 0) } {
            libc::MAP_FAILED => Err(refused("mmap")),
            start => Ok(Pages { start: start as u64, len }),
        }
    }

    /// Maps inaccessible pages, at `hint` if that is free.
    pub fn reserve(hint: u64, len: u64) -> Result<Pages, Error> {
        Pages::map(hint, len, libc::PROT_NONE, PRIVATE, -1)
    }

    pub fn as_ptr(&self) -> *mut libc::c_void {
        self.start as *mut _
    }

    /// Maps something else at the same addresses.
    pub fn replace(&self, protection: i32, flags: i32, fd: i32) -> Result<(), Error> {
        let at = self.as_ptr();
        let flags = flags | libc::MAP_FIXED;
        // SAFETY: the pages that this replaces are ours.
        let mapped = unsafe { libc::mmap(at, self.len as usize, protection, flags, fd, 0) };
        if mapped == at { Ok(()) } else { Err(refused("mmap")) }
    }

    pub fn protect(&self, protection: i32) -> Result<(), Error> {
        // SAFETY: the pages are ours.
        match unsafe { libc::mprotect(self.as_ptr(), self.len as usize, protection) } {
            0 => Ok(()),
            _ => Err(refused("mprotect")),
        }
    }

    /// Sets whether a forked child gets these pages.
    pub fn set_inherited(&self, inherited: bool) -> Result<(), Error> {
        self.advise(0..self.len, if inherited { libc::MADV_DOFORK } else { libc::MADV_DONTFORK })
    }

    /// Sets whether a core dump has the pages at these offsets. A refusal is ignored, since it
    /// affects only the dump.
    pub fn set_dumped(&self, part: Range<u64>, dumped: bool) {
        if !part.is_empty() {
            let _ = self.advise(part, if dumped { libc::MADV_DODUMP } else { libc::MADV_DONTDUMP });
        }
    }

    fn advise(&self, part: Range<u64>, advice: i32) -> Result<(), Error> {
        let at = (self.start + part.start) as *mut _;
        // SAFETY: no advice given here changes what this process sees.
        match unsafe { libc::madvise(at, (part.end - part.start) as usize, advice) } {
            0 => Ok(()),
            _ => Err(refused("madvise")),
        }
    }

    /// Makes the pages inaccessible, whether or not anything is mapped there now. If even that is
    /// refused they are unmapped.
    pub fn make_inaccessible(&mut self) {
        if self.replace(libc::PROT_NONE, PRIVATE, -1).is_err() {
            // The assignment drops the old value, which unmaps the pages.
            *self = Pages { start: self.start, len: 0 };
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours. If the call fails they leak, which harms nothing.
        unsafe { libc::munmap(self.as_ptr(), self.len as usize) };
    }
}
