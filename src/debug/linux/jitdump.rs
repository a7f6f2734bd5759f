//! The jitdump file, from which `perf inject --jit` learns what code was at an address, and when.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::elf::{MACHINE, put};
use super::log_file::LogFile;
use crate::debug::tools::Tool;
use crate::error::Error;
use crate::os::host::pages::Pages;
use crate::os::host::{from_io, page_size, refused};

const MAGIC: u32 = u32::from_be_bytes(*b"JiTD");
const VERSION: u32 = 1;
const HEADER_BYTES: u32 = 40;
/// The type of the record that announces new code.
const CODE_LOAD: u32 = 0;
/// The length of such a record, without its name and its code.
const CODE_LOAD_BYTES: usize = 56;

/// One engine's jitdump.
pub struct Jitdump {
    /// The directory that the VM chose. The path is absolute, since a daemon changes its directory.
    directory: PathBuf,
    /// This process's file, or `None` once a write has failed.
    file: Option<DumpFile>,
    /// The routines that exist, by address. A forked child starts its own file with them.
    live: BTreeMap<u64, NamedCode>,
}

/// A copy of a routine as it was first written, and its name.
struct NamedCode {
    code: Box<[u8]>,
    name: Box<str>,
}

/// The file of one process: a header, and then a record for each routine.
struct DumpFile {
    log: LogFile,
    /// An executable mapping of the file, which is how `perf` finds it.
    _marker: Pages,
    /// How many records have been written. Each record has its own number in it.
    records: u64,
}

impl Jitdump {
    pub fn open(directory: &Path) -> Result<Jitdump, Error> {
        let directory = std::fs::canonicalize(directory)
            .map_err(|error| from_io("realpath of the jitdump's directory", &error))?;
        let file = DumpFile::create(&directory)?;
        Ok(Jitdump { directory, file: Some(file), live: BTreeMap::new() })
    }
}

impl Tool for Jitdump {
    fn add(&mut self, start: u64, code: &[u8], name: &str) {
        if let Some(file) = &mut self.file
            && !file.record(start, code, name)
        {
            // The record may have been cut short, and then nothing after it could be read.
            self.file = None;
        }
        self.live.insert(start, NamedCode { code: code.into(), name: name.into() });
    }

    fn remove(&mut self, start: u64) {
        self.live.remove(&start);
    }

    fn after_fork_in_child(&mut self, _: &[u8]) {
        self.file = None;
        let Ok(mut file) = DumpFile::create(&self.directory) else { return };
        for (&start, NamedCode { code, name }) in &self.live {
            if !file.record(start, code, name) {
                return;
            }
        }
        self.file = Some(file);
    }
}

impl DumpFile {
    /// Makes the file, in a new directory under `parent`. It needs a directory to itself because
    /// `perf` insists on the file's name, which the VM and other engines may want too.
    fn create(parent: &Path) -> Result<DumpFile, Error> {
        let pid = std::process::id();
        let path = unique_directory(parent)?.join(format!("jit-{pid}.dump"));
        let mut log = LogFile::open(path, "open of the jitdump")?;

        let padding = 0_u32;
        let flags = 0_u64;
        let mut header = Vec::new();
        put!(header, MAGIC, VERSION, HEADER_BYTES, u32::from(MACHINE), padding, pid, now(), flags);
        let not_written = Error::Os { call: "write of the jitdump", errno: libc::EIO };
        if !log.append(&header) {
            return Err(not_written);
        }

        let (file, _) = log.get().ok_or(not_written)?;
        let protection = libc::PROT_READ | libc::PROT_EXEC;
        let _marker = Pages::map(0, page_size(), protection, libc::MAP_PRIVATE, file.as_raw_fd())
            .map_err(|_| refused("executable mmap of the jitdump"))?;
        Ok(DumpFile { log, _marker, records: 0 })
    }

    /// Appends a record of the `code` at `start`. Returns whether it was written.
    fn record(&mut self, start: u64, code: &[u8], name: &str) -> bool {
        let len = CODE_LOAD_BYTES + name.len() + 1 + code.len();
        // SAFETY: the call takes no pointer and changes no memory.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
        let mut record = Vec::with_capacity(len);
        put!(record, CODE_LOAD, len as u32, now(), std::process::id(), thread);
        // The format has both a virtual address and a code address, which here are the same.
        put!(record, start, start, code.len() as u64, self.records);
        record.extend([name.as_bytes(), b"\0", code].concat());
        self.records += 1;
        self.log.append(&record)
    }
}

/// Makes a directory under `parent`, with a name that no other has.
fn unique_directory(parent: &Path) -> Result<PathBuf, Error> {
    let mut path = parent.join("picache-XXXXXX\0").into_os_string().into_vec();
    // SAFETY: the template is a C string, and is ours to change.
    if unsafe { libc::mkdtemp(path.as_mut_ptr().cast()) }.is_null() {
        return Err(refused("mkdtemp for the jitdump"));
    }
    // Drop the zero that ended the C string.
    path.pop();
    Ok(OsString::from_vec(path).into())
}

/// The time in nanoseconds, by the clock of `perf record -k 1`.
fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the answer.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
