//! Sets the shared library's linker options, and tells the crate and its tests what they are built for.

use std::env;

// The library's build script has the one list of targets with machine code, and sets
// `cfg(machine_code)` from it. A package has only one build script, so this one runs that one.
#[path = "../build.rs"]
mod library;

fn main() {
    library::main();
    if cargo_variable("CARGO_CFG_TARGET_OS") == "linux" {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libpicache.so.1");
        // Keep the library loaded. The encoder builds tables on the heap and never frees them, so each
        // unloading would leak them.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
    println!("cargo::rustc-env=PICACHE_HOST={}", cargo_variable("HOST"));
    println!("cargo::rustc-env=PICACHE_TARGET={}", cargo_variable("TARGET"));
    println!("cargo::rerun-if-changed=build.rs");
}

/// The value of an environment variable that cargo sets for every build script.
fn cargo_variable(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}
