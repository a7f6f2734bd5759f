//! What a random scenario must know of the backend that it is for.

use crate::arch::{Abi, aarch64, host, x86_64};
use crate::stubs::plan::Layout;
use crate::stubs::program::CheckedProgram;

/// One backend, with one ABI.
pub struct Isa {
    pub abi: &'static Abi,
    /// Whether the layout's convention has room for the values of a handler.
    pub fits: fn(&Layout, &CheckedProgram) -> bool,
}

pub const HOST: Isa = Isa { abi: super::ABI, fits: host::lower::handler::fits };
pub const X86_64: Isa = Isa { abi: &x86_64::abi::LINUX, fits: x86_64::lower::handler::fits };
pub const AARCH64: Isa = Isa { abi: &aarch64::abi::LINUX, fits: aarch64::lower::handler::fits };
