//! Memory at chosen distances from one address, on Windows.

use std::ptr::null;
use std::sync::atomic::{AtomicU64, Ordering};

use windows_sys::Win32::Foundation::{CloseHandle, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_EXECUTE, FILE_MAP_READ, FILE_MAP_WRITE,
    MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFileEx, PAGE_EXECUTE_READWRITE, UnmapViewOfFile,
};

/// A view cannot replace a reservation, so each test takes addresses of its own, where the system
/// puts nothing.
static NEXT: AtomicU64 = AtomicU64::new(1 << 45);

pub struct FixedViews {
    pub base: u64,
    pub writable: u64,
    all: Vec<MEMORY_MAPPED_VIEW_ADDRESS>,
}

impl FixedViews {
    /// Within `span` bytes, the same code at each of its offsets, and data of each offset and length.
    pub fn new(
        span: usize,
        (code, code_len): (&[u64], usize),
        data: &[(u64, usize)],
    ) -> FixedViews {
        let (base, mut all) = (NEXT.fetch_add(span as u64, Ordering::Relaxed), Vec::new());
        // SAFETY: the section is new, and a view never replaces another.
        let mut map = |len: usize, views: &[(u64, u32)]| unsafe {
            let (file, most) = (INVALID_HANDLE_VALUE, PAGE_EXECUTE_READWRITE);
            let section = CreateFileMappingW(file, null(), most, 0, len as u32, null());
            for &(at, access) in views {
                let view = MapViewOfFileEx(section, access, 0, 0, len, at as _);
                assert!(!view.Value.is_null(), "{}", std::io::Error::last_os_error());
                all.push(view);
            }
            CloseHandle(section);
        };
        data.iter().for_each(|&(offset, len)| map(len, &[(base + offset, FILE_MAP_WRITE)]));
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
