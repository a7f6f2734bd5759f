//! Adding a handler to a family, and carrying one out after a miss.

use std::sync::atomic::{AtomicU16, Ordering};

use super::core::FamilyCore;
use crate::arch::Frame;
use crate::arch::host::abi;
use crate::engine::{Backend, EngineCore};
use crate::error::Error;
use crate::host_memory::HostMemory;
use crate::os::{Host, Os};
use crate::stubs::action::{Action, Handler};
use crate::stubs::handlers::MAX_HANDLERS;
use crate::stubs::plan::{InlineCase, OperandSource};
use crate::stubs::program::CheckedProgram;
use crate::stubs::run;

impl FamilyCore {
    /// `program` fits the family's convention. If it has been added before, that is its handler.
    pub fn add_handler(
        &self,
        engine: &EngineCore,
        program: CheckedProgram,
    ) -> Result<Handler, Error> {
        let mut state = self.state.lock();
        if let Some(&id) = state.handler_ids.get(&program) {
            return Ok(id);
        }
        let count = state.handler_ids.len();
        let what = "a family's number of handlers";
        Error::check_range(what, count as u64 + 1, 0..=MAX_HANDLERS as u64)?;
        let make =
            |it: &Backend| (it.make_handler)(&mut engine.linker.lock(), &self.linkage, &program);
        let entries = engine.backend.map(make).transpose()?.unwrap_or_default();
        // No one can find it until its code may be reached through a pointer (rule `barrier-before-pointer`).
        if !mutant!("handler-with-no-barrier") {
            engine.settle(engine.last_edit())?;
        }
        let owner = self.owner_of_handlers();
        let id = self.layout().handlers.add(owner, count, program.clone(), entries);
        state.handler_ids.insert(program, id);
        Ok(id)
    }

    /// Differs between families of different engines too, until there have been 65,536 handlers.
    fn owner_of_handlers(&self) -> u16 {
        static NEXT: AtomicU16 = AtomicU16::new(0);
        // A model must do the same in every run.
        if Host::IS_MODEL { self.id().0 } else { NEXT.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn slot_len(&self, case: InlineCase) -> Option<usize> {
        self.linkage.slot_len(case)
    }

    /// Sets up `frame` so that the trampoline carries out `action`.
    ///
    /// # Panics
    /// If its handler is another family's. The call has nowhere to go, so this is the resolver's panic.
    #[inline(always)]
    pub(crate) fn resume_with(&self, action: Action, frame: &mut Frame) {
        match action.callee() {
            Some(code) => frame.resume = code,
            None => self.resume_with_handler(action, frame),
        }
    }

    fn resume_with_handler(&self, action: Action, frame: &mut Frame) {
        let layout = self.layout();
        let found = layout.handlers.find(action.handler);
        let (program, entries) =
            found.expect("picache: a resolver answered with another family's handler");
        // Whatever could fault does so in generated code.
        if program.touches_memory() {
            let handover = abi::hand_over(&layout.registers, action);
            for (register, value) in handover.registers.into_iter().flatten() {
                frame.registers[usize::from(register)] = value;
            }
            (frame.key, frame.resume) = (handover.parked, entries.get(OperandSource::ByMiss));
        } else {
            let saved = |register| frame.registers[usize::from(register)];
            // SAFETY: the program makes no load or store.
            let ending = run::run(layout, program, action, saved, &unsafe { HostMemory::new() });
            for (output, value) in ending.outputs() {
                frame.registers[usize::from(layout.registers.of(output))] = value;
            }
            frame.resume = ending.target.unwrap_or_else(|| Host::returner().get());
        }
    }
}
