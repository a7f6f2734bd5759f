//! The miss path, and what a resolver sees of it.

use std::fmt;
use std::sync::Arc;

use crate::api::family::FamilyCore;
use crate::arch::Frame;
use crate::arch::host::abi;
use crate::runtime::engine::Shared;
use crate::runtime::miss::{Begun, Question};
use crate::runtime::state::State;
use crate::stubs::action::Exit;
use crate::{Answer, Caller, Engine, Family, Register, SiteId, os, sync};

/// A call or lookup that found nothing cached.
///
/// On a call, every register has been saved on the stack and is reloaded from there. So a moving
/// collector can find the arguments and rewrite them, and the callee gets the new values.
pub struct Miss<'a> {
    family: &'a FamilyCore,
    question: Question,
    frame: Option<&'a mut Frame>,
}

impl Miss<'_> {
    /// The site's selector.
    pub fn selector(&self) -> u64 {
        self.question.asker.selector
    }

    /// The receiver's key, or the key that the site is [bound to](crate::SiteOptions::bound_to_key).
    pub fn key(&self) -> u64 {
        self.question.key()
    }

    /// The site that missed. `None` for [`Family::lookup`].
    pub fn site(&self) -> Option<SiteId> {
        self.question.asker.site
    }

    /// The site's [user word](crate::SiteOptions::user_word), or zero.
    pub fn user_word(&self) -> u64 {
        self.question.asker.user_word
    }

    /// A new handle to the family, and through it the engine. Drop it before a `longjmp`.
    pub fn family(&self) -> Family {
        let shared = self.family.engine.upgrade().expect("an engine outlives calls through it");
        let core = Arc::clone(&shared.lock().family(self.family.id).core);
        Family::new(Engine { shared }, core)
    }

    /// The call's return address, and the stack pointer above which its stack arguments lie.
    /// `None` for a lookup.
    pub fn caller(&self) -> Option<Caller> {
        self.frame.as_ref().map(|frame| Caller {
            return_address: frame.return_address as usize,
            stack_pointer: frame.caller_stack as usize,
        })
    }

    /// The integer argument at `index`. `None` for a lookup, or past the argument registers.
    pub fn arg(&self, index: usize) -> Option<u64> {
        Some(self.frame.as_ref()?.registers[usize::from(self.arg_register(index)?.0)])
    }

    /// Where the argument is saved until the resolver returns.
    pub fn arg_mut(&mut self, index: usize) -> Option<&mut u64> {
        self.register_mut(self.arg_register(index)?)
    }

    /// Where any register, a callee-saved one say, is saved until the resolver returns. `None` for
    /// a lookup, and for a register that no [`Convention`](crate::Convention) can name.
    pub fn register_mut(&mut self, register: Register) -> Option<&mut u64> {
        let frame = self.frame.as_mut().filter(|_| register.is_usable())?;
        Some(&mut frame.registers[usize::from(register.0)])
    }

    fn arg_register(&self, index: usize) -> Option<Register> {
        self.family.layout.registers.arguments.get(index).map(|&number| Register(number))
    }
}

impl fmt::Debug for Miss<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Miss")
            .field("site", &self.site())
            .field("selector", &self.selector())
            .field("key", &self.key())
            .finish_non_exhaustive()
    }
}

/// Our own work on either side of the resolver. A C caller cannot catch panics around a miss,
/// since its resolver may throw or `longjmp`, so one of ours must not unwind into it.
fn step<T>(shared: &Shared, edit: impl FnOnce(&mut State) -> T) -> T {
    shared.edit(|state| sync::abort_on_panic(|| edit(state)))
}

/// Nothing with a destructor is live while `resolver` runs, so it may `longjmp` over this frame.
fn resolve<A: Into<Answer>>(
    shared: &Shared,
    family: &FamilyCore,
    begun: Begun,
    frame: Option<&mut Frame>,
    resolver: impl FnOnce(&mut Miss<'_>) -> A,
) -> Exit {
    begun.unwrap_or_else(|question| {
        let answer = resolver(&mut Miss { family, question, frame }).into();
        step(shared, |state| state.finish(&question, &answer));
        answer.exit
    })
}

#[cold]
#[inline(never)]
pub(crate) fn from_lookup<A: Into<Answer>>(
    family: &Family,
    begin: impl FnOnce(&mut State) -> Begun,
    resolver: impl FnOnce(&mut Miss<'_>) -> A,
) -> Exit {
    let shared = family.shared();
    resolve(shared, family.core(), step(shared, begin), None, resolver)
}

/// [`serve`], as the trampoline calls it.
pub(crate) unsafe extern "C-unwind" fn from_machine_code(frame: *mut Frame) {
    // SAFETY: the trampoline has filled in the frame, and an engine outlives calls through it.
    unsafe { serve(frame) };
}

/// Finds the answer, and sets up `frame` so that the trampoline carries it out.
///
/// # Safety
/// `frame` was filled in for a miss entry of an engine that outlives the call.
#[inline(always)]
pub(crate) unsafe fn serve(frame: *mut Frame) -> Exit {
    // SAFETY: the frame is the trampoline's own, a miss entry's context is its family's core, and
    // the engine keeps that alive.
    let (frame, family, shared) = unsafe {
        let family = &*((*frame).context as *const FamilyCore);
        (&mut *frame, family, &*family.engine.as_ptr())
    };
    let Some(begun) = step(shared, |state| state.begin_at(frame.origin, frame.key)) else {
        // There is no selector to resolve and no caller to give an error to.
        let origin = frame.origin;
        sync::abort_on_panic(|| {
            eprintln!("picache: the call before {origin:#x} was detached or moved, and still ran")
        });
        std::process::abort();
    };
    let exit = resolve(shared, family, begun, Some(&mut *frame), &family.resolver);

    let registers = &family.layout.registers;
    let (resume, setting) = match exit {
        Exit::Call { code } => (code, None),
        Exit::CallWithData { code, data } => (code, Some((registers.data, data))),
        Exit::Constant { value } => (os::returner(), Some((registers.result, value))),
        Exit::Field { width, offset } => {
            let tail = family.field_tails[width as usize].get().expect("made with the miss entry");
            (*tail, Some((abi::offset_register(registers), offset as u64)))
        }
    };
    frame.resume = resume;
    if let Some((register, word)) = setting {
        frame.registers[usize::from(register)] = word;
    }
    exit
}
