//! The module as a VM uses it.
#![cfg(all(
    any(target_os = "linux", all(windows, target_arch = "x86_64")),
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
#![allow(clippy::result_large_err, reason = "the error is `cranelift-module`'s")]

mod differential;
mod freeing;
mod lazy;
mod linking;
mod redefining;
mod refusals;
mod sends;
mod support;
mod tables;
