//! Model checking under [`loom`], for a VM's resolver and invalidation together with the engine.
//!
//! This module exists only with `--cfg picache_loom`. The engine is then the real one, but its
//! locks and atomics are loom's, and its code memory is a model that only [`call`] can run.
//! `docs/loom.md` has an example, and says what is modelled.
#![cfg(picache_loom)]

mod cpu;

/// The version of loom that the engine is built on, for the VM's own locks and atomics.
pub use loom;

use crate::Family;
use crate::address::CodePtr;
use crate::os::host::explore;
use crate::stubs::action::Action;

/// The manual's example is compiled and run as a test.
#[cfg(doctest)]
#[doc = include_str!("../../docs/loom.md")]
mod loom_manual {}

/// Runs `model` in each order that its threads can take, and with each stale instruction that
/// they can fetch. Make the engine inside it. Loom's `LOOM_*` environment variables apply.
///
/// # Panics
/// If any run of `model` panics or deadlocks.
pub fn check(model: impl Fn() + Send + Sync + 'static) {
    explore::explore(model);
}

/// Starts a thread of the model: [`loom::thread::spawn`], with a stack that is large enough for a
/// miss. Up to three can be started in one run.
pub fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    explore::spawn(body)
}

/// Makes a call with these integer `arguments`, and returns the action that it ends in, without
/// carrying that out. `code` is an [entry](crate::Site::entry), or the address of an
/// [attached](crate::Site::attach) branch. Arguments that are not given are zero.
///
/// # Panics
/// If the call could run a trap, or code that was freed, not flushed or not
/// [published](crate::Code::publish). Also outside [`check`], and for more arguments than the
/// family's convention has registers.
///
/// # Safety
/// The call meets [the conditions for calling a site](crate#calling-a-site), except that an
/// action's code and the memory that it uses are never touched, so may be at any address.
pub unsafe fn call(code: impl Into<CodePtr>, arguments: &[u64]) -> Action {
    // SAFETY: by the conditions for calling a site, the engine outlives the call and the receiver
    // is as its family describes.
    unsafe { cpu::execute(code.into().0, arguments) }
}

/// Runs the [inline slot](crate::InlineSlot) of a site of `family` that starts at `gate`, and
/// returns its action, without carrying that out. Returns `None` if the slot goes to its fallback,
/// where the model would [`call`].
///
/// # Panics
/// As [`call`] does, and if the slot is rewritten while it runs.
///
/// # Safety
/// As for [`call`].
pub unsafe fn run_slot(
    family: &Family,
    gate: impl Into<CodePtr>,
    arguments: &[u64],
) -> Option<Action> {
    // SAFETY: by the conditions for calling a site, the arguments are as the family describes.
    unsafe { cpu::execute_slot(family.core().layout(), gate.into().0, arguments) }
}

/// Whether a thread that comes to the [watchpoint](crate::Watchpoint) at `gate` falls through it.
///
/// # Panics
/// If the gate is not attached and published, and outside [`check`].
pub fn passes(gate: impl Into<CodePtr>) -> bool {
    cpu::passes(gate.into().0)
}
