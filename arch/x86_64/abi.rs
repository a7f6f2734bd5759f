//! The C convention of each OS, and the roles that stubs give to registers.
#![forbid(unsafe_code)]

use crate::arch::Abi;
use crate::stubs::plan::{Parking, Registers};

const RAX: u8 = 0;
const RCX: u8 = 1;
const RDX: u8 = 2;
pub(super) const RSP: u8 = 4;
const RSI: u8 = 6;
const RDI: u8 = 7;

/// System V.
pub const LINUX: Abi = Abi {
    names: &[
        "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12",
        "r13", "r14", "r15",
    ],
    arguments: &[RDI, RSI, RDX, RCX, 8, 9],
    scratch: &[11, 10],
    data: 10,
    result: RAX,
    reserved: &[RSP],
    never_data: &[],
    required_scratch: &[],
    min_scratch: 2,
    // In the red zone. The word at -8 is left for the trampoline's frame pointer.
    parking: Parking { origin: -16, key: -24, context: -32, spill: -40 },
};

/// Where a thunk leaves its origin.
pub fn origin_register(registers: &Registers) -> u8 {
    registers.scratch[0]
}

/// Where the miss handler leaves a field's sign-extended offset for the field tail.
pub fn offset_register(registers: &Registers) -> u8 {
    origin_register(registers)
}
