//! A file of records for a profiler, which outlasts a host that closes its descriptor.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use super::kept_file::KeptFile;
use crate::error::Error;
use crate::os::host::{file_size_limit, from_io};

/// A file that records are appended to, and that is opened again if its descriptor is lost.
pub struct LogFile {
    file: KeptFile,
    path: PathBuf,
    /// What an error calls the opening of this file.
    call: &'static str,
}

impl LogFile {
    /// Opens or creates the file, but only a regular file of our own user, and not through a
    /// symbolic link: the path is in a directory where anyone may have put something first. It is
    /// opened for appending, so that the VM can write to it too.
    pub fn open(path: PathBuf, call: &'static str) -> Result<LogFile, Error> {
        let file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | KeptFile::MARK)
            .open(&path)
            .map_err(|error| from_io(call, &error))?;
        let metadata = file.metadata().map_err(|error| from_io(call, &error))?;
        // SAFETY: the call only reads the process's user id.
        if !metadata.is_file() || metadata.uid() != unsafe { libc::geteuid() } {
            return Err(Error::Os { call, errno: libc::EEXIST });
        }
        Ok(LogFile { file: KeptFile::new(file)?, path, call })
    }

    /// Opens the same path with a new descriptor.
    pub fn open_again(&self) -> Option<LogFile> {
        LogFile::open(self.path.clone(), self.call).ok()
    }

    /// The file and its length, unless the descriptor has gone.
    pub fn get(&self) -> Option<(&File, u64)> {
        self.file.get()
    }

    /// Appends `bytes`, unless that would pass the process's limit on the size of a file. Returns
    /// whether all of them were written.
    pub fn append(&mut self, bytes: &[u8]) -> bool {
        if self.get().is_none()
            && let Some(reopened) = self.open_again()
        {
            // The new descriptor may have the old one's number. Dropping the old one would then
            // close it.
            std::mem::replace(self, reopened).file.abandon();
        }
        let Some((mut file, len)) = self.get() else { return false };
        let fits = file_size_limit().is_ok_and(|limit| len + bytes.len() as u64 <= limit);
        fits && file.write_all(bytes).is_ok()
    }
}
