//! Gives the shared library its soname and keeps it loaded, and tells the tests what they are built for.

use std::env;

#[path = "../build.rs"]
mod target;

fn main() {
    target::main();
    let variable = |name| env::var(name).expect("cargo sets it");
    if variable("CARGO_CFG_TARGET_OS") == "linux" {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libpicache.so.1");
        // The encoder's tables are on the heap for good, so each unloading would lose them.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
    println!("cargo::rustc-env=PICACHE_HOST={}", variable("HOST"));
    println!("cargo::rustc-env=PICACHE_TARGET={}", variable("TARGET"));
    println!("cargo::rerun-if-changed=build.rs");
}
