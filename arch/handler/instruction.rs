//! The instructions that the handler compiler produces. They belong to no ISA, but their registers
//! are real ones, by hardware number.

use crate::stubs::operator::{Operator, Relation};
use crate::stubs::program::{Extension, Size};

/// A value that an instruction reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegOrImm {
    Register(u8),
    Immediate(u64),
}

/// The value that a branch tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegOrMem {
    Register(u8),
    /// Only for a backend that [can test memory](super::Resources::can_test_memory). If the size is
    /// below 64 bits it is 8 or 32, and the other operand is an immediate of that size.
    Memory(Size, Address<u8>),
}

/// The address `base + (index << shift) + offset`. `T` is a term before registers are allocated,
/// and a register afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address<T> {
    pub base: T,
    pub index: Option<T>,
    /// At most 3, and zero if there is no index.
    pub shift: u8,
    pub offset: i32,
}

impl<T> Address<T> {
    /// The address `base + offset`.
    pub fn at(base: T, offset: i32) -> Address<T> {
        Address { base, index: None, shift: 0, offset }
    }
}

/// What a branch asks of two words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Compare(Relation),
    /// Whether `left & right == 0`.
    ShareNoBit,
    /// Whether `left & right != 0`.
    ShareABit,
}

impl Question {
    /// The question whose answer is always the opposite.
    pub fn inverted(self) -> Question {
        match self {
            Question::Compare(relation) => Question::Compare(relation.inverted()),
            Question::ShareNoBit => Question::ShareABit,
            Question::ShareABit => Question::ShareNoBit,
        }
    }

    /// The same question, of the two words in the other order.
    pub fn swapped(self) -> Question {
        match self {
            Question::Compare(relation) => Question::Compare(relation.swapped()),
            Question::ShareNoBit | Question::ShareABit => self,
        }
    }
}

/// Where a branch goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// To the [`Instruction::Label`] with this number, which comes later.
    Label(usize),
    /// To the fallback of the inline slot that the handler is in.
    Fallback,
}

/// One instruction of a handler. It reads all its inputs before it writes its result, so the result
/// may go to one of their registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// `to = from`
    Move { to: u8, from: RegOrImm },
    /// `to = left operator right`. A shift is always by an immediate, and a subtraction never.
    Arithmetic { operator: Operator, to: u8, left: u8, right: RegOrImm },
    /// `to = *address`
    Load { size: Size, extension: Extension, to: u8, address: Address<u8> },
    /// `*address = value`
    Store { size: Size, address: Address<u8>, value: RegOrImm },
    /// Copies a register to the spill word with the index `word`.
    Spill { word: u8, from: u8 },
    /// Copies the spill word with the index `word` to a register.
    Reload { to: u8, word: u8 },
    /// Makes other threads see earlier stores before later ones (rule `key-before-action`).
    OrderStores,
    /// Goes to `to` if the answer to the question about `left` and `right` is yes.
    Branch { question: Question, left: RegOrMem, right: RegOrImm, to: Destination },
    /// A place that branches go to. A handler's labels are numbered from zero, with no gaps.
    Label(usize),
    /// Leaves for a callee, or in an inline slot calls it.
    Jump(RegOrImm),
    /// Returns to the caller, or in an inline slot runs on into the VM's code.
    Return,
}

impl Instruction {
    /// Whether the instruction reads or writes `register`.
    pub fn names(self, register: u8) -> bool {
        let is_in =
            |address: Address<u8>| address.base == register || address.index == Some(register);
        let is = |input| input == RegOrImm::Register(register);
        match self {
            Instruction::Move { to, from } => to == register || is(from),
            Instruction::Arithmetic { to, left, right, .. } => {
                to == register || left == register || is(right)
            }
            Instruction::Load { to, address, .. } => to == register || is_in(address),
            Instruction::Store { address, value, .. } => is_in(address) || is(value),
            Instruction::Spill { from: named, .. } | Instruction::Reload { to: named, .. } => {
                named == register
            }
            Instruction::Branch { left: RegOrMem::Register(left), right, .. } => {
                left == register || is(right)
            }
            Instruction::Branch { left: RegOrMem::Memory(_, address), right, .. } => {
                is_in(address) || is(right)
            }
            Instruction::Jump(target) => is(target),
            Instruction::OrderStores | Instruction::Label(_) | Instruction::Return => false,
        }
    }
}

/// How many labels a handler's `instructions` have.
pub fn label_count(instructions: &[Instruction]) -> usize {
    instructions.iter().filter(|instruction| matches!(instruction, Instruction::Label(_))).count()
}
