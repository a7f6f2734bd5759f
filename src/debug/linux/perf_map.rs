//! The file in which `perf` looks up the names of generated code.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering};

use super::log_file::LogFile;
use crate::debug::tools::Tool;
use crate::error::Error;

/// The process's `/tmp/perf-PID.map`, which has a line for each routine: its start, length and
/// name.
pub struct PerfMap {
    /// The file, or `None` in a forked child that could not make its own.
    file: Option<LogFile>,
}

/// The forked process that was last given its parent's lines. All of a process's engines share one
/// file, so only the first of them copies the lines.
static COPIED_TO: AtomicU32 = AtomicU32::new(0);

impl PerfMap {
    pub fn open() -> Result<PerfMap, Error> {
        Ok(PerfMap { file: Some(open_file()?) })
    }

    fn append(&mut self, lines: &[u8]) {
        if let Some(file) = &mut self.file {
            file.append(lines);
        }
    }
}

impl Tool for PerfMap {
    fn add(&mut self, start: u64, code: &[u8], name: &str) {
        self.append(format!("{start:x} {:x} {name}\n", code.len()).as_bytes());
    }

    /// Returns all that is in the file, with any lines that the VM has added.
    fn before_fork(&self) -> Vec<u8> {
        let Some(file) = &self.file else { return Vec::new() };
        read_all(file).or_else(|| read_all(&file.open_again()?)).unwrap_or_default()
    }

    fn after_fork_in_child(&mut self, lines: &[u8]) {
        // The parent's file is closed first, in case the child has no descriptor to spare.
        let Some(parents) = self.file.take() else { return };
        drop(parents);
        self.file = open_file().ok();
        let child = std::process::id();
        if !lines.is_empty() && COPIED_TO.swap(child, Ordering::Relaxed) != child {
            self.append(lines);
        }
    }
}

fn open_file() -> Result<LogFile, Error> {
    LogFile::open(format!("/tmp/perf-{}.map", std::process::id()).into(), "open of the perf map")
}

/// The contents of a file, unless its descriptor is lost or the read fails.
fn read_all(log: &LogFile) -> Option<Vec<u8>> {
    let (file, len) = log.get()?;
    let mut lines = vec![0; len as usize];
    file.read_exact_at(&mut lines, 0).ok()?;
    Some(lines)
}
