//! Processes for tests that fork, crash, or change what the whole process sees.

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};

const CHILD: &str = "PICACHE_TEST_CHILD";
/// Not zero, which is also what a binary exits with when it finds no test to run.
const FINISHED: i32 = 42;
/// A deadlock ends in `SIGALRM` after this long.
const PATIENCE_SECONDS: u32 = 240;

/// The emulator that this binary runs under, if any.
pub fn emulator() -> Option<String> {
    std::env::var("PICACHE_RUNNER").ok()
}

/// Runs `body` in a new process that runs no other test. A test calls it once.
pub fn isolated(body: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        limit(libc::RLIMIT_CORE, 0);
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(PATIENCE_SECONDS) };
        body();
        std::process::exit(FINISHED);
    }
    let binary = std::env::current_exe().unwrap();
    let mut command = Command::new(emulator().map_or(binary.clone(), Into::into));
    let output = command
        .args(emulator().map(|_| binary))
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(CHILD, "1")
        .output()
        .unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert_eq!(output.status.code(), Some(FINISHED), "{}\n{out}{err}", output.status);
}

#[must_use]
pub struct Child(pub libc::pid_t);

impl Child {
    /// Forks, inside [`isolated`]. The child gets `None`, and must end by [`exit_after`].
    pub fn fork() -> Option<Child> {
        // SAFETY: no other test runs here, and the C library keeps its allocator usable.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork failed");
        if pid == 0 {
            // SAFETY: it only sets a timer.
            unsafe { libc::alarm(PATIENCE_SECONDS) };
        }
        (pid > 0).then_some(Child(pid))
    }

    pub fn start(body: impl FnOnce()) -> Child {
        Child::fork().unwrap_or_else(|| exit_after(body))
    }

    pub fn wait(self) -> ExitStatus {
        let mut status = 0;
        // SAFETY: `status` is a valid place for the answer.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        ExitStatus::from_raw(status)
    }

    #[track_caller]
    pub fn succeeds(self) {
        let status = self.wait();
        assert!(status.success(), "the child ended with {status}");
    }

    #[track_caller]
    pub fn dies_of(self, signal: i32) {
        let status = self.wait();
        assert_eq!(status.signal(), Some(signal), "the child ended with {status}");
    }
}

/// Ends the process, successfully unless `body` panics.
pub fn exit_after(body: impl FnOnce()) -> ! {
    let failed = catch_unwind(AssertUnwindSafe(body)).is_err();
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(failed.into()) }
}

#[cfg(target_env = "gnu")]
type Resource = libc::__rlimit_resource_t;
#[cfg(not(target_env = "gnu"))]
type Resource = libc::c_int;

pub fn limit(resource: Resource, value: u64) {
    let limit = libc::rlimit { rlim_cur: value, rlim_max: value };
    // SAFETY: `limit` is valid for the call.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

pub fn mappings() -> Vec<region::Region> {
    region::query_range(std::ptr::null::<u8>(), usize::MAX / 2).unwrap().flatten().collect()
}

/// What counts against `vm.max_map_count`. QEMU lists each step by which a heap grew as a mapping, so
/// there only shared mappings are counted, as all code memory is.
pub fn mapping_count() -> usize {
    if emulator().is_some() {
        return mappings().iter().filter(|it| it.is_shared()).count();
    }
    let map = std::fs::read("/proc/self/maps").unwrap();
    map.iter().filter(|&&byte| byte == b'\n').count()
}
