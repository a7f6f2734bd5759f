//! The C convention of each OS, and the roles that stubs give to registers.
#![forbid(unsafe_code)]

use crate::arch::Abi;
use crate::stubs::plan::{Parking, Registers};

/// Holds a thunk's origin.
pub(super) const ORIGIN: u8 = 16;
/// Every indirect jump goes through this one, since `bti c` accepts a `br` only from x16 or x17.
pub(super) const JUMP: u8 = 17;
pub(super) const LINK: u8 = 30;

/// AAPCS64.
pub const LINUX: Abi = Abi {
    names: &[
        "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
        "x14", "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26",
        "x27", "x28", "x29", "x30", "sp",
    ],
    arguments: &[0, 1, 2, 3, 4, 5, 6, 7],
    scratch: &[9, 10, 11, 12, 13, 14, 15, ORIGIN, JUMP],
    data: 9,
    result: 0,
    reserved: &[18, 29, LINK, 31],
    never_data: &[JUMP],
    required_scratch: &[ORIGIN, JUMP],
    min_scratch: 5,
    parking: Parking { origin: 0, key: 0, context: 0, spill: 0 },
};

/// Where a thunk leaves its origin.
pub fn origin_register(_registers: &Registers) -> u8 {
    ORIGIN
}

/// Where the miss handler leaves a field's sign-extended offset for the field tail.
pub fn offset_register(registers: &Registers) -> u8 {
    origin_register(registers)
}
