//! The aarch64 backend. The header of [`arch`](super) says what each file is for.

pub mod abi;
#[cfg(feature = "disassembly")]
mod disassembly;
mod encode;
#[allow(dead_code, unused_imports, reason = "only an OS that runs machine code uses it")]
pub mod flush;
pub mod lower;
pub mod site;
#[cfg(test)]
mod tests;
#[cfg(all(machine_code, target_arch = "aarch64"))]
#[allow(dead_code, unused_imports, reason = "only an OS that runs machine code uses it")]
pub mod thread;
#[cfg(all(machine_code, target_arch = "aarch64"))]
#[allow(dead_code, unused_imports, reason = "only an OS that runs machine code uses it")]
pub mod trampoline;

#[cfg(feature = "disassembly")]
#[cfg_attr(not(backend = "aarch64"), allow(unused_imports))]
pub use disassembly::disassemble;
