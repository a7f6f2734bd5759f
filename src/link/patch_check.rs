//! The start-up check that a patch takes effect. Some emulators go on running what they had
//! translated when code is changed through its other view.

use super::routines::{self, Generated};
use crate::address::CodePtr;
use crate::arch::Branch;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::{self, THUNK_ORIGIN};
use crate::error::Error;
use crate::id::ArenaId;
use crate::memory::CodeMemory;
use crate::os::{Host, HostOptions, Os};
use crate::stubs::action::Action;
use crate::stubs::plan::{Layout, OriginSource, Otherwise, Plan, Routine};

/// The arena that all usable code memory starts with.
const FIRST_ARENA: ArenaId = ArenaId(0);

/// Checks that patches work in new code memory. If they do not, the memory refuses all later
/// requests.
pub fn check_patching(memory: &mut CodeMemory, options: HostOptions) {
    // The model cannot run machine code.
    if Host::IS_MODEL || memory.usable().is_err() {
        return;
    }
    if let Err(error) = patch_a_thunk(memory, options) {
        memory.refuse(error);
    }
}

/// Calls a thunk, points it at another stub, and calls it again. Fails unless the result changes.
fn patch_a_thunk(memory: &mut CodeMemory, options: HostOptions) -> Result<(), Error> {
    let mut lowering = Lowering::new(Layout::bare(Host::ABI.registers()).into());
    let old = generate(memory, &mut lowering, stub_returning(1))?;
    let new = generate(memory, &mut lowering, stub_returning(2))?;
    let thunk = generate(memory, &mut lowering, Routine::Thunk { miss: old.entry().get() })?;
    Host::barrier(options)?;

    // SAFETY: the thunk jumps to a stub that returns a constant by the C convention.
    let call_thunk: extern "C" fn() -> u64 = unsafe { CodePtr(thunk.entry().get()).cast() };
    let before = call_thunk();

    let origin = thunk.entry() + THUNK_ORIGIN as u64;
    let patch = site::patch_for(Branch::Jump, origin.get(), new.entry().get())
        .expect("a branch can cross an arena");
    // SAFETY: a thunk's patch point ends at its origin, and no other thread knows of this thunk.
    unsafe { memory.patch(None, origin - 4, patch) };
    Host::barrier(options)?;
    let after = call_thunk();

    for code in [old, new, thunk] {
        // SAFETY: only this thread knew of the routine, and its calls have returned.
        unsafe { code.free(memory) };
    }
    if before == 1 && after == 2 { Ok(()) } else { Err(Error::PatchesIgnored) }
}

fn generate(
    memory: &mut CodeMemory,
    lowering: &mut Lowering,
    routine: Routine<'_>,
) -> Result<Generated, Error> {
    routines::generate(memory, FIRST_ARENA, lowering, &routine)
        .ok_or_else(|| memory.shortage_error())
}

/// A stub that returns `value` for any receiver. It never misses, so it needs no miss entry.
fn stub_returning(value: u64) -> Routine<'static> {
    let otherwise = Otherwise::Action(Action::constant(value));
    let plan = Plan { cases: &[], otherwise, remainder: None };
    Routine::Stub { plan, tables: &[], origin: OriginSource::Register, miss: 0 }
}
