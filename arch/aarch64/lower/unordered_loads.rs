//! Finds the loads of a handler that nothing keeps in order yet. [`ordering`](super::ordering) says
//! why that matters, and what is done about them.

use crate::arch::aarch64::encode::Reg;
use crate::arch::aarch64::encode::instruction::ZERO;
use crate::arch::handler::{Destination, Instruction, RegOrImm, RegOrMem, label_count};

/// The registers whose values depend on every load that the next one must follow. The zero register
/// stands for constants, which are carriers only while there is no such load.
#[derive(Clone, Copy)]
pub(super) struct Carriers(u32);

impl Carriers {
    pub const ALL: Carriers = Carriers(u32::MAX);
    pub const NONE: Carriers = Carriers(0);

    pub fn only(register: Reg) -> Carriers {
        Carriers(1 << register)
    }
}

/// What must be emitted in front of one instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OrderingNeed {
    Nothing,
    /// It is a load whose address has no carrier, so the anchor must be added to that.
    Anchor,
    /// It is a branch that tests these registers, whose values come from loads. The anchor must
    /// depend on them from here on.
    Note([Option<Reg>; 2]),
}

/// What is known of the registers at one point, with a bit for each.
#[derive(Clone, Copy)]
struct Knowledge {
    carriers: u32,
    /// The registers whose values may come from the handler's own loads.
    loaded: u32,
}

impl Knowledge {
    /// What is known where no path leads. Joining it to other knowledge changes nothing.
    const UNREACHED: Knowledge = Knowledge { carriers: u32::MAX, loaded: 0 };

    /// What is known where this path and the `other` come together.
    fn joined(self, other: Knowledge) -> Knowledge {
        Knowledge { carriers: self.carriers & other.carriers, loaded: self.loaded | other.loaded }
    }

    fn write(&mut self, to: Reg, is_carrier: bool, is_loaded: bool) {
        self.carriers = self.carriers & !(1 << to) | u32::from(is_carrier) << to;
        self.loaded = self.loaded & !(1 << to) | u32::from(is_loaded) << to;
    }

    /// Notes that `to` has been computed from the registers in `inputs`.
    fn compute(&mut self, to: Reg, inputs: u32) {
        self.write(to, self.carriers & inputs != 0, self.loaded & inputs != 0);
    }

    /// Notes a test of two registers, and returns what that needs.
    fn test(&mut self, operands: [Reg; 2]) -> OrderingNeed {
        let loaded =
            operands.map(|register| (self.loaded & 1 << register != 0).then_some(register));
        match loaded {
            [None, None] => return OrderingNeed::Nothing,
            // No other register is known to depend on the load that has been tested.
            [Some(only), None] | [None, Some(only)] => self.carriers &= 1 << only,
            [Some(_), Some(_)] => self.carriers = 0,
        }
        OrderingNeed::Note(loaded)
    }
}

/// The register of `input`, where the zero register stands for any constant.
fn register(input: RegOrImm) -> Reg {
    match input {
        RegOrImm::Register(register) => register,
        RegOrImm::Immediate(_) => ZERO,
    }
}

/// What each of a handler's `instructions` needs, if it starts with these `carriers`.
pub(super) fn ordering_needs(
    instructions: &[Instruction],
    carriers: Carriers,
) -> Vec<OrderingNeed> {
    let mut here = Knowledge { carriers: carriers.0, loaded: 0 };
    // Every branch goes forwards, so a label's knowledge is complete when the loop comes to it.
    let mut at_labels = vec![Knowledge::UNREACHED; label_count(instructions)];
    let mut needs = Vec::with_capacity(instructions.len());
    for &instruction in instructions {
        let mut need = OrderingNeed::Nothing;
        match instruction {
            Instruction::Move { to, from } => here.compute(to, 1 << register(from)),
            Instruction::Arithmetic { to, left, right, .. } => {
                here.compute(to, 1 << left | 1 << register(right));
            }
            Instruction::Load { to, address, .. } => {
                let parts = 1 << address.base | 1 << address.index.unwrap_or(ZERO);
                if here.carriers & parts == 0 {
                    need = OrderingNeed::Anchor;
                }
                here.write(to, true, true);
            }
            Instruction::Branch { left: RegOrMem::Register(left), right, to, .. } => {
                need = here.test([left, register(right)]);
                if let Destination::Label(number) = to {
                    at_labels[number] = at_labels[number].joined(here);
                }
            }
            Instruction::Label(number) => here = here.joined(at_labels[number]),
            Instruction::Jump(_) | Instruction::Return => here = Knowledge::UNREACHED,
            _ => {}
        }
        needs.push(need);
    }

    // There is no point in computing the anchor after its last use.
    let last_use = needs.iter().rposition(|&need| need == OrderingNeed::Anchor);
    needs[last_use.map_or(0, |index| index + 1)..].fill(OrderingNeed::Nothing);
    needs
}
