//! What a random scenario must know of the backend that it is for.

use crate::arch::handler::{Placement, Unfit};
use crate::arch::{Abi, aarch64, host, x86_64};
use crate::stubs::plan::Layout;
use crate::stubs::program::CheckedProgram;

/// One backend, with one ABI.
pub struct Isa {
    pub abi: &'static Abi,
    pub check: fn(&Layout, &CheckedProgram, Placement) -> Result<(), Unfit>,
}

impl Isa {
    /// Whether the layout's convention has room for a handler, wherever its code is.
    pub fn fits(&self, layout: &Layout, program: &CheckedProgram) -> bool {
        let fits = |placement| (self.check)(layout, program, placement).is_ok();
        fits(Placement::Stub) && fits(Placement::Slot)
    }
}

pub const HOST: Isa = Isa { abi: super::ABI, check: host::lower::handler::check };
pub const X86_64: Isa = Isa { abi: &x86_64::abi::LINUX, check: x86_64::lower::handler::check };
pub const AARCH64: Isa = Isa { abi: &aarch64::abi::LINUX, check: aarch64::lower::handler::check };
