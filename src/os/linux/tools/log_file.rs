//! A file of records for a profiler, which outlasts a host that closes its descriptor.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use crate::error::Error;
use crate::os::host::kept_file::KeptFile;
use crate::os::host::{file_size_limit, from_io};

pub struct LogFile {
    file: KeptFile,
    path: PathBuf,
    /// Names the call in an error.
    call: &'static str,
}

impl LogFile {
    /// Appending lets the VM write to the same file.
    pub fn open(path: PathBuf, call: &'static str) -> Result<LogFile, Error> {
        let file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | KeptFile::MARK)
            .open(&path)
            .map_err(|error| from_io(call, &error))?;
        Ok(LogFile { file: KeptFile::new(file)?, path, call })
    }

    pub fn open_again(&self) -> Option<LogFile> {
        LogFile::open(self.path.clone(), self.call).ok()
    }

    /// The file and its length, unless the descriptor has gone.
    pub fn get(&self) -> Option<(&File, u64)> {
        self.file.get()
    }

    /// Returns whether all of `bytes` were written.
    pub fn append(&mut self, bytes: &[u8]) -> bool {
        if self.get().is_none()
            && let Some(reopened) = self.open_again()
        {
            // Ours may have had the same number, and would take the new one for its own.
            std::mem::replace(self, reopened).file.abandon();
        }
        self.get().is_some_and(|(mut file, len)| {
            file_size_limit().is_ok_and(|limit| len + bytes.len() as u64 <= limit)
                && file.write_all(bytes).is_ok()
        })
    }
}
