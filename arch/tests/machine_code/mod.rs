//! Tests of the backends' machine code, with no engine around it. Most run the host's.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod cpu;
mod isa;
mod machine;
mod oracle;
mod ordering;
mod programs;
mod property;
mod random;
mod scenario;
mod slot_len;
mod space;
mod stepper;
mod tables;
mod templates;
mod trampoline;
#[cfg_attr(target_os = "linux", path = "views/linux.rs")]
#[cfg_attr(windows, path = "views/windows.rs")]
mod views;

use crate::arch::Abi;
use crate::os::{Host, Os};

const ABI: &Abi = Host::ABI;
