//! What a stub does once it has chosen: a handler, with its operands.

use std::fmt;

use super::key::Width;
use crate::address::CodePtr;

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

/// A kind of action that the VM has defined, with [`Family::handler`](crate::Family::handler). It
/// lasts as long as its family, and means nothing in any other.
// Inside the library, calls, constants and fields have handlers too. The number is the one that the
// C API shows. It includes the operands' roles, so that an action can be indexed with no table:
//
// | owner: 16 | second's role: 2 | first's role: 2 | index: 12 |
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handler(pub(crate) u32);

impl Handler {
    /// No action: in a view, it marks what is not a case.
    pub(crate) const NONE: Handler = Handler(0);
    pub(crate) const CALL: Handler = Handler(1);
    pub(crate) const CALL_WITH: Handler = Handler(2);
    pub(crate) const CONSTANT: Handler = Handler(3);
    pub(crate) const FIELD64: Handler = Handler(4);
    pub(crate) const FIELD32: Handler = Handler(5);
    /// Lower indexes are for the handlers that every family has.
    pub(crate) const FIRST_OF_VM: usize = 32;

    pub(crate) const fn new(owner: u16, [first, second]: [Role; 2], index: usize) -> Handler {
        let roles = (second as u32) << 2 | first as u32;
        Handler((owner as u32) << 16 | roles << 12 | index as u32)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize & 0xfff
    }

    #[inline]
    pub(crate) fn is_built_in(self) -> bool {
        self.index() < Handler::FIRST_OF_VM
    }

    /// Runs the handler with these operands. One that it does not use is kept all the same, for an
    /// interpreter to read.
    #[inline]
    pub fn action(self, first: u64, second: u64, offset: i32) -> Action {
        Action { handler: self, offset, words: [first, second] }
    }

    /// A number of 32 or more, from which [`Family::find_handler`](crate::Family::find_handler)
    /// gives the handler back.
    #[inline]
    pub fn number(self) -> u32 {
        self.0
    }

    /// What the operand means to the VM.
    #[inline]
    pub fn role(self, operand: Operand) -> Role {
        match (self, operand, self.0 >> (12 + 2 * operand as u32) & 3) {
            (Handler::CALL | Handler::CALL_WITH, Operand::First, _) => Role::Code,
            (Handler::CALL_WITH | Handler::CONSTANT, Operand::Second, _) => Role::Reference,
            (_, Operand::Offset, _) | (.., 0) => Role::Plain,
            (.., 1) => Role::Reference,
            (.., 2) => Role::Code,
            _ => Role::Key,
        }
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handler(#{})", self.index())
    }
}

/// What a site does for one key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Action {
    pub(crate) handler: Handler,
    pub(crate) offset: i32,
    pub(crate) words: [u64; 2],
}

impl Action {
    /// Jumps to `code` with the call's arguments.
    #[inline]
    pub fn call(code: impl Into<CodePtr>) -> Action {
        Action { handler: Handler::CALL, offset: 0, words: [code.into().0, 0] }
    }

    /// Jumps to `code` with `data` in the [convention's](crate::Convention) data register, so that
    /// many methods can share one interpreter entry.
    ///
    /// A callee written in Rust or C sees the word only if the family's convention puts it
    /// [in an argument](crate::Convention::data_in_arg).
    #[inline]
    pub fn call_with(code: impl Into<CodePtr>, data: u64) -> Action {
        Action { handler: Handler::CALL_WITH, offset: 0, words: [code.into().0, data] }
    }

    /// Returns `value` from the stub, in the integer result register. Nothing is popped.
    #[inline]
    pub fn constant(value: u64) -> Action {
        Action { handler: Handler::CONSTANT, offset: 0, words: [0, value] }
    }

    /// Returns the 64 bits at `offset` from the [field base](crate::FamilyBuilder::field_base),
    /// as [`constant`](Self::constant) returns its value.
    pub fn field64(offset: i32) -> Action {
        Action::field(Width::Bits64, offset)
    }

