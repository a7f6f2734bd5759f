//! Each handler's own code.
//!
//! A stub has its handlers in line, with their operands as constants. But two kinds of action have
//! no stub: one in a record of a hashed table, and the answer to a miss. For those, each handler
//! has routines that take the operands from the record, or from where the miss left them.
//!
//! These routines are reached through pointers, so a barrier comes before any use (rule
//! `barrier-before-pointer`). Those of the built-in handlers are made with a family's first miss
//! entry, and the barrier that publishes that patch point covers them.

use super::family_routines::FamilyRoutines;
use crate::arch::host::lower::Lowering;
use crate::error::Error;
use crate::id::ArenaId;
use crate::memory::CodeMemory;
use crate::os::{Host, Os};
use crate::stubs::handlers::{HandlerCode, Handlers};
use crate::stubs::plan::{OperandSource, Registers, Routine};
use crate::stubs::program::{CheckedProgram, Node};

/// Makes the routines of one handler that `code` does not have yet. `None` if `arena` has no room.
pub fn make(
    memory: &mut CodeMemory,
    routines: &mut FamilyRoutines,
    lowering: &mut Lowering,
    arena: ArenaId,
    program: &CheckedProgram,
    code: &HandlerCode,
) -> Option<()> {
    for source in [OperandSource::ByMiss, OperandSource::InRecord] {
        // A program that makes no load or store cannot fault, so a miss runs it in Rust.
        let is_needed = source == OperandSource::InRecord || program.touches_memory();
        if is_needed && code.get(source) == 0 {
            let routine = Routine::Handler { program, source };
            let entry = routines.generate(memory, arena, lowering, &routine)?;
            code.set(source, entry.get());
        }
    }
    Some(())
}

/// Makes the routines of calls, constants and fields. `None` if `arena` has no room.
pub fn make_built_in(
    memory: &mut CodeMemory,
    routines: &mut FamilyRoutines,
    lowering: &mut Lowering,
    arena: ArenaId,
    handlers: &Handlers,
) -> Option<()> {
    for handler in Handlers::built_in() {
        let (program, code) = handlers.get(handler);
        make(memory, routines, lowering, arena, program, code)?;
    }
    Some(())
}

/// Fails if the program reads or sets an argument that is passed on the stack, as machine code
/// cannot.
pub fn check_arguments(program: &CheckedProgram, registers: &Registers) -> Result<(), Error> {
    let read = program.nodes.iter().filter_map(|node| match *node {
        Node::Argument(index) => Some(registers.arguments[index]),
        _ => None,
    });
    let set = program.possible_outputs().map(|output| registers.of(output));
    if read.chain(set).any(|register| Host::ABI.is_on_stack(register)) {
        let why = "it uses an argument that is not passed in a register here, \
                   which only a lookup-only engine allows";
        return Err(Error::InvalidHandler { why });
    }
    Ok(())
}
