//! Making memory that is mapped twice, by whichever means the host allows: a memfd, or else shared
//! anonymous memory, or else a System V segment.
//!
//! Each way maps the executable view as executable from the start, since `PR_SET_MDWE` and
//! systemd's `MemoryDenyWriteExecute` let no mapping become so later. No way keeps a descriptor
//! open.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};

use super::pages::{Pages, READ_WRITE};
use super::placement::remote_hint;
use super::{bti, file_size_limit, from_io, page_size, refused};
use crate::error::Error;
use crate::os::HostOptions;

const READ_EXECUTE: i32 = libc::PROT_READ | libc::PROT_EXEC;
/// The protection that enforces BTI. Only aarch64 has it, and there a processor without BTI refuses
/// it with `EINVAL`.
const PROT_BTI: i32 = if cfg!(target_arch = "aarch64") { 0x10 } else { 0 };

/// The writable view of some code memory, and how that memory was made.
pub struct Backing {
    pub writable: Pages,
    pub is_memfd: bool,
}

impl Backing {
    /// Maps new memory that starts with `code`. Its executable view replaces the pages
    /// `executable`.
    pub fn new(executable: &Pages, code: &[u8], options: HostOptions) -> Result<Backing, Error> {
        assert!(code.len() as u64 <= executable.len);
        let backing = if options.files
            && let Ok(writable) = memfd(executable, code, options)
        {
            Backing { writable, is_memfd: true }
        } else {
            let writable = anonymous(executable, options)?;
            // SAFETY: the view is new, and the assertion shows that it is long enough.
            unsafe { code.as_ptr().copy_to_nonoverlapping(writable.as_ptr().cast(), code.len()) };
            Backing { writable, is_memfd: false }
        };
        // A raw `clone` skips our fork handlers: let its child crash rather than share our code.
        executable.set_inherited(false)?;
        backing.writable.set_inherited(false)?;
        // A core dump gets the code from the executable view.
        backing.writable.set_dumped(0..executable.len, false);
        Ok(backing)
    }
}

/// Maps a new memfd that starts with `code` over `executable`, and returns its writable view.
fn memfd(executable: &Pages, code: &[u8], options: HostOptions) -> Result<Pages, Error> {
    let len = executable.len;
    if file_size_limit()? < len {
        return Err(Error::Os { call: "ftruncate", errno: libc::EFBIG });
    }
    let create = |flags| {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"picache".as_ptr(), libc::MFD_CLOEXEC | flags) };
        if fd < 0 {
            return Err(refused("memfd_create"));
        }
        // SAFETY: a descriptor that was just made has no other owner.
        Ok(unsafe { File::from_raw_fd(fd) })
    };
    // The seal forbids only `execve`. Newer kernels may demand it, and older ones reject it.
    let mut file = create(libc::MFD_NOEXEC_SEAL).or_else(|_| create(0))?;
    let fd = file.as_raw_fd();
    let writable = Pages::map(remote_hint(len), len, READ_WRITE, libc::MAP_SHARED, fd)?;
    as_code(options, |protection| executable.replace(protection, libc::MAP_SHARED, fd))?;
    // The file gets its length only now, since under `mlockall(MCL_FUTURE)` a new mapping fills
    // every page that its file has.
    file.set_len(len).map_err(|error| from_io("ftruncate", &error))?;
    // Copying the code through the view would take a fault for each page.
    file.write_all(code).map_err(|error| from_io("write", &error))?;
    Ok(writable)
}

/// Maps shared anonymous memory over `executable`, and returns its writable view.
fn anonymous(executable: &Pages, options: HostOptions) -> Result<Pages, Error> {
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    as_code(options, |protection| executable.replace(protection, flags, -1))?;
    // With no descriptor, a second view can only be a duplicate of the first, and starts out
    // executable too. So just one page is duplicated. That is made writable, and then grown into
    // the whole view.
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
            // The seed's page is now part of the view, and must not be unmapped.
            std::mem::forget(seed);
            Ok(Pages { start: start as u64, len: executable.len })
        }
    }
}

/// Attaches a new System V segment over `executable`, and returns its writable view.
fn segment(executable: &Pages, options: HostOptions) -> Result<Pages, Error> {
    let at = executable.as_ptr();
    let len = executable.len;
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
        // This has the segment destroyed with its last view. Until then Linux lets it be attached
        // again.
        if libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) != 0 {
            return Err(refused("shmctl"));
        }
        let writable = writable?;
        if libc::shmat(id, at, libc::SHM_REMAP | libc::SHM_RDONLY | libc::SHM_EXEC) != at {
            return Err(refused("shmat"));
        }
        writable
    };
    // `shmat` has no flag for BTI, so the protection is set again.
    as_code(options, |protection| executable.protect(protection))?;
    Ok(writable)
}

/// Calls `apply` with the protection that code has in this process. If the processor refuses BTI,
/// calls it again without.
fn as_code(options: HostOptions, apply: impl Fn(i32) -> Result<(), Error>) -> Result<(), Error> {
    let wants_bti =
        PROT_BTI != 0 && options.branch_protection.unwrap_or_else(bti::is_used_by_program);
    if !wants_bti {
        return apply(READ_EXECUTE);
    }
    match apply(READ_EXECUTE | PROT_BTI) {
        Err(Error::Os { errno: libc::EINVAL, .. }) => apply(READ_EXECUTE),
        outcome => outcome,
    }
}
