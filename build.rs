//! Says what the target has, for the code, tests, examples and benches of each package that names
//! this file as its build script.
//!
//! - `cfg(machine_code)`: sites can be patched there. Elsewhere there are only lookups.
//! - `cfg(backend = "…")`: the ISA whose registers and instructions the API speaks of, or `none`.

use std::env;

/// Each as `target_os` and `target_arch`.
const WITH_MACHINE_CODE: &[(&str, &str)] =
    &[("linux", "x86_64"), ("linux", "aarch64"), ("windows", "x86_64")];

pub fn main() {
    let target = |what| env::var(format!("CARGO_CFG_TARGET_{what}")).expect("cargo sets it");
    let (os, arch) = (target("OS"), target("ARCH"));
    // Stubs take a pointer for eight bytes, low byte first.
    let words_suit = target("POINTER_WIDTH") == "64" && target("ENDIAN") == "little";
    if words_suit && WITH_MACHINE_CODE.contains(&(&os, &arch)) {
        println!("cargo::rustc-cfg=machine_code");
    }

    let backend = match &*arch {
        "x86_64" | "aarch64" => &arch,
        // The loom model is a machine of its own, which needs some encoding for its branches.
        _ if env::var_os("CARGO_CFG_PICACHE_LOOM").is_some() => "aarch64",
        _ => "none",
    };
    println!("cargo::rustc-cfg=backend=\"{backend}\"");

    println!("cargo::rustc-check-cfg=cfg(machine_code)");
    println!(r#"cargo::rustc-check-cfg=cfg(backend, values("x86_64", "aarch64", "none"))"#);
    // The script is run again whenever it is compiled again, and needs no other reason.
    println!("cargo::rerun-if-env-changed=CARGO_CFG_PICACHE_LOOM");
}
