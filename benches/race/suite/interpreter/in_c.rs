//! Builds `c/sends.c` against the static library, and runs it once for each build of a cell.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use super::vm::Heap;
use crate::suite::timing::{Effort, quiet_medians};
use crate::suite::workload::Workload;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

/// The compiled program, which is removed when this is dropped.
pub struct Sends(PathBuf);

impl Sends {
    /// The program, or why there can be none here. Code that does not compile is a failure.
    pub fn build(effort: &Effort) -> Result<Sends, String> {
        let mut compiler = compiler()?;
        let library = library(effort)?;
        fs::create_dir_all(SCRATCH).expect("a directory for C");
        let program = Path::new(SCRATCH).join(format!("race-sends-{}", std::process::id()));
        compiler.current_dir(ROOT).args(["-O2", "-std=c11", "-Wall", "-Wextra", "-Icapi/include"]);
        compiler.arg("benches/race/c/sends.c").arg(library).args(["-lpthread", "-ldl", "-lm"]);
        compiler.args(["-Wl,--gc-sections,--strip-debug", "-o"]).arg(&program);
        assert!(compiler.status().expect("the C compiler").success(), "sends.c did not build");
        Ok(Sends(program))
    }

    /// Our time, then each peer's. `way_in` is "peek" or "lookup".
    pub fn race(&self, way_in: &str, effort: &Effort, workload: &Workload, seed: u64) -> Vec<f64> {
        let heap = Heap::new(seed);
        let Workload { sites, classes, passes, .. } = workload;
        let sizes = [effort.rounds, *passes, workload.degree(), sites.len(), classes.len()];
        let mut words = Vec::from(sizes.map(|size| size as u64));
        words.push(heap.sum(workload));
        words.extend(heap.0.iter().flat_map(|object| [object.class, object.field]).map(u64::from));
        words.extend(sites.iter().map(|site| site.selector as u64));
        words.extend(classes.iter().map(|&class| class as u64));
        let input: Vec<_> = words.into_iter().flat_map(u64::to_ne_bytes).collect();

        let mut command = Command::new(&self.0);
        command.arg(way_in).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect("the C program");
        let written = child.stdin.take().expect("a pipe").write_all(&input);
        let output = child.wait_with_output().expect("its output");
        assert!(written.is_ok() && output.status.success(), "sends.c failed: {}", output.status);
        let round =
            |line: &str| line.split_whitespace().map(|it| it.parse().expect("a time")).collect();
        quiet_medians(String::from_utf8_lossy(&output.stdout).lines().map(round).collect())
    }
}

impl Drop for Sends {
    fn drop(&mut self) {
        // A failure leaves only a stray file.
        let _ = fs::remove_file(&self.0);
    }
}

/// `CC`, which may have arguments, or else `cc`.
fn compiler() -> Result<Command, String> {
    if env::var_os("PICACHE_RUNNER").is_some() {
        return Err("the race is running under an emulator".into());
    }
    let line = env::var("CC").unwrap_or_default();
    let mut words = line.split_whitespace();
    let name = words.next().unwrap_or("cc");
    let command = || {
        let mut command = Command::new(name);
        command.args(words.clone());
        command
    };
    let machine = command().arg("-dumpmachine").output();
    let machine = machine.map_err(|_| format!("no C compiler called {name} was found"))?;
    if !machine.stdout.starts_with(env::consts::ARCH.as_bytes()) {
        return Err(format!("{name} does not compile for {}", env::consts::ARCH));
    }
    Ok(command())
}

/// A quick pass only checks results, so it takes the debug library, which the tests build too.
fn library(effort: &Effort) -> Result<PathBuf, String> {
    let (profile, directory) =
        if effort.is_quick { ("dev", "debug") } else { ("release", "release") };
    let target = Path::new(SCRATCH).parent().expect("the target directory");
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(ROOT).env_remove("CARGO_BUILD_TARGET");
    cargo.args(["build", "--quiet", "--package", "picache-capi", "--profile", profile]);
    let status = cargo.arg("--target-dir").arg(target).status();
    let status = status.map_err(|_| "no cargo was found to build libpicache.a")?;
    assert!(status.success(), "libpicache.a did not build");
    Ok(target.join(directory).join("libpicache.a"))
}
