//! What a stub does once it has chosen.

use super::key::Width;

/// The way out of a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Exit {
    /// Jumps to `code`, leaving the data register alone unless it is scratch.
    Call { code: u64 },
    /// Puts `data` in the data register and jumps to `code`.
    CallWithData { code: u64, data: u64 },
    /// Returns `value` in the result register.
    Constant { value: u64 },
    /// Returns the word at `offset` from the family's field base in the result register.
    Field { width: Width, offset: i32 },
}

/// An [`Exit`] as a hashed-table record stores it: a kind, a code address and an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ExitKind {
    Call = 0,
    CallWithData = 1,
    /// The operand is the value.
    Constant = 2,
    /// The operand is the sign-extended offset.
    Field64 = 3,
    /// The operand is the sign-extended offset.
    Field32 = 4,
}

impl Exit {
    /// The address jumped to, if any.
    #[inline]
    pub fn code(self) -> Option<u64> {
        match self {
            Exit::Call { code } | Exit::CallWithData { code, .. } => Some(code),
            Exit::Constant { .. } | Exit::Field { .. } => None,
        }
    }

    /// Splits into kind, code and operand; an absent part is zero.
    #[inline]
    pub fn to_parts(self) -> (ExitKind, u64, u64) {
        match self {
            Exit::Call { code } => (ExitKind::Call, code, 0),
            Exit::CallWithData { code, data } => (ExitKind::CallWithData, code, data),
            Exit::Constant { value } => (ExitKind::Constant, 0, value),
            Exit::Field { width: Width::Bits64, offset } => (ExitKind::Field64, 0, offset as u64),
            Exit::Field { width: Width::Bits32, offset } => (ExitKind::Field32, 0, offset as u64),
        }
    }

    #[inline]
    pub fn from_parts(kind: ExitKind, code: u64, operand: u64) -> Exit {
        let field = |width| Exit::Field { width, offset: operand as i32 };
        match kind {
            ExitKind::Call => Exit::Call { code },
            ExitKind::CallWithData => Exit::CallWithData { code, data: operand },
            ExitKind::Constant => Exit::Constant { value: operand },
            ExitKind::Field64 => field(Width::Bits64),
            ExitKind::Field32 => field(Width::Bits32),
        }
    }
}
