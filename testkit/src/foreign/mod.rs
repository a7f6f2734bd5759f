//! Code memory that the VM maps for itself.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod views;

use std::sync::atomic::{AtomicUsize, Ordering};

use picache::{CodeWriter, Engine, Patch};

/// Two views of one file: one executable, one writable.
pub struct ForeignCode {
    executable: usize,
    writable: usize,
    len: usize,
}

impl ForeignCode {
    /// Maps `len` bytes in a part of the address space that this thread has to itself. Among other
    /// tests' mappings there may be no room for an arena within aarch64's reach.
    pub fn new(len: usize) -> ForeignCode {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! { static ZONE: usize = (200 + THREADS.fetch_add(1, Ordering::Relaxed) % 200) << 30; }
        let zone = ZONE.with(|&zone| zone);
        let mut places = (zone..).step_by(1 << 16).take(1 << 12);
        places.find_map(|address| ForeignCode::at(address, len)).expect("code memory")
    }

    /// Maps `len` bytes at `address` if that is free.
    pub fn at(address: usize, len: usize) -> Option<ForeignCode> {
        let [executable, writable] = views::map(address, len)?;
        Some(ForeignCode { executable, writable, len })
    }

    pub fn address(&self, offset: usize) -> *const u8 {
        (self.executable + offset) as *const u8
    }

    /// Writes and publishes `bytes`.
    pub fn write(&self, engine: &Engine, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range is inside both views.
        unsafe {
            ((self.writable + offset) as *mut u8).copy_from(bytes.as_ptr(), bytes.len());
            engine.publish(self.address(offset), bytes.len()).expect("a barrier");
        }
    }

    /// A writer for attachments that are dropped before `self` is.
    pub fn writer(&self) -> CodeWriter {
        CodeWriter::new(self.store())
    }

    /// The function that [`writer`](Self::writer) wraps, which stores a patch through the writable view.
    pub fn store(&self) -> impl Fn(&Patch) + use<> {
        let distance = self.writable.wrapping_sub(self.executable);
        // SAFETY: the writable view is an alias of the executable one.
        move |patch| unsafe { patch.store(patch.address().wrapping_add(distance).cast_mut()) }
    }
}

impl Drop for ForeignCode {
    fn drop(&mut self) {
        for view in [self.executable, self.writable] {
            // SAFETY: the view is ours.
            unsafe { views::unmap(view, self.len) };
        }
    }
}
