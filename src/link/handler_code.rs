//! Each handler's own code, for operands that no stub bakes in: a record's, or a miss's.
//!
//! It is reached through a pointer, so a barrier comes before any use (rule `barrier-before-pointer`). That of the built-in
//! ones is made with a family's first miss entry, and the barrier for that link covers it.

use std::sync::Arc;

use super::{CodeHeap, FamilyCode};
use crate::arch::host::lower::Lowering;
use crate::error::Error;
use crate::id::ArenaId;
use crate::memory::{CodeMemory, FamilyRoutines};
use crate::os::{Host, Os};
use crate::stubs::handlers::{HandlerCode, Handlers};
use crate::stubs::plan::{OperandSource, Registers, Routine};
use crate::stubs::program::{CheckedProgram, Node};

/// Makes what `entries` lacks. A miss runs by itself a program that cannot fault.
fn make(
    memory: &mut CodeMemory,
    code: &mut FamilyRoutines,
    lowering: &mut Lowering,
    arena: ArenaId,
    (program, entries): (&CheckedProgram, &HandlerCode),
) -> Option<()> {
    let by_miss = program.touches_memory().then_some(OperandSource::ByMiss);
    for given in
        by_miss.into_iter().chain([OperandSource::InRecord]).filter(|&it| entries.get(it) == 0)
    {
        let routine = Routine::Handler { program, given };
        let entry =
            code.keep(memory, arena, |it| it.generate_for_good(arena, lowering, &routine))?;
        entries.set(given, entry.get());
    }
    Some(())
}

pub(super) fn make_built_in(
    memory: &mut CodeMemory,
    code: &mut FamilyRoutines,
    family: &FamilyCode,
    lowering: &mut Lowering,
    arena: ArenaId,
) -> Option<()> {
    Handlers::built_in()
        .try_for_each(|id| make(memory, code, lowering, arena, family.layout.handlers.get(id)))
}

fn uses_the_stack(program: &CheckedProgram, registers: &Registers) -> bool {
    let read = program.nodes.iter().filter_map(|node| match *node {
        Node::Argument(index) => Some(registers.arguments[index]),
        _ => None,
    });
    let set = program.outputs.iter().map(|&(output, _)| registers.of(output));
    read.chain(set).any(|number| Host::ABI.is_on_stack(number))
}

impl CodeHeap {
    /// An engine or a family with no machine code has none to make.
    pub fn make_handler(
        &mut self,
        family: &FamilyCode,
        program: &CheckedProgram,
    ) -> Result<HandlerCode, Error> {
        let entries = HandlerCode::default();
        if self.memory.usable().is_ok() && family.check_arguments().is_ok() {
            if uses_the_stack(program, &family.layout.registers) {
                let why = "it uses an argument that is not passed in a register here, \
                           which only a lookup-only engine allows";
                return Err(Error::InvalidHandler { why });
            }
            let mut lowering = Lowering::new(Arc::clone(&family.layout));
            self.memory.in_reach(None, |memory, arena| {
                make(
                    memory,
                    self.miss_entries.code_of(family.id),
                    &mut lowering,
                    arena,
                    (program, &entries),
                )
            })?;
        }
        Ok(entries)
    }
}
