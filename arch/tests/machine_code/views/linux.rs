//! Memory at chosen distances from one address, on Linux.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;

use super::cpu;

/// Mappings that are at known offsets from `base`, and a writable view of their code.
pub struct FixedViews {
    pub base: u64,
    pub writable: u64,
    span: usize,
    code_len: usize,
}

impl FixedViews {
    /// Reserves `span` bytes. Maps the same `code_len` bytes of code at each of the offsets in
    /// `code`, and fresh data at each offset and length in `data`.
    pub fn new(span: usize, code: &[u64], code_len: usize, data: &[(u64, usize)]) -> FixedViews {
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let read_write = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the file and the mappings are new, and fixed mappings replace only our own.
        unsafe {
            let map = |at: u64, len, protection, flags, file| {
                let flags = flags | if at == 0 { 0 } else { libc::MAP_FIXED };
                let at = null_mut::<libc::c_void>().with_addr(at as usize);
                let address = libc::mmap(at, len, protection, flags, file, 0);
                assert_ne!(address, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
                address as u64
            };
            let file = libc::memfd_create(c"backend tests".as_ptr(), libc::MFD_CLOEXEC);
            assert!(file >= 0 && libc::ftruncate(file, code_len as _) == 0);
            let file = OwnedFd::from_raw_fd(file);
            let base = map(0, span, libc::PROT_NONE, private, -1);
            for offset in code {
                map(base + offset, code_len, cpu::executable(), libc::MAP_SHARED, file.as_raw_fd());
            }
            for &(offset, len) in data {
                map(base + offset, len, read_write, private, -1);
            }
            let writable = map(0, code_len, read_write, libc::MAP_SHARED, file.as_raw_fd());
            FixedViews { base, writable, span, code_len }
        }
    }
}

impl Drop for FixedViews {
    fn drop(&mut self) {
        // SAFETY: both mappings are ours, and nothing runs in them any more.
        unsafe {
            libc::munmap(self.base as *mut _, self.span);
            libc::munmap(self.writable as *mut _, self.code_len);
        }
    }
}
