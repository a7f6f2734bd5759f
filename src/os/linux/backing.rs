//! Memory that can be mapped twice, by whichever means the host allows.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use super::placement::Pages;
use super::{file_size_limit, from_io, refused};
use crate::os::Options;
use crate::types::error::Error;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const READ_EXECUTE: i32 = libc::PROT_READ | libc::PROT_EXEC;
/// Only aarch64 has the flag, and there a processor without BTI refuses it with `EINVAL`.
const PROT_BTI: i32 = if cfg!(target_arch = "aarch64") { 0x10 } else { 0 };

/// Shared memory with a writable view, ready to be given an executable one.
pub struct Backing {
    pub writable: Pages,
    source: Source,
}

/// What the second view is made from.
enum Source {
    Memfd(File),
    /// The first view, by `mremap`.
    Anonymous,
    /// System V shared memory.
    Segment(i32),
}

impl Backing {
    pub fn memfd(len: u64) -> Result<Backing, Error> {
        if file_size_limit()? < len {
            return Err(Error::Os { call: "ftruncate", errno: libc::EFBIG });
        }
        // The seal forbids `execve` only. Newer kernels may demand it, older ones reject it.
        let create = |flags| {
            // SAFETY: the name is a C string.
            let fd = unsafe { libc::memfd_create(c"picache".as_ptr(), libc::MFD_CLOEXEC | flags) };
            // SAFETY: a descriptor that was just made has no other owner.
            (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })
        };
        let file = create(libc::MFD_NOEXEC_SEAL).or_else(|| create(0));
        let file = file.ok_or_else(|| refused("memfd_create"))?;
        file.set_len(len).map_err(|error| from_io("ftruncate", &error))?;
        let writable = Pages::map(0, len, READ_WRITE, libc::MAP_SHARED, file.as_raw_fd())?;
        Ok(Backing { writable, source: Source::Memfd(file) })
    }

    pub fn anonymous(len: u64) -> Result<Backing, Error> {
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let writable = Pages::map(0, len, READ_WRITE, flags, -1)?;
        // QEMU cannot duplicate a mapping. Find out now: for a forked child it would be too late.
        // SAFETY: an old length of zero makes a new view, where the kernel chooses.
        match unsafe { libc::mremap(writable.as_ptr(), 0, len as usize, libc::MREMAP_MAYMOVE) } {
            libc::MAP_FAILED => return Backing::segment(len),
            start => drop(Pages { start: start as u64, len }),
        }
        Ok(Backing { writable, source: Source::Anonymous })
    }

    fn segment(len: u64) -> Result<Backing, Error> {
        // SAFETY: a new, private segment is attached where the kernel chooses.
        unsafe {
            let id = libc::shmget(libc::IPC_PRIVATE, len as usize, libc::SHM_NORESERVE | 0o700);
            if id < 0 {
                return Err(refused("shmget"));
            }
            let writable = match libc::shmat(id, std::ptr::null(), 0) {
                libc::MAP_FAILED => Err(refused("shmat")),
                start => Ok(Pages { start: start as u64, len }),
            };
            // It now goes with its last view, and until then Linux lets it be attached again.
            if libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) != 0 {
                return Err(refused("shmctl"));
            }
            Ok(Backing { writable: writable?, source: Source::Segment(id) })
        }
    }

    pub fn is_memfd(&self) -> bool {
        matches!(self.source, Source::Memfd(_))
    }

    /// Puts the executable view in place of `executable`, and returns the writable one.
    pub fn expose(self, executable: &Pages, options: Options) -> Result<Pages, Error> {
        let (at, len) = (executable.as_ptr(), executable.len as usize);
        let (call, second_view) = match self.source {
            Source::Memfd(_) => ("mmap", at),
            Source::Anonymous => {
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                // SAFETY: an old length of zero duplicates our view, over pages that are ours.
                ("mremap", unsafe { libc::mremap(self.writable.as_ptr(), 0, len, flags, at) })
            }
            // SAFETY: the pages that this replaces are ours.
            Source::Segment(id) => ("shmat", unsafe { libc::shmat(id, at, libc::SHM_REMAP) }),
        };
        if second_view != at {
            return Err(refused(call));
        }
        let protect = |extra| match &self.source {
            Source::Memfd(file) => {
                let (flags, fd) = (libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd());
                // SAFETY: the pages that this replaces are ours.
                let mapped = unsafe { libc::mmap(at, len, READ_EXECUTE | extra, flags, fd, 0) };
                if mapped == at { Ok(()) } else { Err(refused("mmap")) }
            }
            // SAFETY: the pages are ours, and no reference points into them.
            _ => match unsafe { libc::mprotect(at, len, READ_EXECUTE | extra) } {
                0 => Ok(()),
                _ => Err(refused("mprotect")),
            },
        };
        let guard = if options.branch_protection { PROT_BTI } else { 0 };
        match protect(guard) {
            Err(Error::Os { errno: libc::EINVAL, .. }) if guard != 0 => protect(0),
            outcome => outcome,
        }?;
        // A raw `clone` skips our fork handlers: let its child crash rather than share our code.
        executable.set_inherited(false)?;
        self.writable.set_inherited(false)?;
        Ok(self.writable)
    }
}
