//! What a resolver answers.

use std::fmt;

use crate::stubs::action::{Exit, HandlerId, Operand, Role};
use crate::stubs::key::Width;

/// Machine code that can be called.
///
/// Any raw pointer converts to one, as in `f as *const ()`. But Rust may give one function two
/// addresses, or two functions with the same body one, so that does not name a method: a
/// [`retarget`](crate::Family::retarget), a [`replace`](crate::Family::replace) or a
/// [`Scope::target`](crate::Scope::target) could miss it, or hit another. Take the address once and
/// keep it with the method, and tell methods apart by a [data word](Action::call_with) or a
/// [token](Action::depends_on).
///
/// No platform of today's signs code pointers; on one that does, `as_ptr` is the plain address and
/// `cast` is callable.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CodePtr(pub(crate) u64);

impl CodePtr {
    /// The code's first byte.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.0 as *const u8
    }

    /// The code's address as a number, to emit or to compare with a program counter.
    #[inline]
    pub fn addr(self) -> usize {
        self.0 as usize
    }

    /// Turns the address into a function pointer of type `F`.
    ///
    /// # Safety
    /// `F` is a function pointer type, and the code has that signature for as long as the pointer
    /// is called. If the code is a site's entry or holds an attached call, every call also meets
    /// [the conditions for calling a site](crate#calling-a-site).
    #[inline]
    pub unsafe fn cast<F: Copy>(self) -> F {
        const { assert!(size_of::<F>() == size_of::<*const u8>(), "F must be a function pointer") };
        // SAFETY: the sizes agree, and the caller vouches for the type.
        unsafe { std::mem::transmute_copy(&self.as_ptr()) }
    }
}

impl<T> From<*const T> for CodePtr {
    #[inline]
    fn from(code: *const T) -> CodePtr {
        CodePtr(code as u64)
    }
}

impl<T> From<*mut T> for CodePtr {
    #[inline]
    fn from(code: *mut T) -> CodePtr {
        CodePtr(code as u64)
    }
}

impl fmt::Debug for CodePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// What a site does for one key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Action(pub(crate) Exit);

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

/// A kind of action that the VM has defined, with [`Family::handler`](crate::Family::handler). It
/// lasts as long as its family, and means nothing in any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handler(pub(crate) HandlerId);

impl Handler {
    /// Runs the handler with these operands. One that it does not use is kept all the same, for an
    /// interpreter to read.
    #[inline]
    pub fn action(self, first: u64, second: u64, offset: i32) -> Action {
        Action(Exit { handler: self.0, offset, words: [first, second] })
    }

    /// What the operand means to the VM.
    pub fn role(self, operand: Operand) -> Role {
        self.0.role(operand)
    }

    /// A number of 32 or more, from which [`Family::find_handler`](crate::Family::find_handler)
    /// gives the handler back.
    #[inline]
    pub fn number(self) -> u32 {
        self.0.0
    }
}

impl Action {
    /// Jumps to `code` with the call's arguments.
    pub fn call(code: impl Into<CodePtr>) -> Action {
        Action(Exit::call(code.into().0))
    }

    /// Jumps to `code` with `data` in the [convention's](crate::Convention) data register, so that
    /// many methods can share one interpreter entry.
    ///
    /// A callee written in Rust or C sees the word only if the family's convention puts it
    /// [in an argument](crate::Convention::data_in_arg).
    pub fn call_with(code: impl Into<CodePtr>, data: u64) -> Action {
        Action(Exit::call_with(code.into().0, data))
    }

    /// Returns `value` from the stub, in the integer result register. Nothing is popped.
    pub fn constant(value: u64) -> Action {
        Action(Exit::constant(value))
    }

    /// Returns the 64 bits at `offset` from the [field base](crate::FamilyBuilder::field_base),
    /// as [`constant`](Self::constant) returns its value.
    pub fn field64(offset: i32) -> Action {
        Action(Exit::field(Width::Bits64, offset))
    }

    /// As [`field64`](Self::field64), for 32 bits that are zero-extended.
    pub fn field32(offset: i32) -> Action {
        Action(Exit::field(Width::Bits32, offset))
    }

    /// The action as data.
    #[inline]
    pub fn kind(self) -> ActionKind {
        let Exit { handler, offset, words: [first, second] } = self.0;
        match handler {
            HandlerId::CALL => ActionKind::Call(CodePtr(first)),
            HandlerId::CALL_WITH => ActionKind::CallWith(CodePtr(first), second),
            HandlerId::CONSTANT => ActionKind::Constant(second),
            HandlerId::FIELD64 => ActionKind::Field64(offset),
            HandlerId::FIELD32 => ActionKind::Field32(offset),
            _ => ActionKind::Handler(Handler(handler), Operands { first, second, offset }),
        }
    }

    /// The kind's number in C, and the operands, of which a built-in kind's unused ones are zero.
    /// Only for the C API, where matching on [`kind`](Self::kind) costs each lookup an indirect jump.
    /// It may change in any release.
    #[doc(hidden)]
    #[inline]
    pub fn to_c_parts(self) -> (u32, Operands) {
        let Exit { handler, offset, words: [first, second] } = self.0;
        (handler.0, Operands { first, second, offset })
    }

    /// The code that the action calls, if it calls any. Of a handler, its first operand that is code.
    #[inline]
    pub fn code(self) -> Option<CodePtr> {
        self.0.codes().next().map(CodePtr)
    }

    /// An answer for this call only, which is not cached.
    pub fn once(self) -> Answer {
        Answer { cache: false, ..self.into() }
    }

    /// An answer that invalidating [`Scope::token`](crate::Scope::token) removes.
    pub fn depends_on(self, token: u64) -> Answer {
        Answer::from(self).depends_on(token)
    }
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)
    }
}

/// An [`Action`] with the terms on which it is cached. A bare action is cached until invalidated.
#[derive(Clone, Debug)]
pub struct Answer {
    pub(crate) exit: Exit,
    pub(crate) cache: bool,
    pub(crate) tokens: Vec<u64>,
}

impl Answer {
    /// Adds a dependency token. An answer can have any number.
    #[must_use]
    pub fn depends_on(mut self, token: u64) -> Answer {
        self.tokens.push(token);
        self
    }
}

impl From<Action> for Answer {
    #[inline]
    fn from(action: Action) -> Answer {
        Answer { exit: action.0, cache: true, tokens: Vec::new() }
    }
}
