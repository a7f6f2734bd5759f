//! The file in which `perf` looks up the names of generated code.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::kept_file::KeptFile;
use super::{file_size_limit, from_io};
use crate::types::error::Error;

pub struct PerfMap {
    file: KeptFile,
}

impl PerfMap {
    pub fn open() -> Result<PerfMap, Error> {
        // Appending lets the VM name its own code in the same file.
        let file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | KeptFile::MARK)
            .open(format!("/tmp/perf-{}.map", std::process::id()))
            .map_err(|error| from_io("open of the perf map", &error))?;
        Ok(PerfMap { file: KeptFile::new(file)? })
    }

    pub fn add(&mut self, start: u64, len: u64, name: &str) {
        self.append(format!("{start:x} {len:x} {name}\n").as_bytes());
    }

    /// A failure loses names in a profile, which is no reason to fail a call.
    pub(super) fn append(&mut self, lines: &[u8]) {
        if self.file.get().is_none()
            && let Ok(reopened) = PerfMap::open()
        {
            // Ours may have had the same number, and would take the new one for its own.
            std::mem::replace(self, reopened).file.abandon();
        }
        if let Some((mut file, len)) = self.file.get()
            && file_size_limit().is_ok_and(|limit| len + lines.len() as u64 <= limit)
        {
            let _ = file.write_all(lines);
        }
    }

    /// All that is in the file, for a forked child to start its own with.
    pub(super) fn lines(&self) -> Vec<u8> {
        let read = |map: &PerfMap| {
            let (file, len) = map.file.get()?;
            let mut lines = vec![0; len as usize];
            file.read_exact_at(&mut lines, 0).ok().map(|()| lines)
        };
        read(self).or_else(|| read(&PerfMap::open().ok()?)).unwrap_or_default()
    }
}
