//! The file in which `perf` looks up the names of generated code.

use std::os::unix::fs::FileExt;

use super::Tool;
use super::log_file::LogFile;
use crate::error::Error;

/// `None` in a forked child that could not make its own.
pub struct PerfMap(Option<LogFile>);

fn open_file() -> Result<LogFile, Error> {
    LogFile::open(format!("/tmp/perf-{}.map", std::process::id()).into(), "open of the perf map")
}

impl PerfMap {
    pub fn open() -> Result<PerfMap, Error> {
        Ok(PerfMap(Some(open_file()?)))
    }

    fn append(&mut self, lines: &[u8]) {
        if let Some(file) = &mut self.0 {
            file.append(lines);
        }
    }
}

impl Tool for PerfMap {
    fn add(&mut self, start: u64, code: &[u8], name: &str) {
        self.append(format!("{start:x} {:x} {name}\n", code.len()).as_bytes());
    }

    /// All that is in the file, the VM's names too.
    fn before_fork(&self) -> Vec<u8> {
        let read = |log: &LogFile| {
            let (file, len) = log.get()?;
            let mut lines = vec![0; len as usize];
            file.read_exact_at(&mut lines, 0).ok().map(|()| lines)
        };
        let lines = self.0.as_ref().and_then(|log| read(log).or_else(|| read(&log.open_again()?)));
        lines.unwrap_or_default()
    }

    fn after_fork_in_child(&mut self, lines: &[u8]) {
        self.0 = self.0.take().map(drop).and_then(|()| open_file().ok());
        self.append(lines);
    }
}
