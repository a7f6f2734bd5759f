//! The `som` command. The VM is in `lib.rs`.

use std::process::ExitCode;

#[cfg(all(machine_code, target_os = "linux", target_env = "gnu"))]
fn main() -> ExitCode {
    picache_som::main()
}

#[cfg(not(all(machine_code, target_os = "linux", target_env = "gnu")))]
fn main() -> ExitCode {
    eprintln!("som: this VM runs only on Linux with glibc, on x86-64 or aarch64");
    ExitCode::FAILURE
}
