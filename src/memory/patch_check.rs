//! The start-up check that a patch takes effect. Some emulators go on running what they had
//! translated when code is changed through its other mapping.

use super::CodeMemory;
use crate::address::CodePtr;
use crate::arch::Branch;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::{self, THUNK_ORIGIN};
use crate::error::Error;
use crate::id::ArenaId;
use crate::os::{Host, HostOptions, Os};
use crate::stubs::action::Action;
use crate::stubs::plan::{Layout, Origin, Otherwise, Plan, Routine};

impl CodeMemory {
    pub(super) fn check_patching(
        &mut self,
        arena: ArenaId,
        options: HostOptions,
    ) -> Result<(), Error> {
        if Host::IS_MODEL {
            return Ok(());
        }
        let mut lowering = Lowering::new(Layout::bare(Host::ABI.registers()).into());
        let mut generate = |routine| {
            self.generate(arena, &mut lowering, &routine).ok_or_else(|| self.shortage_error())
        };
        // These stubs never miss, so any address will do for that.
        let returning = |value| {
            let otherwise = Otherwise::Action(Action::constant(value));
            let plan = Plan { cases: &[], otherwise, remainder: None };
            Routine::Stub { plan, tables: &[], origin: Origin::Register, miss: 0 }
        };
        let (old, new) = (generate(returning(1))?, generate(returning(2))?);
        let thunk = generate(Routine::Thunk { miss: old.entry().get() })?;
        Host::barrier(options)?;

        // SAFETY: the thunk jumps to a stub that returns a constant by the C convention.
        let run: extern "C" fn() -> u64 = unsafe { CodePtr(thunk.entry().get()).cast() };
        let before = run();
        let origin = thunk.entry() + THUNK_ORIGIN as u64;
        let word = site::patch_for(Branch::Jump, origin.get(), new.entry().get());
        // SAFETY: the thunk is ours alone.
        unsafe {
            self.arenas.get(arena).patch(origin - 4, word.expect("an arena spans one branch"))
        };
        Host::barrier(options)?;
        let after = run();

        // SAFETY: only this thread knew of them.
        [old, new, thunk].into_iter().for_each(|code| unsafe { self.free_generated(code) });
        if (before, after) == (1, 2) { Ok(()) } else { Err(Error::PatchesIgnored) }
    }
}
