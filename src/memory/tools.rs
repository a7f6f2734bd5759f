//! Telling profilers and debuggers what the routines are.

use std::ops::Range;

use super::CodeMemory;
use crate::address::ExecAddr;
use crate::debug::{ToolOptions, Tools, routine_kind};
use crate::error::Error;
use crate::stubs::plan::Routine;

impl CodeMemory {
    pub fn open_tools(&mut self, options: &ToolOptions) -> Result<(), Error> {
        if self.host.is_some() {
            self.tools = Tools::open(options)?;
        }
        Ok(())
    }

    pub(super) fn name_routine(&mut self, code: Range<ExecAddr>, routine: &Routine<'_>) {
        if let Some(name) = routine_kind(routine) {
            self.name(code, name);
        }
    }

    pub fn name(&mut self, code: Range<ExecAddr>, name: &str) {
        if !self.tools.is_empty() {
            let mut bytes = vec![0; (code.end - code.start) as usize];
            self.arenas.containing(code.start).expect("code of ours").read(code.start, &mut bytes);
            self.tools.add(code.start, &bytes, name);
        }
    }

    /// The routine at `old` has been rewritten as `code`.
    pub fn name_again(&mut self, old: ExecAddr, code: Range<ExecAddr>) {
        if let Some(name) = self.tools.remove(old) {
            self.name(code, &name);
        }
    }
}
