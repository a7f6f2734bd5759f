//! The jitdump file, from which `perf inject --jit` learns what code was at an address, and when.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::Tool;
use super::elf::{MACHINE, put};
use super::log_file::LogFile;
use crate::error::Error;
use crate::os::host::pages::Pages;
use crate::os::host::{from_io, page_size, refused};

const MAGIC: u32 = u32::from_be_bytes(*b"JiTD");
const VERSION: u32 = 1;
const HEADER_BYTES: u32 = 40;
const CODE_LOAD: u32 = 0;
/// Of such a record, before its name and its code.
const CODE_LOAD_BYTES: usize = 56;

pub struct Jitdump {
    /// Absolute, since a daemon changes its directory.
    directory: PathBuf,
    /// `None` once it cannot be written.
    dump: Option<Dump>,
    /// Code and names by address, for a forked child to start its own file with.
    live: BTreeMap<u64, (Box<[u8]>, Box<str>)>,
}

struct Dump {
    file: LogFile,
    /// `perf` finds the file by its executable mapping.
    _marker: Pages,
    records: u64,
}

impl Jitdump {
    pub fn open(directory: &Path) -> Result<Jitdump, Error> {
        let directory = std::fs::canonicalize(directory)
            .map_err(|error| from_io("realpath of the jitdump's directory", &error))?;
        Ok(Jitdump { dump: Some(Dump::create(&directory)?), directory, live: BTreeMap::new() })
    }
}

impl Tool for Jitdump {
    fn add(&mut self, start: u64, code: &[u8], name: &str) {
        // Nothing could be read after a record that was cut short.
        self.dump.take_if(|dump| !dump.record(start, code, name));
        self.live.insert(start, (code.into(), name.into()));
    }

    fn remove(&mut self, start: u64) {
        self.live.remove(&start);
    }

    fn after_fork_in_child(&mut self, _: &[u8]) {
        self.dump = None;
        self.dump = Dump::create(&self.directory).ok();
        let mut live = self.live.iter();
        self.dump.take_if(|dump| !live.all(|(&at, (code, name))| dump.record(at, code, name)));
    }
}

impl Dump {
    /// `perf` insists on the file's name, which the VM and other engines may want too. So each has
    /// a directory to itself.
    fn create(parent: &Path) -> Result<Dump, Error> {
        let pid = std::process::id();
        let path = unique_directory(parent)?.join(format!("jit-{pid}.dump"));
        let mut file = LogFile::open(path, "open of the jitdump")?;
        let (mut header, padding, flags) = (Vec::new(), 0_u32, 0_u64);
        put!(header, MAGIC, VERSION, HEADER_BYTES, u32::from(MACHINE), padding, pid, now(), flags);
        let written = file.append(&header).then(|| file.get()).flatten();
        let (open, _) =
            written.ok_or(Error::Os { call: "write of the jitdump", errno: libc::EIO })?;
        let protection = libc::PROT_READ | libc::PROT_EXEC;
        let _marker = Pages::map(0, page_size(), protection, libc::MAP_PRIVATE, open.as_raw_fd())
            .map_err(|_| refused("executable mmap of the jitdump"))?;
        Ok(Dump { file, _marker, records: 0 })
    }

    /// Returns whether it was written.
    fn record(&mut self, start: u64, code: &[u8], name: &str) -> bool {
        let len = CODE_LOAD_BYTES + name.len() + 1 + code.len();
        // SAFETY: it takes no arguments.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
        let mut record = Vec::with_capacity(len);
        put!(record, CODE_LOAD, len as u32, now(), std::process::id(), thread);
        put!(record, start, start, code.len() as u64, self.records);
        record.extend([name.as_bytes(), b"\0", code].concat());
        self.records += 1;
        self.file.append(&record)
    }
}

fn unique_directory(parent: &Path) -> Result<PathBuf, Error> {
    let mut path = parent.join("picache-XXXXXX\0").into_os_string().into_vec();
    // SAFETY: the template is a C string, and is ours to change.
    if unsafe { libc::mkdtemp(path.as_mut_ptr().cast()) }.is_null() {
        return Err(refused("mkdtemp for the jitdump"));
    }
    path.pop();
    Ok(OsString::from_vec(path).into())
}

/// In nanoseconds, by the clock of `perf record -k 1`.
fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the answer.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
