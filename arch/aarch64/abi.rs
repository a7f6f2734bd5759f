//! The C convention of each OS, and the roles that stubs give to registers.
#![forbid(unsafe_code)]

use crate::arch::handler::{Inputs, OperandPlace};
use crate::arch::{Abi, Handover};
use crate::stubs::action::{Action, OPERANDS};
use crate::stubs::plan::{Registers, SpillArea};

/// Holds a thunk's origin.
pub(super) const ORIGIN: u8 = 16;
/// Every indirect jump to a callee goes through this one, since `bti c` accepts a `br` only from x16 or x17.
pub(super) const JUMP: u8 = 17;
pub(super) const LINK_REGISTER: u8 = 30;
/// The trampoline has an entry for each register that may hold the context, this far apart.
pub(super) const TRAMPOLINE_ENTRY_BYTES: u64 = 12;

/// AAPCS64.
pub const LINUX: Abi = Abi {
    names: &[
        "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
        "x14", "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26",
        "x27", "x28", "x29", "x30", "sp",
    ],
    arguments: &[0, 1, 2, 3, 4, 5, 6, 7],
    stack_arguments: 0,
    scratch: &[9, 10, 11, 12, 13, 14, 15, ORIGIN, JUMP],
    data: 9,
    result: 0,
    reserved: &[18, 29, LINK_REGISTER, 31],
    never_data: &[JUMP],
    required_scratch: &[ORIGIN, JUMP],
    min_scratch: 5,
    parking: SpillArea { origin: 0, key: 0, context: 0, temporary: 0 },
};

/// Where a thunk leaves its origin, and a stub a table's record.
pub fn origin_register(_registers: &Registers) -> u8 {
    ORIGIN
}

/// The scratch registers that have no role of their own. There are at least three.
pub(super) fn spare(registers: &Registers) -> impl Iterator<Item = u8> {
    registers.scratch.iter().copied().filter(|&it| it != JUMP && it != ORIGIN)
}

fn operand_registers(registers: &Registers) -> [u8; 3] {
    let mut spare = spare(registers);
    let [first, second] = [(); 2].map(|()| spare.next().expect("enough scratch"));
    [first, second, ORIGIN]
}

/// Where a miss leaves the operands of `action` for its handler's code.
pub fn hand_over(registers: &Registers, action: Action) -> Handover {
    let numbers = operand_registers(registers);
    Handover {
        registers: OPERANDS.map(|it| Some((numbers[it as usize], action.get(it)))),
        parked: 0,
    }
}

/// The same places, as that code sees them.
pub(super) fn handed_over(registers: &Registers) -> Inputs {
    Inputs::new(operand_registers(registers).map(OperandPlace::Register))
}
