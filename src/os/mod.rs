//! The machine under the engine: mappings, cache flushes, barriers and `fork`.
//!
//! Each implementation offers the same names: `Host`, `Mapping`, `flush`, `store_word`,
//! `trampoline`, `returner`, `caller`, `RUNS_CODE`, `fork_safe` and `PerfMap`.

#[cfg_attr(picache_loom, path = "model/mod.rs")]
#[cfg_attr(
    all(
        not(picache_loom),
        all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))
    ),
    path = "linux/mod.rs"
)]
#[cfg_attr(
    not(any(
        picache_loom,
        all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))
    )),
    path = "none.rs"
)]
mod machine;

pub use machine::*;

/// What the VM allows us to ask of the host.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub memfd: bool,
    /// Off when the VM has one thread.
    pub barriers: bool,
    pub branch_protection: bool,
}

/// Where a new mapping goes.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// Wholly within branch range of this address.
    Near(#[allow(dead_code, reason = "a platform with no backend maps nothing")] u64),
    /// Near the program's own code if there is room, so that calls to it need no veneer.
    Anywhere,
}
