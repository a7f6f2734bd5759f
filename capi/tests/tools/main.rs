//! C programs under the real gdb, perf, valgrind and sanitizers. `scripts/tools` builds the libraries
//! and runs this.
#![cfg(target_os = "linux")]

mod sanitizers;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;
use std::{env, fs};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools");
const MAKE_ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/make-archive");

/// A directory with the program in it.
struct Subject(PathBuf);

impl Subject {
    /// A new directory with no program yet, and the path of the library to link it with.
    fn with_library(name: &str, library: &str) -> (Subject, PathBuf) {
        let subject = Subject(Path::new(env!("CARGO_TARGET_TMPDIR")).join("tools").join(name));
        if subject.0.exists() {
            fs::remove_dir_all(&subject.0).unwrap();
        }
        fs::create_dir_all(&subject.0).unwrap();
        let mut library = env::current_exe().unwrap().ancestors().nth(2).unwrap().join(library);
        if library.ends_with("libpicache.a") {
            // A VM links the archive that is installed, which has most of its symbols hidden.
            let installed = subject.0.join("libpicache.a");
            succeed(Command::new(MAKE_ARCHIVE).arg(&library).arg(&installed));
            library = installed;
        }
        // The shared library is loaded by this name.
        std::os::unix::fs::symlink(&library, subject.0.join("libpicache.so.1")).unwrap();
        (subject, library)
    }

    fn build(name: &str, library: &str, has_own_jit: bool) -> Subject {
        let (subject, library) = Subject::with_library(name, library);
        let for_target = format!("CC_{}", env!("PICACHE_TARGET").replace('-', "_"));
        let cc = env::var(for_target).unwrap_or("cc".into());
        fs::write(subject.0.join("own.c"), "void vm_method(void) {}").unwrap();
        succeed(&mut subject.command(&format!("{cc} -c own.c")));
        let flags = "-std=c11 -Wall -Werror -o subject -Wl,-rpath,$ORIGIN,--gc-sections";
        let mut compile = subject.command(&format!("{cc} {flags}"));
        compile.args([format!("-I{SOURCES}/../../include"), format!("{SOURCES}/subject.c")]);
        compile.args(has_own_jit.then_some("-DOWN_JIT=\"own.o\""));
        // Rust's debug information would take gdb longer to read than all the rest.
        succeed(compile.arg(library).args(["-pthread", "-ldl", "-lm", "-Wl,--strip-debug"]));
        subject
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.0).env("PERF_BUILDID_DIR", self.0.join("cache"));
        command.env_remove("DEBUGINFOD_URLS");
        command
    }

    fn run(&self, line: &str) -> String {
        succeed(&mut self.command(line))
    }

    fn debug(&self) -> String {
        let gdb = |program: &str, start: &[&str]| {
            let mut gdb = self.command(&format!("{program} -nx -batch subject"));
            gdb.args(start.iter().flat_map(|line| ["-ex", line]));
            succeed(gdb.args(["-x", &format!("{SOURCES}/steps.gdb")]))
        };
        let Ok(emulator) = env::var("PICACHE_RUNNER") else { return gdb("gdb", &["starti gdb"]) };
        let mut emulator =
            self.command(&format!("{emulator} -g socket subject gdb")).spawn().unwrap();
        while !self.0.join("socket").exists() {
            assert_eq!(emulator.try_wait().unwrap(), None, "the emulator did not wait for gdb");
            std::thread::sleep(Duration::from_millis(10));
        }
        let sysroot = format!("set sysroot {}", env::var("QEMU_LD_PREFIX").unwrap());
        let start = [&sysroot, "set solib-search-path .", "target remote socket"];
        let said = std::panic::catch_unwind(|| gdb("gdb-multiarch", &start));
        emulator.kill().and_then(|()| emulator.wait()).unwrap();
        said.unwrap()
    }
}

fn output(command: &mut Command) -> Output {
    command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))
}

fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = output(command);
    let [stdout, stderr] = [stdout, stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    assert!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    stdout
}

