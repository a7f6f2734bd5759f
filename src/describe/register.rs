//! The host's integer registers, by name and by number.

use crate::os::{Host, Os};

/// An integer register of the host. Each has a constant with its name, such as `Register::RDI` on
/// x86-64 and `Register::X0` on aarch64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register(pub(crate) u8);

#[cfg(not(backend = "none"))]
macro_rules! names {
    ($($name:ident = $number:literal,)*) => {$(
        #[doc = concat!("The register that instructions encode as ", $number, ".")]
        pub const $name: Register = Register($number);
    )*};
}

#[cfg(backend = "x86_64")]
impl Register {
    names! {
        RAX = 0, RCX = 1, RDX = 2, RBX = 3, RSP = 4, RBP = 5, RSI = 6, RDI = 7, R8 = 8, R9 = 9,
        R10 = 10, R11 = 11, R12 = 12, R13 = 13, R14 = 14, R15 = 15,
    }
}

#[cfg(backend = "aarch64")]
impl Register {
    names! {
        X0 = 0, X1 = 1, X2 = 2, X3 = 3, X4 = 4, X5 = 5, X6 = 6, X7 = 7, X8 = 8, X9 = 9, X10 = 10,
        X11 = 11, X12 = 12, X13 = 13, X14 = 14, X15 = 15, X16 = 16, X17 = 17, X18 = 18, X19 = 19,
        X20 = 20, X21 = 21, X22 = 22, X23 = 23, X24 = 24, X25 = 25, X26 = 26, X27 = 27, X28 = 28,
        X29 = 29, X30 = 30,
    }
}

impl Register {
    /// The register that instructions encode as `number`, as a register allocator gives it. On an
    /// ISA with no backend it is only a number, up to 31.
    pub const fn new(number: u8) -> Register {
        Register(number)
    }

    /// Whether a convention can give it a role. Exactly these are saved on a miss.
    pub(crate) fn is_usable(self) -> bool {
        usize::from(self.0) < Host::ABI.names.len() && !Host::ABI.reserved.contains(&self.0)
    }
}

/// The number by which instructions encode the register. With this, dynasm takes a `Register` as an
/// operand.
impl From<Register> for u8 {
    fn from(register: Register) -> u8 {
        register.0
    }
}
