//! The start-up check that a patch takes effect. Some emulators go on running what they had
//! translated when code is changed through its other mapping.

use super::{ArenaId, Space};
use crate::api::describe;
use crate::arch::Branch;
use crate::arch::host::site::{self, THUNK_ORIGIN};
use crate::stubs::action::Exit;
use crate::stubs::plan::{Origin, Otherwise, Plan, Routine};
use crate::{CodePtr, Convention, Error, Key, Tables, os};

impl Space {
    pub(super) fn check_patching(&mut self, arena: ArenaId) -> Result<(), Error> {
        if !os::RUNS_CODE {
            return Ok(());
        }
        let host = self.usable()?;
        let layout = describe::layout(&Key::arg(0), None, &Convention::c(), &Tables::new())?;
        let mut generate = |routine| self.generate(arena, &layout, routine).ok_or(self.exhausted());
        let returning = |value, miss| {
            let otherwise = Otherwise::Exit(Exit::Constant { value });
            let plan = Plan { guards: &[], otherwise, remainder: None };
            Routine::Stub { plan, origin: Origin::Register, miss }
        };
        // These stubs never miss, so any address will do for that.
        let old = generate(returning(1, 0))?;
        let new = generate(returning(2, 0))?;
        let thunk = generate(Routine::Thunk { miss: old.entry })?;
        host.barrier()?;

        // SAFETY: the thunk jumps to a stub that returns a constant by the C convention.
        let run: extern "C" fn() -> u64 = unsafe { CodePtr(thunk.entry).cast() };
        let before = run();
        let origin = thunk.entry + THUNK_ORIGIN as u64;
        let word = site::word(Branch::Jump, origin, new.entry).expect("an arena spans one branch");
        self.patch(arena, origin - 4, word);
        host.barrier()?;
        let after = run();

        [old, new, thunk].into_iter().for_each(|generated| self.free_generated(generated));
        if (before, after) == (1, 2) { Ok(()) } else { Err(Error::PatchesIgnored) }
    }
}