/// Each backtrace that gdb printed, as the names of its functions.
fn backtraces(said: &str) -> Vec<Vec<&str>> {
    fn function(line: &str) -> Option<&str> {
        line.strip_prefix('#')?.split_once(" in ")?.1.split(" ()").next()
    }
    said.split("==\n").skip(1).map(|trace| trace.lines().filter_map(function).collect()).collect()
}

fn check_gdb(name: &str, library: &str, has_own_jit: bool) {
    let said = Subject::build(name, library, has_own_jit).debug();
    let traces = backtraces(&said);
    assert!(traces.concat().iter().all(|function| *function != "??"), "{said}");
    for routine in ["entry", "miss", "monomorphic area [Circle]", "cold"] {
        let name = format!("picache::{routine}");
        let inside: Vec<_> = traces.iter().filter(|trace| trace[0] == name).collect();
        let has_callers = |trace: &&Vec<_>| trace[1..] == ["stepped_call", "be_debugged", "main"];
        assert!(inside.len() > 2 && inside.iter().all(has_callers), "{name}\n{said}");
    }
    let at_breakpoint =
        ["picache::polymorphic area [Circle | Square]", "call", "last_call", "be_debugged"];
    assert_eq!(traces.last().unwrap(), &at_breakpoint, "{said}");
    assert_eq!(said.contains("  vm_method"), has_own_jit, "{said}");
    assert!(said.contains("exited normally"), "{said}");
}

#[test]
fn gdb_names_each_instruction_and_shows_its_callers() {
    check_gdb("gdb-static", "libpicache.a", false);
    check_gdb("gdb-shared", "libpicache.so", false);
}

#[test]
fn gdb_sees_the_vms_own_code_too() {
    check_gdb("own-static", "libpicache.a", true);
    check_gdb("own-shared", "libpicache.so", true);
}

const RECORD: &str = "perf record -e cpu-clock -k 1 -o perf.data ./subject";
const FIRST: &str = "picache::itable first";
const SECOND: &str = r"picache::itable second\nline";

/// The addresses that were sampled in the function.
fn sampled<'a>(script: &'a str, pid: &str, function: &str) -> Vec<&'a str> {
    let address = |line: &'a str| line.trim().strip_prefix(pid)?.strip_suffix(function);
    script.lines().filter_map(address).collect()
}

#[test]
fn perf_names_a_reused_address_by_its_time_and_shows_instructions() {
    let subject = Subject::build("jitdump", "libpicache.a", false);
    let pids = subject.run(&format!("{RECORD} jitdump"));
    let (parent, child) = pids.trim().split_once('\n').unwrap();
    subject.run("perf inject --jit -i perf.data -o jit.data");
    let script = subject.run("perf script -i jit.data -F pid,ip,sym");
    let [first, second] = [FIRST, SECOND].map(|name| sampled(&script, parent, name));
    assert!(first.iter().any(|address| second.contains(address)), "{script}");
    assert!(!sampled(&script, child, SECOND).is_empty(), "{script}");
    let listing = succeed(subject.command("perf annotate --stdio -i jit.data -s").arg(FIRST));
    assert!(listing.contains("cmp") && listing.contains("jmp"), "{listing}");
}

#[test]
fn perf_reads_the_map() {
    let subject = Subject::build("perf-map", "libpicache.a", false);
    let pids = subject.run(&format!("{RECORD} perf-map"));
    let script = subject.run("perf script -F pid,ip,sym");
    for pid in pids.lines() {
        fs::remove_file(format!("/tmp/perf-{pid}.map")).unwrap();
        // A map has no times, so the address may have either of its names.
        assert!([FIRST, SECOND].iter().any(|it| !sampled(&script, pid, it).is_empty()), "{script}");
    }
}

#[test]
fn valgrind_is_told_which_option_it_needs() {
    let subject = Subject::build("valgrind", "libpicache.a", false);
    let refused = output(&mut subject.command("valgrind -q --tool=none ./subject calls"));
    let said = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && said.contains("--smc-check=all"), "{said}");
    subject.run("valgrind -q --error-exitcode=1 --smc-check=all ./subject calls");
}
