//! Memory that is mapped twice, by whichever means the host allows.
//!
//! Each way maps the executable view as executable from the start, since `PR_SET_MDWE` and systemd's
//! `MemoryDenyWriteExecute` let no mapping become so later. None keeps a descriptor.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};

use super::pages::{Pages, READ_WRITE};
use super::placement::remote_hint;
use super::{bti, file_size_limit, from_io, page_size, refused};
use crate::error::Error;
use crate::os::HostOptions;

const READ_EXECUTE: i32 = libc::PROT_READ | libc::PROT_EXEC;
/// Only aarch64 has the flag, and there a processor without BTI refuses it with `EINVAL`.
const PROT_BTI: i32 = if cfg!(target_arch = "aarch64") { 0x10 } else { 0 };

/// The writable view of some code memory.
pub struct Backing {
    pub writable: Pages,
    pub is_memfd: bool,
}

impl Backing {
    /// Puts new, executable memory that starts with `code` in place of `executable`.
    pub fn new(executable: &Pages, code: &[u8], options: HostOptions) -> Result<Backing, Error> {
        assert!(code.len() as u64 <= executable.len);
        let by_memfd = options.files.then(|| memfd(executable, code, options).ok()).flatten();
        let is_memfd = by_memfd.is_some();
        let writable = by_memfd.map_or_else(|| anonymous(executable, options), Ok)?;
        if !is_memfd {
            // SAFETY: the view is new, and long enough.
            unsafe { code.as_ptr().copy_to_nonoverlapping(writable.as_ptr().cast(), code.len()) };
        }
        // A raw `clone` skips our fork handlers: let its child crash rather than share our code.
        executable.set_inherited(false)?;
        writable.set_inherited(false)?;
        writable.set_dumped(0..writable.len, false);
        Ok(Backing { writable, is_memfd })
    }
}

fn memfd(executable: &Pages, code: &[u8], options: HostOptions) -> Result<Pages, Error> {
    let len = executable.len;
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
    let mut file = file.ok_or_else(|| refused("memfd_create"))?;
    let fd = file.as_raw_fd();
    let writable = Pages::map(remote_hint(len), len, READ_WRITE, libc::MAP_SHARED, fd)?;
    as_code(options, |protection| executable.replace(protection, libc::MAP_SHARED, fd))?;
    // Last, since under `mlockall(MCL_FUTURE)` a new mapping fills every page that its file has.
    file.set_len(len).map_err(|error| from_io("ftruncate", &error))?;
    // Through a view, each page would take a fault.
    file.write_all(code).map_err(|error| from_io("write", &error))?;
    Ok(writable)
}

fn anonymous(executable: &Pages, options: HostOptions) -> Result<Pages, Error> {
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    as_code(options, |protection| executable.replace(protection, flags, -1))?;
    // One page is made writable and the view grown from that, so no more is executable twice.
    let seed = Pages::reserve(remote_hint(executable.len), page_size())?;
    let fixed = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: an old length of zero duplicates our view, over a page that is ours.
    let copy =
        unsafe { libc::mremap(executable.as_ptr(), 0, seed.len as usize, fixed, seed.as_ptr()) };
    if copy != seed.as_ptr() {
        // QEMU cannot duplicate a mapping.
        return segment(executable, options);
    }
    seed.protect(READ_WRITE)?;
    let old_len = seed.len as usize;
    let new_len = executable.len as usize;
    // SAFETY: the page is ours. It grows in place if there is room, or else the kernel moves it.
    match unsafe { libc::mremap(seed.as_ptr(), old_len, new_len, libc::MREMAP_MAYMOVE) } {
        libc::MAP_FAILED => Err(refused("mremap")),
        start => {
            // Its page is now part of the view.
            std::mem::forget(seed);
            Ok(Pages { start: start as u64, len: executable.len })
        }
    }
}

/// System V shared memory.
fn segment(executable: &Pages, options: HostOptions) -> Result<Pages, Error> {
    let (at, len) = (executable.as_ptr(), executable.len);
    // SAFETY: a new, private segment is attached where the kernel chooses, and over pages of ours.
    let writable = unsafe {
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
        let writable = writable?;
        if libc::shmat(id, at, libc::SHM_REMAP | libc::SHM_RDONLY | libc::SHM_EXEC) != at {
            return Err(refused("shmat"));
        }
        writable
    };
    // `shmat` has no flag for BTI.
    as_code(options, |protection| executable.protect(protection))?;
    Ok(writable)
}

/// Calls `apply` with the protection that code has in this process.
fn as_code(options: HostOptions, apply: impl Fn(i32) -> Result<(), Error>) -> Result<(), Error> {
    let is_guarded =
        PROT_BTI != 0 && options.branch_protection.unwrap_or_else(bti::is_used_by_program);
    let guard = if is_guarded { PROT_BTI } else { 0 };
    match apply(READ_EXECUTE | guard) {
        Err(Error::Os { errno: libc::EINVAL, .. }) if guard != 0 => apply(READ_EXECUTE),
        outcome => outcome,
    }
}
