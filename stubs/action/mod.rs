//! An action: what a stub does once the key has chosen. It is a handler with three operands.

mod handler;
mod operand;

use std::fmt;

pub use handler::Handler;
pub use operand::{OPERANDS, Operand, Operands, Role};

use super::key::Width;
use crate::address::CodePtr;

/// An odd constant for hashing. Multiplying by it spreads a word's bits, before that word is
/// combined with another.
pub const MIXER: u64 = 0xd6e8_feb8_6659_fd93;

/// What a site does for one key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Action {
    pub(crate) handler: Handler,
    pub(crate) offset: i32,
    /// The first and the second operand.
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

    /// Runs a handler of the VM's. Its operands are zero, until [`first`](Self::first),
    /// [`second`](Self::second) and [`offset`](Self::offset) set them. One that the handler does not
    /// use is kept all the same.
    #[inline]
    pub fn handler(handler: Handler) -> Action {
        Action { handler, offset: 0, words: [0; 2] }
    }

    /// Plain data, for an interpreter: a `tag` that the VM chooses, and three operands that are set
    /// as a [handler's](Self::handler) are. [`kind`](Self::kind) gives them back.
    ///
    /// Machine code cannot act on a tag, so there it returns its second operand, as a
    /// [constant](Self::constant) would.
    #[inline]
    pub fn tagged(tag: u8) -> Action {
        Action::tagged_with_roles(tag, Role::Plain, Role::Plain)
    }

    /// As [`tagged`](Self::tagged), if the first or the second operand is one that a collector must
    /// mark or move, or that an invalidation must find.
    #[inline]
    pub fn tagged_with_roles(tag: u8, first: Role, second: Role) -> Action {
        Action::handler(Handler::new(0, [first, second], Handler::FIRST_TAGGED + usize::from(tag)))
    }

    /// Sets [`Operand::First`] of a handler's action or a tagged one. Any other action stays as it
    /// is.
    #[inline]
    #[must_use]
    pub fn first(self, value: u64) -> Action {
        self.with_operand_of_vm(Operand::First, value)
    }

    /// As [`first`](Self::first), for [`Operand::Second`].
    #[inline]
    #[must_use]
    pub fn second(self, value: u64) -> Action {
        self.with_operand_of_vm(Operand::Second, value)
    }

    /// As [`first`](Self::first), for [`Operand::Offset`].
    #[inline]
    #[must_use]
    pub fn offset(self, value: i32) -> Action {
        self.with_operand_of_vm(Operand::Offset, value as u64)
    }

    /// Calls, constants and fields are left alone, since their unused operands must stay zero.
    #[inline]
    fn with_operand_of_vm(self, operand: Operand, value: u64) -> Action {
        if self.handler.is_built_in() { self } else { self.with(operand, value) }
    }

    /// What one of the operands means to the VM, for a collector that marks what is cached.
    #[inline]
    pub fn role(self, operand: Operand) -> Role {
        self.handler.role(operand)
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
            _ => {
                let operands = Operands { first, second, offset };
                match handler.tag() {
                    Some(tag) => ActionKind::Tagged(tag, operands),
                    None => ActionKind::Handler(handler, operands),
                }
            }
        }
    }

    /// The kind's number in C, and the operands, of which a built-in kind's unused ones are zero.
    /// Only for the C API, where matching on [`kind`](Self::kind) costs each lookup an indirect
    /// jump. It may change in any release.
    #[doc(hidden)]
    #[inline]
    pub fn to_c_parts(self) -> (u32, Operands) {
        let Action { handler, offset, words: [first, second] } = self;
        (handler.number(), Operands { first, second, offset })
    }

    /// The code that the action calls, if it calls any. For the action of a [`Handler`], this is
    /// the first operand whose role is [`Role::Code`].
    #[inline]
    pub fn code(self) -> Option<CodePtr> {
        self.codes().next().map(CodePtr)
    }

    /// A key by which actions can be sorted. The order means nothing.
    pub(crate) fn sort_key(self) -> (u32, i32, [u64; 2]) {
        (self.handler.number(), self.offset, self.words)
    }

    /// The action that returns the field of `width` at `offset` from the field base.
    #[inline]
    pub(crate) const fn field(width: Width, offset: i32) -> Action {
        let handler = match width {
            Width::Bits32 => Handler::FIELD32,
            Width::Bits64 => Handler::FIELD64,
        };
        Action { handler, offset, words: [0; 2] }
    }

    /// The code that the action calls, if it is a plain call. A bare branch can carry out such an
    /// action.
    #[inline]
    pub(crate) fn callee(self) -> Option<u64> {
        (self.handler == Handler::CALL).then_some(self.words[0])
    }

    /// A hash of the handler and all three operands.
    #[inline]
    pub(crate) fn digest(self) -> u64 {
        let small = u64::from(self.handler.number()) << 32 | u64::from(self.offset as u32);
        self.words[0] ^ (self.words[1] ^ small.wrapping_mul(MIXER)).rotate_left(24)
    }

    /// The operands whose role is [`Role::Code`].
    #[inline]
    pub(crate) fn codes(self) -> impl Iterator<Item = u64> {
        [Operand::First, Operand::Second]
            .into_iter()
            .filter(move |&operand| self.handler.role(operand) == Role::Code)
            .map(move |operand| self.get(operand))
    }

    /// The value of one operand. The offset is sign-extended.
    #[inline]
    pub(crate) fn get(self, operand: Operand) -> u64 {
        match operand {
            Operand::First => self.words[0],
            Operand::Second => self.words[1],
            Operand::Offset => self.offset as u64,
        }
    }

    /// The same action with one operand replaced. An offset keeps the low 32 bits of `value`.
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
    /// See [`Action::handler`].
    Handler(Handler, Operands),
    /// See [`Action::tagged`].
    Tagged(u8, Operands),
}
