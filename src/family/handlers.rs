//! Actions that the VM defines.

use super::Family;
use super::core::FamilyCore;
use crate::address::CodePtr;
use crate::describe::{Program, Register};
use crate::error::Error;
use crate::host_memory::HostMemory;
use crate::stubs::action::{Action, Handler};
use crate::stubs::program::{Node, Output};
use crate::stubs::run;

/// How an action that [`Family::run`] has carried out ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// With the value that it returns, if it returns one.
    Return(Option<u64>),
    /// With the code that is now to be called, and the data word if it sets one.
    Jump(CodePtr, Option<u64>),
}

pub fn find(family: &FamilyCore, number: u32) -> Option<Handler> {
    let id = Handler(number);
    (!id.is_built_in() && family.layout().handlers.has(id)).then_some(id)
}

impl Family {
    /// The handler that runs `program`. The same program gives the same handler again, and a family
    /// has room for 1,024. A new one takes a little code memory for the family's life, and waits for a barrier.
    ///
    /// A resolver that answers with another family's handler is wrong. The answer is not cached, and
    /// if machine code was waiting for it, that is as if the resolver had panicked.
    pub fn handler(&self, program: &Program) -> Result<Handler, Error> {
        let program = program.check(self.core().layout())?;
        self.core().add_handler(self.engine_core(), program)
    }

    /// This family's handler with that [number](Handler::number), if it has one.
    pub fn find_handler(&self, number: u32) -> Option<Handler> {
        find(self.core(), number)
    }

    /// Carries out `action` as a stub would, for an interpreter: it makes the loads and stores, and
    /// sets in `arguments` those that the handler sets. `pinned` gives any other registers that the
    /// handler reads. On an error nothing has been stored.
    ///
    /// Its loads come after every load that this thread has made, so a relaxed load of the key is
    /// enough: a thread that finds a shape which another has just stored also finds the slot.
    ///
    /// # Safety
    /// What the action loads is readable, and what it stores to is writable. Both are accessed as
    /// atomics if they are aligned.
    pub unsafe fn run(
        &self,
        action: Action,
        arguments: &mut [u64],
        pinned: &[(Register, u64)],
    ) -> Result<Ending, Error> {
        let layout = self.core().layout();
        let why = "the action's handler belongs to another family";
        let (program, _) = layout.handlers.find(action.handler).ok_or(Error::WrongOwner { why })?;
        let position = |number| layout.registers.arguments.iter().position(|&it| it == number);
        let register = |number| {
            let in_argument = position(number).and_then(|index| arguments.get(index).copied());
            in_argument.or_else(|| pinned.iter().find(|it| it.0.0 == number).map(|it| it.1))
        };
        let is_given = |node: &Node| match *node {
            Node::Argument(index) => index < arguments.len(),
            Node::FieldBase => layout.field_base.argument < arguments.len(),
            Node::Pinned(number) => register(number).is_some(),
            _ => true,
        };
        let has_place =
            |it: &(Output, _)| !matches!(it.0, Output::Argument(index) if index >= arguments.len());
        if !program.nodes.iter().all(is_given) || !program.outputs.iter().all(has_place) {
            return Err(Error::InvalidHandler {
                why: "it uses an argument or a register that was not given",
            });
        }

        // SAFETY: only the action's own loads and stores are made, which the caller vouches for.
        let memory = unsafe { HostMemory::new() };
        let ending = run::run(layout, program, action, |it| register(it).unwrap_or(0), &memory);
        let mut word = None;
        for (output, value) in ending.outputs() {
            match output {
                Output::Argument(index) => arguments[index] = value,
                Output::Result | Output::Data => word = Some(value),
            }
        }
        Ok(ending.target.map_or(Ending::Return(word), |code| Ending::Jump(CodePtr(code), word)))
    }
}
