//! The C convention of each OS, and the roles that stubs give to registers.
#![forbid(unsafe_code)]

use crate::arch::handler::{Inputs, OperandPlace};
use crate::arch::{Abi, Handover};
use crate::stubs::action::Action;
use crate::stubs::plan::{Registers, SpillArea};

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
    stack_arguments: 0,
    scratch: &[11, 10],
    data: 10,
    result: RAX,
    reserved: &[RSP],
    never_data: &[],
    required_scratch: &[],
    min_scratch: 2,
    // In the red zone. The word at -8 is left for the trampoline's frame pointer.
    parking: SpillArea { origin: -16, key: -24, context: -32, temporary: -40 },
};

/// Microsoft's x64 convention.
#[cfg_attr(not(windows), allow(dead_code))]
pub const WINDOWS: Abi = Abi {
    arguments: &[RCX, RDX, 8, 9],
    stack_arguments: 2,
    // There is no red zone. These are the home space, which a caller leaves above its return address.
    parking: SpillArea { origin: 8, key: 16, context: 24, temporary: 32 },
    ..LINUX
};

/// Where a thunk leaves its origin, and a stub a table's record.
pub fn origin_register(registers: &Registers) -> u8 {
    registers.scratch[0]
}

/// Where a miss leaves the operands of `action` for its handler's code.
pub fn hand_over(registers: &Registers, action: Action) -> Handover {
    let [offset, first] = [0, 1].map(|index| registers.scratch[index]);
    let set = [Some((first, action.words[0])), None, Some((offset, action.offset as u64))];
    Handover { registers: set, parked: action.words[1] }
}

/// The same places, as that code sees them.
pub(super) fn handed_over(registers: &Registers) -> Inputs {
    let [offset, first] = [0, 1].map(|index| OperandPlace::Register(registers.scratch[index]));
    Inputs::new([first, OperandPlace::Spilled(0), offset])
}

/// A handler can no longer miss, so it has all four words. The first is the key's.
pub(super) fn spill_offsets(SpillArea { origin, key, context, temporary }: SpillArea) -> [i32; 4] {
    [key, context, temporary, origin]
}
