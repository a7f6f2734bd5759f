//! The operations and operands of x86-64 instructions, and their translation to iced's names.

use iced_x86::{Code, MemoryOperand, Register};

use super::{JumpTarget, Reg};
use crate::stubs::key::Width;

/// An operand of an instruction.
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
    /// `[rip + distance]`. The instruction can have no immediate, since the distance must be its
    /// last four bytes.
    Relative(JumpTarget),
}

impl MachineOperand {
    /// The operand for the memory that is `bytes` further on.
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

/// The instructions that have two operands, by mnemonic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Mov,
    Add,
    Sub,
    And,
    Or,
    Xor,
    Cmp,
    Test,
    Imul,
    Lea,
    Shl,
    Shr,
    Sar,
    Rol,
}

/// The opcode of `op` for these operands. It has the shortest immediate that fits.
pub(super) fn select(op: Op, width: Width, left: MachineOperand, right: MachineOperand) -> Code {
    let [narrow, wide] = match right {
        MachineOperand::Immediate(value) => with_immediate(op, value),
        _ => without_immediate(op, left),
    };
    if width == Width::Bits64 { wide } else { narrow }
}

/// The 32-bit and the 64-bit opcode of `op` with an immediate on the right.
fn with_immediate(op: Op, value: i32) -> [Code; 2] {
    use Code::*;
    let is_byte = i8::try_from(value).is_ok();
    match op {
        Op::Add if is_byte => [Add_rm32_imm8, Add_rm64_imm8],
        Op::Add => [Add_rm32_imm32, Add_rm64_imm32],
        Op::And if is_byte => [And_rm32_imm8, And_rm64_imm8],
        Op::And => [And_rm32_imm32, And_rm64_imm32],
        Op::Or if is_byte => [Or_rm32_imm8, Or_rm64_imm8],
        Op::Or => [Or_rm32_imm32, Or_rm64_imm32],
        Op::Xor if is_byte => [Xor_rm32_imm8, Xor_rm64_imm8],
        Op::Xor => [Xor_rm32_imm32, Xor_rm64_imm32],
        Op::Cmp if is_byte => [Cmp_rm32_imm8, Cmp_rm64_imm8],
        Op::Cmp => [Cmp_rm32_imm32, Cmp_rm64_imm32],
        Op::Mov => [Mov_rm32_imm32, Mov_rm64_imm32],
        Op::Test => [Test_rm32_imm32, Test_rm64_imm32],
        Op::Shl => [Shl_rm32_imm8, Shl_rm64_imm8],
        Op::Shr => [Shr_rm32_imm8, Shr_rm64_imm8],
        Op::Sar => [Sar_rm32_imm8, Sar_rm64_imm8],
        Op::Rol => [Rol_rm32_imm8, Rol_rm64_imm8],
        Op::Imul | Op::Lea | Op::Sub => unreachable!("{op:?} with an immediate"),
    }
}

/// The 32-bit and the 64-bit opcode of `op` with a register or memory on the right.
fn without_immediate(op: Op, left: MachineOperand) -> [Code; 2] {
    use Code::*;
    use MachineOperand::Register;
    match (op, left) {
        (Op::Mov, Register(_)) => [Mov_r32_rm32, Mov_r64_rm64],
        (Op::Mov, _) => [Mov_rm32_r32, Mov_rm64_r64],
        (Op::Cmp, Register(_)) => [Cmp_r32_rm32, Cmp_r64_rm64],
        (Op::Cmp, _) => [Cmp_rm32_r32, Cmp_rm64_r64],
        (Op::Add, Register(_)) => [Add_r32_rm32, Add_r64_rm64],
        (Op::Sub, Register(_)) => [Sub_r32_rm32, Sub_r64_rm64],
        (Op::And, Register(_)) => [And_r32_rm32, And_r64_rm64],
        (Op::Or, Register(_)) => [Or_r32_rm32, Or_r64_rm64],
        (Op::Xor, Register(_)) => [Xor_r32_rm32, Xor_r64_rm64],
        (Op::Imul, Register(_)) => [Imul_r32_rm32, Imul_r64_rm64],
        (Op::Lea, Register(_)) => [Lea_r32_m, Lea_r64_m],
        (Op::Test, _) => [Test_rm32_r32, Test_rm64_r64],
        _ => unreachable!("{op:?} with {left:?} on the left"),
    }
}

/// iced's name for the low 32 or all 64 bits of a register.
pub(super) fn register(width: Width, number: Reg) -> Register {
    let first = if width == Width::Bits64 { Register::RAX } else { Register::EAX };
    first + u32::from(number)
}

/// iced's name for the low 8 bits of a register.
pub(super) fn low_byte(number: Reg) -> Register {
    // iced lists ah, ch, dh and bh before spl.
    Register::AL + u32::from(if number < 4 { number } else { number + 4 })
}

/// iced's form of an operand in memory. The distance of a relative one is filled in later.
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
