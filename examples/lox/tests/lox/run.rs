//! Starts `lox`.

use std::path::{Path, PathBuf};
use std::process::Command;

pub const TIERS: &[&str] = match cfg!(jit) {
    true => &["--tier=interpreter", "--tier=jit", "--tier=auto"],
    false => &["--tier=interpreter", "--tier=auto"],
};
pub const DISPATCHES: [&str; 2] = ["--dispatch=patched", "--dispatch=cache"];

#[derive(Debug)]
pub struct Outcome {
    /// `None` after a signal.
    pub status: Option<i32>,
    pub output: String,
    pub errors: String,
}

/// Each tier with each kind of dispatch.
pub fn modes() -> impl Iterator<Item = [&'static str; 2]> {
    TIERS.iter().flat_map(|&tier| DISPATCHES.map(|dispatch| [tier, dispatch]))
}

pub fn command() -> Command {
    // Under emulation, this has the emulator's command line.
    let runner = std::env::var("PICACHE_RUNNER").unwrap_or_default();
    let mut words = runner.split_whitespace().chain([env!("CARGO_BIN_EXE_lox")]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

pub fn run(options: &[&str], file: &Path) -> Outcome {
    let ended = command().args(options).arg(file).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { status: ended.status.code(), output: text(ended.stdout), errors: text(ended.stderr) }
}

pub fn save(name: &str, source: impl AsRef<[u8]>) -> PathBuf {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name).with_extension("lox");
    std::fs::write(&file, source).unwrap();
    file
}

#[track_caller]
pub fn assert_prints(options: &[&str], file: &Path, output: &str) {
    let outcome = run(options, file);
    assert_eq!((outcome.status, &*outcome.output), (Some(0), output), "{options:?}: {outcome:?}");
}

#[track_caller]
pub fn assert_fails(options: &[&str], file: &Path, status: i32, message: &str) {
    let outcome = run(options, file);
    let is_right = outcome.status == Some(status) && outcome.errors.contains(message);
    assert!(is_right, "{} with {options:?}: {outcome:?}", file.display());
}
