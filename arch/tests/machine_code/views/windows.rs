//! Memory at chosen distances from one address, on Windows.

use std::ptr::null;
use std::sync::atomic::{AtomicU64, Ordering};

use windows_sys::Win32::Foundation::{CloseHandle, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_EXECUTE, FILE_MAP_READ, FILE_MAP_WRITE,
    MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFileEx, PAGE_EXECUTE_READWRITE, UnmapViewOfFile,
};

/// The next free address. A view cannot replace a reservation, so each test takes addresses of its
/// own, where the system puts nothing.
static NEXT: AtomicU64 = AtomicU64::new(1 << 45);

/// Mappings that are at known offsets from `base`, and a writable view of their code.
pub struct FixedViews {
    pub base: u64,
    pub writable: u64,
    all: Vec<MEMORY_MAPPED_VIEW_ADDRESS>,
}

impl FixedViews {
    /// Takes `span` bytes. Maps the same `code_len` bytes of code at each of the offsets in `code`,
    /// and fresh data at each offset and length in `data`.
    pub fn new(span: usize, code: &[u64], code_len: usize, data: &[(u64, usize)]) -> FixedViews {
        let base = NEXT.fetch_add(span as u64, Ordering::Relaxed);
        let mut all = Vec::new();
        // SAFETY: the section is new, and a view never replaces another.
        let mut map = |len: usize, views: &[(u64, u32)]| unsafe {
            let protection = PAGE_EXECUTE_READWRITE;
            let section =
                CreateFileMappingW(INVALID_HANDLE_VALUE, null(), protection, 0, len as u32, null());
            for &(at, access) in views {
                let view = MapViewOfFileEx(section, access, 0, 0, len, at as _);
                assert!(!view.Value.is_null(), "{}", std::io::Error::last_os_error());
                all.push(view);
            }
            CloseHandle(section);
        };
        for &(offset, len) in data {
            map(len, &[(base + offset, FILE_MAP_WRITE)]);
        }
        let executable =
            code.iter().map(|offset| (base + offset, FILE_MAP_READ | FILE_MAP_EXECUTE));
        map(code_len, &Vec::from_iter(executable.chain([(0, FILE_MAP_WRITE)])));
        FixedViews { base, writable: all.last().unwrap().Value as u64, all }
    }
}

impl Drop for FixedViews {
    fn drop(&mut self) {
        for &view in &self.all {
            // SAFETY: the view is ours, and nothing runs in it any more.
            unsafe { UnmapViewOfFile(view) };
        }
    }
}
