//! The C convention of each OS, and the roles that stubs give to registers.
#![forbid(unsafe_code)]

use crate::arch::handler::{Inputs, OperandPlace};
use crate::arch::{Abi, Handover};
use crate::stubs::action::{Action, OPERANDS};
use crate::stubs::plan::{Registers, SpillArea};

/// The register in which a thunk leaves its origin.
pub(super) const ORIGIN: u8 = 16;
/// The register that every indirect jump to a callee goes through. A callee's `bti c` accepts a
/// `br` only from x16 or x17.
pub(super) const JUMP: u8 = 17;
/// The register in which a call leaves its return address.
pub(super) const LINK_REGISTER: u8 = 30;
/// The distance between the trampoline's entries. It has one for each register in which a miss
/// entry may pass its context.
pub(super) const TRAMPOLINE_ENTRY_BYTES: u64 = 12;

/// The AAPCS64 convention.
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
    spill_area: SpillArea::UNUSED,
};

/// The register in which a thunk leaves its origin, and a stub the address of an action record.
pub fn origin_register(_registers: &Registers) -> u8 {
    ORIGIN
}

/// The scratch registers that have no role of their own. There are at least three.
pub(super) fn spare(registers: &Registers) -> impl Iterator<Item = u8> {
    registers.scratch.iter().copied().filter(|&register| register != JUMP && register != ORIGIN)
}

/// The scratch registers that may hold a handler's values, which is all but [`JUMP`].
pub(super) fn for_handlers(registers: &Registers) -> impl Iterator<Item = u8> {
    spare(registers).chain([ORIGIN])
}

/// The first `N` of the [`spare`] registers.
pub(super) fn first_spare<const N: usize>(registers: &Registers) -> [u8; N] {
    let mut spare = spare(registers);
    std::array::from_fn(|_| spare.next().expect("enough scratch registers"))
}

/// The registers in which a miss leaves the three operands.
fn operand_registers(registers: &Registers) -> [u8; 3] {
    let [first, second] = first_spare(registers);
    [first, second, ORIGIN]
}

/// Where a miss leaves the operands of `action` for its handler's standalone code.
pub fn hand_over(registers: &Registers, action: Action) -> Handover {
    let numbers = operand_registers(registers);
    Handover {
        registers: OPERANDS.map(|operand| Some((numbers[operand as usize], action.get(operand)))),
        spilled: 0,
    }
}

/// Where [`hand_over`] leaves the operands, as the handler compiler sees it.
pub(super) fn handed_over(registers: &Registers) -> Inputs {
    Inputs::new(operand_registers(registers).map(OperandPlace::Register))
}