    /// As [`field64`](Self::field64), for 32 bits that are zero-extended.
    pub fn field32(offset: i32) -> Action {
        Action::field(Width::Bits32, offset)
    }

    /// The action as data.
    #[inline]
    pub fn kind(self) -> ActionKind {
        let Action { handler, offset, words: [first, second] } = self;
        match handler {
            Handler::CALL => ActionKind::Call(CodePtr(first)),
            Handler::CALL_WITH => ActionKind::CallWith(CodePtr(first), second),
            Handler::CONSTANT => ActionKind::Constant(second),
            Handler::FIELD64 => ActionKind::Field64(offset),
            Handler::FIELD32 => ActionKind::Field32(offset),
            _ => ActionKind::Handler(handler, Operands { first, second, offset }),
        }
    }

    /// The kind's number in C, and the operands, of which a built-in kind's unused ones are zero.
    /// Only for the C API, where matching on [`kind`](Self::kind) costs each lookup an indirect jump.
    /// It may change in any release.
    #[doc(hidden)]
    #[inline]
    pub fn to_c_parts(self) -> (u32, Operands) {
        let Action { handler, offset, words: [first, second] } = self;
        (handler.0, Operands { first, second, offset })
    }

    /// The code that the action calls, if it calls any. Of a handler, its first operand that is code.
    #[inline]
    pub fn code(self) -> Option<CodePtr> {
        self.codes().next().map(CodePtr)
    }

    /// A key by which actions can be sorted. The order means nothing.
    pub(crate) fn sort_key(self) -> (u32, i32, [u64; 2]) {
        (self.handler.0, self.offset, self.words)
    }

    #[inline]
    pub(crate) const fn field(width: Width, offset: i32) -> Action {
        let handler = match width {
            Width::Bits32 => Handler::FIELD32,
            Width::Bits64 => Handler::FIELD64,
        };
        Action { handler, offset, words: [0; 2] }
    }

    /// The code of a plain call, which a bare branch can stand for.
    #[inline]
    pub(crate) fn callee(self) -> Option<u64> {
        (self.handler == Handler::CALL).then_some(self.words[0])
    }

    /// One word that depends on all of it.
    #[inline]
    pub(crate) fn digest(self) -> u64 {
        let small = u64::from(self.handler.0) << 32 | u64::from(self.offset as u32);
        self.words[0] ^ (self.words[1] ^ small.wrapping_mul(MIXER)).rotate_left(24)
    }

    /// The operands that are code.
    #[inline]
    pub(crate) fn codes(self) -> impl Iterator<Item = u64> {
        let code = |it| (self.handler.role(it) == Role::Code).then(|| self.get(it));
        code(Operand::First).into_iter().chain(code(Operand::Second))
    }

    #[inline]
    pub(crate) fn get(self, operand: Operand) -> u64 {
        match operand {
            Operand::First => self.words[0],
            Operand::Second => self.words[1],
            Operand::Offset => self.offset as u64,
        }
    }

    #[inline]
    #[must_use]
    pub(crate) fn with(self, operand: Operand, value: u64) -> Action {
        let [first, second] = self.words;
        match operand {
            Operand::First => Action { words: [value, second], ..self },
            Operand::Second => Action { words: [first, value], ..self },
            Operand::Offset => Action { offset: value as i32, ..self },
        }
    }
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)
    }
}

/// An [`Action`] as data, for an interpreter to carry out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActionKind {
    /// See [`Action::call`].
    Call(CodePtr),
    /// See [`Action::call_with`].
    CallWith(CodePtr, u64),
    /// See [`Action::constant`].
    Constant(u64),
    /// See [`Action::field64`].
    Field64(i32),
    /// See [`Action::field32`].
    Field32(i32),
    /// See [`Handler::action`].
    Handler(Handler, Operands),
}

/// The values that an action gives to its [`Handler`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Operands {
    /// [`Operand::First`].
    pub first: u64,
    /// [`Operand::Second`].
    pub second: u64,
    /// [`Operand::Offset`].
    pub offset: i32,
}
