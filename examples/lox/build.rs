//! Defines `cfg(jit)` for the platforms that have a JIT.

use std::env::var;

fn main() {
    let is = |what, value| var(format!("CARGO_CFG_TARGET_{what}")).is_ok_and(|it| it == value);
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(jit)");
    if is("OS", "linux")
        && is("POINTER_WIDTH", "64")
        && (is("ARCH", "x86_64") || is("ARCH", "aarch64"))
    {
        println!("cargo::rustc-cfg=jit");
    }
}
