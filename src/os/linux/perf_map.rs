//! The file in which `perf` looks up the names of generated code.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::{file_size_limit, from_io};
use crate::types::error::Error;

pub struct PerfMap {
    file: File,
}

impl PerfMap {
    pub fn open() -> Result<PerfMap, Error> {
        // Appending lets the VM name its own code in the same file.
        let file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(format!("/tmp/perf-{}.map", std::process::id()))
            .map_err(|error| from_io("open of the perf map", &error))?;
        Ok(PerfMap { file })
    }

    pub fn add(&mut self, start: u64, len: u64, name: &str) {
        self.append(format!("{start:x} {len:x} {name}\n").as_bytes());
    }

    /// A failure loses names in a profile, which is no reason to fail a call.
    fn append(&mut self, lines: &[u8]) {
        let end = self.len() + lines.len() as u64;
        if file_size_limit().is_ok_and(|limit| end <= limit) {
            let _ = self.file.write_all(lines);
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    /// In a forked child: its own file, with the `len` bytes that this one had at the fork.
    pub(super) fn inherit(&self, len: u64) -> Option<PerfMap> {
        let mut lines = vec![0; len as usize];
        self.file.read_exact_at(&mut lines, 0).ok()?;
        let mut own = PerfMap::open().ok()?;
        own.append(&lines);
        Some(own)
    }
}
