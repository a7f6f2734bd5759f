//! A Lox virtual machine on picache. `README.md` is its manual, and all that uses picache's sites
//! is in `dispatch/patched`.

mod bytecode;
mod dispatch;
mod heap;
#[cfg(jit)]
mod jit;
mod syntax;
mod vm;

use std::path::{Path, PathBuf};
use std::process::exit;

use dispatch::{DataCaches, Dispatch, Patched};
use vm::{Options, Tier, Vm};

const USAGE: &str = "\
usage: lox [options] FILE
  --tier=interpreter|jit|auto  the default, auto, compiles what is hot where it can
  --dispatch=patched|cache     picache's sites, the default, or inline data caches
  --stats                      show sites by state at the end
  --stress-gc                  collect at every allocation";

// As in `sysexits.h`.
const BAD_USAGE: i32 = 64;
const COMPILE_ERROR: i32 = 65;
const UNAVAILABLE: i32 = 69;
const RUNTIME_ERROR: i32 = 70;
const IO_ERROR: i32 = 74;

type Failure = (i32, String);

fn run<D: Dispatch>(path: &Path, mut options: Options) -> Result<(), Failure> {
    let text = std::fs::read_to_string(path)
        .map_err(|cause| (IO_ERROR, format!("lox: cannot read {}: {cause}", path.display())))?;
    let source = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let tree = syntax::parse(&source).map_err(|errors| (COMPILE_ERROR, errors.join("\n")))?;

    let unavailable = |cause| (UNAVAILABLE, format!("lox: {cause}"));
    let mut dispatch = D::new(options.tier != Tier::Interpreter).map_err(unavailable)?;
    let no_jit = || "there is one only for Linux on x86-64 and aarch64".to_owned();
    match (options.tier, if cfg!(jit) { dispatch.can_run_code() } else { Err(no_jit()) }) {
        (Tier::Jit, Err(cause)) => return Err(unavailable(format!("no JIT here: {cause}"))),
        (_, Err(_)) => options.tier = Tier::Interpreter,
        (_, Ok(())) => {}
    }
    let program = bytecode::compile(tree, |selector| dispatch.site(selector))
        .map_err(|error| (COMPILE_ERROR, error))?;
    Vm::run(program, dispatch, options)
}

fn start() -> Result<(), Failure> {
    let mut options = Options { tier: Tier::Auto, shows_stats: false, collects_always: false };
    let mut run_file: fn(&Path, Options) -> _ = run::<Patched>;
    let mut files = Vec::new();
    for argument in std::env::args_os().skip(1) {
        match &*argument.to_string_lossy() {
            "--tier=interpreter" => options.tier = Tier::Interpreter,
            "--tier=jit" => options.tier = Tier::Jit,
            "--tier=auto" => options.tier = Tier::Auto,
            "--dispatch=patched" => run_file = run::<Patched>,
            "--dispatch=cache" => run_file = run::<DataCaches>,
            "--stats" => options.shows_stats = true,
            "--stress-gc" => options.collects_always = true,
            "--help" | "-h" => {
                println!("{USAGE}");
                return Ok(());
            }
            other if other.starts_with('-') => {
                return Err((BAD_USAGE, format!("lox: unknown option {other}\n{USAGE}")));
            }
            _ => files.push(PathBuf::from(argument)),
        }
    }
    let Ok([file]) = <[PathBuf; 1]>::try_from(files) else {
        return Err((BAD_USAGE, format!("lox: expected one file\n{USAGE}")));
    };
    // The main thread's stack is too small for deep programs, and its size is not known.
    let thread = std::thread::Builder::new().stack_size(vm::NATIVE_STACK);
    let running = thread
        .spawn(move || run_file(&file, options))
        .map_err(|cause| (UNAVAILABLE, format!("lox: cannot start a thread: {cause}")))?;
    running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn main() {
    if let Err((status, message)) = start() {
        eprintln!("{message}");
        exit(status);
    }
}
