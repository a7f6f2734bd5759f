//! Operations and operands, and iced's names for them.

use iced_x86::{Code, MemoryOperand, Register};

use super::{Reg, Target};
use crate::stubs::key::Width;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MachineOperand {
    Register(Reg),
    Immediate(i32),
    /// `[base + offset]`
    Memory(Reg, i32),
    /// `[base + index * scale + offset]`
    Indexed {
        base: Reg,
        index: Reg,
        scale: u8,
        offset: i32,
    },
    /// `[rip + …]`. It cannot be combined with an immediate.
    Relative(Target),
}

impl MachineOperand {
    /// The memory `bytes` further on.
    pub fn plus(mut self, bytes: i32) -> MachineOperand {
        match &mut self {
            MachineOperand::Memory(_, offset) | MachineOperand::Indexed { offset, .. } => {
                *offset += bytes
            }
            _ => unreachable!("{self:?} has no offset"),
        }
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Mov,
    Add,
    Sub,
    And,
    Cmp,
    Test,
    Imul,
    Lea,
    Shl,
    Shr,
    Rol,
}

/// The 32-bit and the 64-bit form of `op` for these operands.
pub(super) fn select(op: Op, left: MachineOperand, right: MachineOperand) -> [Code; 2] {
    use Code::*;
    if let MachineOperand::Immediate(value) = right {
        return match (op, i8::try_from(value).is_ok()) {
            (Op::Add, true) => [Add_rm32_imm8, Add_rm64_imm8],
            (Op::Add, false) => [Add_rm32_imm32, Add_rm64_imm32],
            (Op::And, true) => [And_rm32_imm8, And_rm64_imm8],
            (Op::And, false) => [And_rm32_imm32, And_rm64_imm32],
            (Op::Cmp, true) => [Cmp_rm32_imm8, Cmp_rm64_imm8],
            (Op::Cmp, false) => [Cmp_rm32_imm32, Cmp_rm64_imm32],
            (Op::Mov, _) => [Mov_rm32_imm32, Mov_rm64_imm32],
            (Op::Test, _) => [Test_rm32_imm32, Test_rm64_imm32],
            (Op::Shl, _) => [Shl_rm32_imm8, Shl_rm64_imm8],
            (Op::Shr, _) => [Shr_rm32_imm8, Shr_rm64_imm8],
            (Op::Rol, _) => [Rol_rm32_imm8, Rol_rm64_imm8],
            (Op::Imul | Op::Lea | Op::Sub, _) => unreachable!("{op:?} with an immediate"),
        };
    }
    match (op, matches!(left, MachineOperand::Register(_))) {
        (Op::Mov, true) => [Mov_r32_rm32, Mov_r64_rm64],
        (Op::Mov, false) => [Mov_rm32_r32, Mov_rm64_r64],
        (Op::Cmp, true) => [Cmp_r32_rm32, Cmp_r64_rm64],
        (Op::Cmp, false) => [Cmp_rm32_r32, Cmp_rm64_r64],
        (Op::Add, true) => [Add_r32_rm32, Add_r64_rm64],
        (Op::Sub, true) => [Sub_r32_rm32, Sub_r64_rm64],
        (Op::And, true) => [And_r32_rm32, And_r64_rm64],
        (Op::Imul, true) => [Imul_r32_rm32, Imul_r64_rm64],
        (Op::Lea, true) => [Lea_r32_m, Lea_r64_m],
        (Op::Test, _) => [Test_rm32_r32, Test_rm64_r64],
        _ => unreachable!("{op:?} with {left:?} and {right:?}"),
    }
}

pub(super) fn register(width: Width, number: Reg) -> Register {
    let first = if width == Width::Bits64 { Register::RAX } else { Register::EAX };
    first + u32::from(number)
}

pub(super) fn low_byte(number: Reg) -> Register {
    // iced lists ah, ch, dh and bh before spl.
    Register::AL + u32::from(if number < 4 { number } else { number + 4 })
}

pub(super) fn memory(operand: MachineOperand) -> MemoryOperand {
    let wide = |number| register(Width::Bits64, number);
    let (base, index, scale, offset) = match operand {
        MachineOperand::Memory(base, offset) => (wide(base), Register::None, 1, offset),
        MachineOperand::Indexed { base, index, scale, offset } => {
            (wide(base), wide(index), scale, offset)
        }
        MachineOperand::Relative(_) => return MemoryOperand::with_base_displ(Register::RIP, 0),
        MachineOperand::Register(_) | MachineOperand::Immediate(_) => {
            unreachable!("{operand:?} as memory")
        }
    };
    // A displacement size of 1 asks for the shortest that fits.
    let size = u32::from(offset != 0);
    MemoryOperand::new(base, index, scale.into(), offset.into(), size, false, Register::None)
}
