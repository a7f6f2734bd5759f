//! What a resolver answers.

use std::fmt;

use crate::stubs::action::Exit;
use crate::stubs::key::Width;

/// Machine code that can be called.
///
/// Any raw pointer converts to one, so a function `f` is `f as *const ()`. No platform of today's
/// signs code pointers; on one that does, `as_ptr` is the plain address and `cast` is callable.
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
}

impl Action {
    /// Jumps to `code` with the call's arguments.
    pub fn call(code: impl Into<CodePtr>) -> Action {
        Action(Exit::Call { code: code.into().0 })
    }

    /// Jumps to `code` with `data` in the [convention's](crate::Convention) data register, so that
    /// many methods can share one interpreter entry.
    ///
    /// A callee written in Rust or C sees the word only if the family's convention puts it
    /// [in an argument](crate::Convention::data_in_arg).
    pub fn call_with(code: impl Into<CodePtr>, data: u64) -> Action {
        Action(Exit::CallWithData { code: code.into().0, data })
    }

    /// Returns `value` from the stub, in the integer result register. Nothing is popped.
    pub fn constant(value: u64) -> Action {
        Action(Exit::Constant { value })
    }

    /// Returns the 64 bits at `offset` from the [field base](crate::FamilyBuilder::field_base),
    /// as [`constant`](Self::constant) returns its value.
    pub fn field64(offset: i32) -> Action {
        Action(Exit::Field { width: Width::Bits64, offset })
    }

    /// As [`field64`](Self::field64), for 32 bits that are zero-extended.
    pub fn field32(offset: i32) -> Action {
        Action(Exit::Field { width: Width::Bits32, offset })
    }

    /// The action as data.
    #[inline]
    pub fn kind(self) -> ActionKind {
        match self.0 {
            Exit::Call { code } => ActionKind::Call(CodePtr(code)),
            Exit::CallWithData { code, data } => ActionKind::CallWith(CodePtr(code), data),
            Exit::Constant { value } => ActionKind::Constant(value),
            Exit::Field { width: Width::Bits64, offset } => ActionKind::Field64(offset),
            Exit::Field { width: Width::Bits32, offset } => ActionKind::Field32(offset),
        }
    }

    /// The code that the action calls, if it calls any.
    #[inline]
    pub fn code(self) -> Option<CodePtr> {
        self.0.code().map(CodePtr)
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
