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

/// The System V convention.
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
    // These words are in the red zone. The word at -8 is left for the trampoline's frame pointer.
    spill_area: SpillArea { origin: -16, key: -24, context: -32, temporary: -40 },
};

/// Microsoft's x64 convention.
#[cfg_attr(not(windows), allow(dead_code))]
pub const WINDOWS: Abi = Abi {
    arguments: &[RCX, RDX, 8, 9],
    stack_arguments: 2,
    // There is no red zone. These are the home space, which a caller leaves above its return
    // address.
    spill_area: SpillArea { origin: 8, key: 16, context: 24, temporary: 32 },
    ..LINUX
};

/// The register in which a thunk leaves its origin, and a stub the address of an action record.
pub fn origin_register(registers: &Registers) -> u8 {
    registers.scratch[0]
}

/// Where a miss leaves the operands of `action` for its handler's standalone code. There may be
/// only two scratch registers, so the second operand is spilled.
pub fn hand_over(registers: &Registers, action: Action) -> Handover {
    let [first, second] = action.words;
    let offset = action.offset as u64;
    Handover {
        registers: [
            Some((registers.scratch[1], first)),
            None,
            Some((registers.scratch[0], offset)),
        ],
        spilled: second,
    }
}

/// Where [`hand_over`] leaves the operands, as the handler compiler sees it.
pub(super) fn handed_over(registers: &Registers) -> Inputs {
    Inputs::new([
        OperandPlace::Register(registers.scratch[1]),
        OperandPlace::Spilled(0),
        OperandPlace::Register(registers.scratch[0]),
    ])
}

/// The offsets of a handler's spill words. The call can no longer miss, so the handler may use the
/// whole area. The key's word comes first, because a miss leaves an operand there.
pub(super) fn spill_offsets(area: SpillArea) -> [i32; 4] {
    [area.key, area.context, area.temporary, area.origin]
}
