//! The instructions that the handler compiler produces. They belong to no ISA, but their registers
//! are real ones, by hardware number.

use crate::stubs::program::Size;

/// An operation on two words. Arithmetic wraps, and shifts are logical.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    And,
    ShiftLeft,
    ShiftRight,
}

/// A value that an instruction reads.
#[derive(Clone, Copy, Debug)]
pub enum RegOrImm {
    Register(u8),
    Immediate(u64),
}

/// The address `base + index + offset`. `T` is a term before registers are allocated, and a
/// register afterwards.
#[derive(Clone, Copy, Debug)]
pub struct Address<T> {
    pub base: T,
    pub index: Option<T>,
    pub offset: i32,
}

/// One instruction of a handler. It reads all its inputs before it writes its result, so the result
/// may go to one of their registers.
#[derive(Clone, Copy, Debug)]
pub enum Instruction {
    /// `to = from`
    Move { to: u8, from: RegOrImm },
    /// `to = left operator right`. A shift is always by an immediate.
    Arithmetic { operator: Operator, to: u8, left: u8, right: RegOrImm },
    /// `to = *address`, zero-extended.
    Load { size: Size, to: u8, address: Address<u8> },
    /// `*address = value`
    Store { size: Size, address: Address<u8>, value: RegOrImm },
    /// Copies a register to the spill word with the index `word`.
    Spill { word: u8, from: u8 },
    /// Copies the spill word with the index `word` to a register.
    Reload { to: u8, word: u8 },
    /// Makes other threads see earlier stores before later ones (rule `key-before-action`).
    OrderStores,
    /// Leaves for a callee, or in an inline slot calls it.
    Jump(RegOrImm),
    /// Returns to the caller, or in an inline slot runs on into the VM's code.
    Return,
}
