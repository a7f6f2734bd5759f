//! The three operands that an action gives to its handler, and what they mean to the VM.

use std::fmt;

/// One of the three values that an action gives to its handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// A 64-bit word.
    First,
    /// Another 64-bit word.
    Second,
    /// A 32-bit number, which is sign-extended.
    Offset,
}

/// Every operand, in the order of their discriminants.
pub const OPERANDS: [Operand; 3] = [Operand::First, Operand::Second, Operand::Offset];

/// What a 64-bit operand means to the VM. An offset is always plain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// A number.
    #[default]
    Plain,
    /// It may refer to an object, which a collector must keep alive.
    Reference,
    /// The address of code, which [`Scope::target`](crate::Scope::target) and
    /// [`retarget`](crate::Family::retarget) find.
    Code,
    /// A key, such as the shape that an added property leads to. It moves and dies with the keys
    /// of guards, in [`relocate`](crate::Family::relocate). No [`Scope`](crate::Scope) looks for
    /// it.
    Key,
}

/// The values that an action gives to its [`Handler`](crate::Handler).
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Operands {
    /// [`Operand::First`].
    pub first: u64,
    /// [`Operand::Second`].
    pub second: u64,
    /// [`Operand::Offset`].
    pub offset: i32,
}

/// The two words are in hexadecimal, as keys are in a dump, since they are often keys or addresses.
impl fmt::Debug for Operands {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operands")
            .field("first", &format_args!("{:#x}", self.first))
            .field("second", &format_args!("{:#x}", self.second))
            .field("offset", &self.offset)
            .finish()
    }
}
