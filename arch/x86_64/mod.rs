//! The x86-64 backend. The header of [`arch`](super) says what each file is for. Only `nops` and
//! `template` have no counterpart in the aarch64 backend.

pub mod abi;
#[cfg(feature = "disassembly")]
mod disassembly;
mod encode;
#[allow(dead_code, unused_imports, reason = "only an OS that runs machine code uses it")]
pub mod flush;
pub mod lower;
mod nops;
pub mod site;
mod template;
#[cfg(test)]
mod tests;
#[cfg(all(machine_code, target_arch = "x86_64"))]
#[allow(dead_code, unused_imports, reason = "only an OS that runs machine code uses it")]
pub mod thread;
#[cfg(all(machine_code, target_arch = "x86_64"))]
#[allow(dead_code, unused_imports, reason = "only an OS that runs machine code uses it")]
pub mod trampoline;

#[cfg(feature = "disassembly")]
#[cfg_attr(not(backend = "x86_64"), allow(unused_imports))]
pub use disassembly::disassemble;
