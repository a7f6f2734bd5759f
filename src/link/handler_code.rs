//! Each handler's own code, for operands that no stub bakes in: a record's, or a miss's.
//!
//! It is reached through a pointer, so a barrier comes before any use (rule 5). That of the built-in
//! ones is made with a family's first miss entry, and the barrier for that link covers it.

use std::sync::Arc;

use super::{Linkage, Linker};
use crate::arch::host::lower::Lowering;
use crate::memory::{CodeMemory, Lasting};
use crate::stubs::handlers::{Entries, Handlers};
use crate::stubs::plan::{Given, Routine};
use crate::stubs::program::Program;
use crate::types::error::Error;
use crate::types::id::ArenaId;

/// Makes what `entries` lacks. A miss runs by itself a program that cannot fault.
fn make(
    memory: &mut CodeMemory,
    code: &mut Lasting,
    lowering: &mut Lowering,
    arena: ArenaId,
    (program, entries): (&Program, &Entries),
) -> Option<()> {
    let by_miss = program.touches_memory().then_some(Given::ByMiss);
    for given in by_miss.into_iter().chain([Given::InRecord]).filter(|&it| entries.get(it) == 0) {
        let routine = Routine::Handler { program, given };
        let entry =
            code.keep(memory, arena, |it| it.generate_for_good(arena, lowering, &routine))?;
        entries.set(given, entry.get());
    }
    Some(())
}

pub(super) fn make_built_in(
    memory: &mut CodeMemory,
    code: &mut Lasting,
    family: &Linkage,
    lowering: &mut Lowering,
    arena: ArenaId,
) -> Option<()> {
    Handlers::built_in()
        .try_for_each(|id| make(memory, code, lowering, arena, family.layout.handlers.get(id)))
}

impl Linker {
    /// An engine with no machine code has none to make.
    pub fn make_handler(&mut self, family: &Linkage, program: &Program) -> Result<Entries, Error> {
        let entries = Entries::default();
        if self.memory.usable().is_ok() {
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
