//! What a stub does once it has chosen: a handler, with its operands.

use std::fmt;

use super::key::Width;

/// One of the three values that an action gives to its handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// A 64-bit word.
    First,
    /// Another.
    Second,
    /// 32 bits, which are sign-extended.
    Offset,
}

/// Spreads a word before it is combined with another.
pub const MIXER: u64 = 0xd6e8_feb8_6659_fd93;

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
    /// of guards, in [`relocate`](crate::Family::relocate). No [`Scope`](crate::Scope) looks for it.
    Key,
}

/// Names a handler, by the number that the C API has for it. One of the VM's carries its roles, so
/// that an exit can be indexed with no table.
///
/// ```text
/// | owner: 16 | second's role: 2 | first's role: 2 | index: 12 |
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct HandlerId(pub u32);

impl HandlerId {
    /// No action: in a view, it marks what is not a case.
    pub const NONE: HandlerId = HandlerId(0);
    pub const CALL: HandlerId = HandlerId(1);
    pub const CALL_WITH: HandlerId = HandlerId(2);
    pub const CONSTANT: HandlerId = HandlerId(3);
    pub const FIELD64: HandlerId = HandlerId(4);
    pub const FIELD32: HandlerId = HandlerId(5);
    /// Lower indexes are for the handlers that every family has.
    pub const FIRST_OF_VM: usize = 32;

    pub const fn new(owner: u16, [first, second]: [Role; 2], index: usize) -> HandlerId {
        let roles = (second as u32) << 2 | first as u32;
        HandlerId((owner as u32) << 16 | roles << 12 | index as u32)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize & 0xfff
    }

    #[inline]
    pub fn is_built_in(self) -> bool {
        self.index() < HandlerId::FIRST_OF_VM
    }

    #[inline]
    pub fn role(self, operand: Operand) -> Role {
        match (self, operand, self.0 >> (12 + 2 * operand as u32) & 3) {
            (HandlerId::CALL | HandlerId::CALL_WITH, Operand::First, _) => Role::Code,
            (HandlerId::CALL_WITH | HandlerId::CONSTANT, Operand::Second, _) => Role::Reference,
            (_, Operand::Offset, _) | (.., 0) => Role::Plain,
            (.., 1) => Role::Reference,
            (.., 2) => Role::Code,
            _ => Role::Key,
        }
    }
}

impl fmt::Debug for HandlerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.index())
    }
}

/// The way out of a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct Exit {
    pub handler: HandlerId,
    pub offset: i32,
    pub words: [u64; 2],
}

impl Exit {
    #[inline]
    pub const fn call(code: u64) -> Exit {
        Exit { handler: HandlerId::CALL, offset: 0, words: [code, 0] }
    }

    #[inline]
    pub const fn call_with(code: u64, data: u64) -> Exit {
        Exit { handler: HandlerId::CALL_WITH, offset: 0, words: [code, data] }
    }

    #[inline]
    pub const fn constant(value: u64) -> Exit {
        Exit { handler: HandlerId::CONSTANT, offset: 0, words: [0, value] }
    }

    #[inline]
    pub const fn field(width: Width, offset: i32) -> Exit {
        let handler = match width {
            Width::Bits32 => HandlerId::FIELD32,
            Width::Bits64 => HandlerId::FIELD64,
        };
        Exit { handler, offset, words: [0; 2] }
    }

    /// The code of a plain call, which a bare branch can stand for.
    #[inline]
    pub fn callee(self) -> Option<u64> {
        (self.handler == HandlerId::CALL).then_some(self.words[0])
    }

    /// One word that depends on all of it.
    #[inline]
    pub fn digest(self) -> u64 {
        let small = u64::from(self.handler.0) << 32 | u64::from(self.offset as u32);
        self.words[0] ^ (self.words[1] ^ small.wrapping_mul(MIXER)).rotate_left(24)
    }

    /// The operands that are code.
    #[inline]
    pub fn codes(self) -> impl Iterator<Item = u64> {
        let code = |it| (self.handler.role(it) == Role::Code).then(|| self.get(it));
        code(Operand::First).into_iter().chain(code(Operand::Second))
    }

    #[inline]
    pub fn get(self, operand: Operand) -> u64 {
        match operand {
            Operand::First => self.words[0],
            Operand::Second => self.words[1],
            Operand::Offset => self.offset as u64,
        }
    }

    #[inline]
    #[must_use]
    pub fn with(self, operand: Operand, value: u64) -> Exit {
        let [first, second] = self.words;
        match operand {
            Operand::First => Exit { words: [value, second], ..self },
            Operand::Second => Exit { words: [first, value], ..self },
            Operand::Offset => Exit { offset: value as i32, ..self },
        }
    }
}
