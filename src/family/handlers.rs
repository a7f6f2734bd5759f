//! Handlers that the VM defines: adding one to a family, and running one for an interpreter.

use std::sync::atomic::{AtomicU16, Ordering};

use super::Family;
use super::core::FamilyCore;
use crate::address::CodePtr;
use crate::describe::{Program, Register};
use crate::error::Error;
use crate::host_memory::HostMemory;
use crate::os::{Host, Os};
use crate::stubs::action::{Action, Handler};
use crate::stubs::handlers::MAX_HANDLERS;
use crate::stubs::plan::Layout;
use crate::stubs::program::{CheckedProgram, Node, Output};
use crate::stubs::run;

/// How an action that [`Family::run`] has carried out ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// With the value that it returns, if it returns one.
    Return(Option<u64>),
    /// With the code that is now to be called, and the data word if it sets one. An
    /// [exit](Program::exit_if) ends in this way too.
    Jump(CodePtr, Option<u64>),
}

impl Family {
    /// The handler that runs `program`. The same program gives the same handler again, and a family
    /// has room for 1,024. A new one takes a little code memory for the family's life, and waits
    /// for a barrier.
    ///
    /// A resolver that answers with another family's handler is wrong. The answer is not cached,
    /// and if machine code was waiting for it, that is as if the resolver had panicked.
    pub fn handler(&self, program: &Program) -> Result<Handler, Error> {
        let family = self.core();
        let program = program.check(family.layout())?;
        let mut state = family.lock();
        if let Some(&known) = state.handlers.get(&program) {
            return Ok(known);
        }
        let count = state.handlers.len();
        Error::check_range(
            "a family's number of handlers",
            count as u64 + 1,
            0..=MAX_HANDLERS as u64,
        )?;
        let code = family.linker().make_handler(family.code(), &program)?;
        // No one may have the handler until its code can be reached through a pointer (rule
        // `barrier-before-pointer`).
        safeguard!("handler-with-no-barrier", family.shared().settle_all()?);
        let handler =
            family.layout().handlers.add(next_owner_tag(family), count, program.clone(), code);
        state.handlers.insert(program, handler);
        state.cold_slot_lens = Default::default();
        Ok(handler)
    }

    /// This family's handler with that [number](Handler::number), if it has one.
    pub fn find_handler(&self, number: u32) -> Option<Handler> {
        self.core().find_handler(number)
    }

    /// Carries out `action` as a stub would, for an interpreter: it makes the loads and stores, and
    /// sets in `arguments` those that the handler sets. That includes the data word, if the
    /// convention has it [in an argument](crate::Convention::data_in_arg) that you gave. `pinned`
    /// gives any other registers that the handler reads. On an error nothing has been stored.
    ///
    /// Its loads come after every load that this thread has made, so a relaxed load of the key is
    /// enough: a thread that finds a shape which another has just stored also finds the field.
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
        let Some((program, _)) = layout.handlers.find(action.handler) else {
            return Err(Error::WrongOwner {
                why: "the action's handler belongs to another family",
            });
        };
        let given = GivenRegisters { layout, arguments, pinned };
        if !given.are_enough_for(program) {
            return Err(Error::InvalidHandler {
                why: "it uses an argument or a register that was not given",
            });
        }

        // SAFETY: only the action's own loads and stores are made, which the caller vouches for.
        let memory = unsafe { HostMemory::new() };
        let outcome =
            run::run(layout, program, action, |register| given.get(register).unwrap_or(0), &memory);
        let mut result_or_data = None;
        for (output, value) in outcome.outputs() {
            match output {
                Output::Argument(index) => arguments[index] = value,
                Output::Result => result_or_data = Some(value),
                Output::Data => {
                    result_or_data = Some(value);
                    let index = argument_in(layout, layout.registers.data);
                    if let Some(argument) = index.and_then(|index| arguments.get_mut(index)) {
                        *argument = value;
                    }
                }
            }
        }
        Ok(match outcome.target {
            Some(code) => Ending::Jump(CodePtr(code), result_or_data),
            None => Ending::Return(result_or_data),
        })
    }
}

/// The number that goes into a new handler so that another family can tell that it is not its own.
/// It differs between engines too, until the process has made 65,536 handlers.
fn next_owner_tag(family: &FamilyCore) -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    // A loom model must do the same in every run.
    if Host::IS_MODEL { family.id().0 } else { NEXT.fetch_add(1, Ordering::Relaxed) }
}

/// The index of the argument that the register with this number carries, if it carries one.
fn argument_in(layout: &Layout, number: u8) -> Option<usize> {
    layout.registers.arguments.iter().position(|&register| register == number)
}

/// The values that an interpreter has given to [`Family::run`], in place of a call's registers.
struct GivenRegisters<'a> {
    layout: &'a Layout,
    arguments: &'a [u64],
    pinned: &'a [(Register, u64)],
}

impl GivenRegisters<'_> {
    /// The value of the register with this number, if it was given as an argument or as pinned.
    fn get(&self, number: u8) -> Option<u64> {
        let position = argument_in(self.layout, number);
        let argument = position.and_then(|index| self.arguments.get(index).copied());
        argument.or_else(|| {
            self.pinned.iter().find(|(register, _)| register.0 == number).map(|&(_, value)| value)
        })
    }

    /// Whether all that the program reads was given, and each argument that it sets has a place.
    fn are_enough_for(&self, program: &CheckedProgram) -> bool {
        let has_argument = |index| index < self.arguments.len();
        let can_read = program.nodes.iter().all(|node| match *node {
            Node::Argument(index) => has_argument(index),
            Node::FieldBase => has_argument(self.layout.field_base.argument),
            Node::Pinned(number) => self.get(number).is_some(),
            _ => true,
        });
        let can_set = program.possible_outputs().all(|output| match output {
            Output::Argument(index) => has_argument(index),
            Output::Result | Output::Data => true,
        });
        can_read && can_set
    }
}
