//! A virtual machine for SOM, a small Smalltalk, in which message sends are picache sites.
//!
//! A method goes from `syntax` through `analyze` to a `tree`, which `jit` compiles with
//! Cranelift, into a module of `picache-cranelift`. All that touches picache's sites is in
//! `dispatch::sites`: start reading there.
#![cfg(all(machine_code, target_os = "linux", target_env = "gnu"))]

mod analyze;
mod class;
mod dispatch;
mod heap;
mod jit;
mod loader;
mod memory;
mod primitives;
mod syntax;
mod tree;
mod value;
mod vm;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use dispatch::Mode;

const USAGE: &str = "\
usage: som [options] File.som [arguments...]

  -cp DIR:DIR      where to look for classes, after the directory of File.som
  --dispatch=MODE  patched (the default), cache or lookup
  --heap=MIB       the most memory for objects (default 2048)
  --stats          at exit, print how polymorphic the send sites were
  -h, --help       print this text";

struct Options {
    class_path: Vec<PathBuf>,
    mode: Mode,
    heap_size: usize,
    stats: bool,
    /// A file, or the name of a class on the class path.
    program: String,
    arguments: Vec<String>,
}

/// `None` if the user asked for help.
fn parse_options() -> Result<Option<Options>, String> {
    let words = std::env::args_os().skip(1).map(|word| word.into_string());
    let words: Result<Vec<String>, _> = words.collect();
    let mut words = words.map_err(|word| format!("{word:?} is not valid UTF-8"))?.into_iter();
    let (mut class_path, mut mode, mut stats) = (Vec::new(), Mode::Patched, false);
    let mut heap_size = 2048 << 20;
    let program = loop {
        let word = words.next().ok_or("no program to run")?;
        match word.split_once('=').unwrap_or((&word, "")) {
            ("-h" | "--help", "") => return Ok(None),
            ("-cp", "") => {
                let list = words.next().ok_or("-cp needs a list of directories")?;
                class_path.extend(list.split(':').filter(|d| !d.is_empty()).map(PathBuf::from));
            }
            ("--dispatch", "patched") => mode = Mode::Patched,
            ("--dispatch", "cache") => mode = Mode::Cache,
            ("--dispatch", "lookup") => mode = Mode::Lookup,
            ("--dispatch", _) => return Err("--dispatch= takes patched, cache or lookup".into()),
            ("--heap", size) => {
                let size = size.parse::<u32>().ok().filter(|&size| size > 0);
                heap_size = (size.ok_or("--heap= takes a positive number of MiB")? as usize) << 20;
            }
            ("--stats", "") => stats = true,
            _ if word.starts_with('-') => return Err(format!("unknown option {word}")),
            _ => break word,
        }
    };
    if let Some(missing) = class_path.iter().find(|directory| !directory.is_dir()) {
        return Err(format!("{} is on the class path but is not a directory", missing.display()));
    }
    class_path.splice(..0, Path::new(&program).parent().map(PathBuf::from));
    Ok(Some(Options { class_path, mode, heap_size, stats, program, arguments: words.collect() }))
}

pub fn main() -> ExitCode {
    match parse_options() {
        Ok(Some(options)) => {
            let thread = std::thread::Builder::new().stack_size(vm::THREAD_STACK);
            match thread.spawn(|| vm::run(options)) {
                // The VM ends the process itself, so its thread ends only by a panic.
                Ok(thread) => drop(thread.join()),
                Err(cause) => eprintln!("som: cannot start the VM's thread: {cause}"),
            }
            ExitCode::FAILURE
        }
        Ok(None) => {
            println!("{USAGE}");
            ExitCode::SUCCESS
        }
        Err(message) => {
            eprintln!("som: {message}\n{USAGE}");
            ExitCode::from(2)
        }
    }
}
