//! A file that stays open in a host that may close any descriptor, as a daemon does.
//!
//! The descriptor's number may then go to one of the host's own files, which we must neither write
//! nor close. So the descriptor is checked before each use.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;

use crate::error::Error;
use crate::os::host::pages::Pages;
use crate::os::host::{from_io, page_size};

/// An open file, and the means to tell whether its descriptor is still ours.
pub struct KeptFile {
    /// The descriptor, or `None` once it has been abandoned.
    file: Option<File>,
    /// The device and the inode.
    identity: (u64, u64),
    /// A mapping of the file. It keeps the inode's number from going to another file, if this one
    /// is removed and closed.
    _pin: Option<Pages>,
}

impl KeptFile {
    /// A flag that means nothing to a regular file. It tells our descriptor from the host's own for
    /// the same file.
    pub const MARK: i32 = libc::O_NONBLOCK;

    /// Takes over `file`, which must have been opened for reading and with [`MARK`](Self::MARK).
    pub fn new(mut file: File) -> Result<KeptFile, Error> {
        // A daemon that has closed its standard streams would print into a file that took one of
        // their numbers. A clone gets a higher one.
        if file.as_raw_fd() <= libc::STDERR_FILENO {
            file = file.try_clone().map_err(|error| from_io("fcntl", &error))?;
        }
        let metadata = file.metadata().map_err(|error| from_io("fstat", &error))?;
        let fd = file.as_raw_fd();
        let _pin = Pages::map(0, page_size(), libc::PROT_NONE, libc::MAP_PRIVATE, fd).ok();
        Ok(KeptFile { file: Some(file), identity: (metadata.dev(), metadata.ino()), _pin })
    }

    /// The file and its length, if the descriptor is still ours.
    pub fn get(&self) -> Option<(&File, u64)> {
        let file = self.file.as_ref()?;
        let metadata = file.metadata().ok()?;
        // SAFETY: the call only reads a descriptor's flags.
        let flags = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) };
        let is_ours = (metadata.dev(), metadata.ino()) == self.identity && flags & Self::MARK != 0;
        is_ours.then_some((file, metadata.len()))
    }

    /// Forgets the descriptor without closing it.
    pub fn abandon(&mut self) {
        let _ = self.file.take().map(File::into_raw_fd);
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        if self.get().is_none() {
            self.abandon();
        }
    }
}
