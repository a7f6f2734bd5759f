//! What profilers, debuggers and the process's unwinder are told of generated code.
//!
//! | file | its job |
//! |---|---|
//! | `tools` | the profilers and debuggers that an engine has opened, and what they have been told |
//! | `routine_names`, `names` | what a routine is called: its kind, and the VM's names for its selector and keys |
//! | `unwind_info`, `unwinding` | whether the unwinder is told of code, and of which ranges |
//! | `registries` | the lock around the lists that the whole process shares |
//! | `linux` | the formats and interfaces: the perf map, the jitdump, GDB and `__register_frame` |
//! | `none` | the stand-in for `linux` on other platforms, and under loom |
//!
//! Only an engine with machine code opens a tool, so a program that makes only lookups links none.

mod names;
#[cfg_attr(all(machine_code, target_os = "linux", not(picache_loom)), path = "linux/mod.rs")]
#[cfg_attr(not(all(machine_code, target_os = "linux", not(picache_loom))), path = "none.rs")]
mod platform;
mod registries;
mod routine_names;
mod tools;
mod unwind_info;
mod unwinding;

pub use names::{Named, Names};
pub use registries::lock_registries;
pub use routine_names::{routine_kind, stub_kind};
pub use tools::{ToolOptions, Tools, ToolsForking};
pub use unwind_info::UnwindInfo;
pub use unwinding::Unwinding;
