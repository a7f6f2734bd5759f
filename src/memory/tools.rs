//! Telling profilers and debuggers what the routines are.

use std::ops::Range;
use std::path::PathBuf;

use super::CodeMemory;
use crate::address::ExecAddr;
use crate::debug::UnwindInfo;
use crate::error::Error;
use crate::os::{Host, Os};
use crate::stubs::dispatch::Route;
use crate::stubs::plan::{OperandSource, Otherwise, Plan, Routine};

type Opener = fn(&mut Host) -> Result<(), Error>;

/// Those that the VM has asked for.
#[derive(Default)]
pub struct Tools {
    pub perf_map: bool,
    /// A directory.
    pub jitdump: Option<PathBuf>,
    /// A pointer, so that only a program which asks for it links GDB's symbols.
    pub gdb: Option<Opener>,
    pub unwind_info: UnwindInfo,
}

impl Tools {
    pub fn want_names(&self) -> bool {
        self.perf_map || self.jitdump.is_some() || self.gdb.is_some()
    }
}

/// A stub's name starts with this.
pub fn stub_kind(plan: &Plan<'_>) -> &'static str {
    match plan.otherwise {
        Otherwise::Miss if plan.cases.len() == 1 => "picache::monomorphic",
        Otherwise::Miss => "picache::polymorphic",
        Otherwise::Action(_) => "picache::bound",
        Otherwise::Megamorphic(Route::Vtable { .. }) => "picache::vtable",
        Otherwise::Megamorphic(Route::Itable { .. }) => "picache::itable",
        Otherwise::Megamorphic(_) => "picache::hashed",
    }
}

impl CodeMemory {
    pub fn open_tools(&mut self, tools: &Tools) -> Result<(), Error> {
        let Some(host) = &mut self.host else { return Ok(()) };
        if tools.perf_map {
            host.open_perf_map()?;
        }
        if let Some(directory) = &tools.jitdump {
            host.open_jitdump(directory)?;
        }
        self.names = tools.want_names().then(Default::default);
        tools.gdb.map_or(Ok(()), |open| open(host))
    }

    pub(super) fn name_routine(&mut self, code: Range<ExecAddr>, routine: &Routine<'_>) {
        let name = match routine {
            Routine::MissEntry { .. } | Routine::Handler { source: OperandSource::ByMiss, .. } => {
                "picache::miss"
            }
            Routine::Handler { source: OperandSource::InRecord, .. } => "picache::hashed",
            Routine::Thunk { .. } => "picache::entry",
            Routine::Stub { plan, .. } => stub_kind(plan),
            // It is part of a function of the VM's.
            Routine::Slot { .. } => return,
        };
        self.name(code, name);
    }

    pub fn name(&mut self, code: Range<ExecAddr>, name: &str) {
        if let (Some(names), Some(host)) = (&mut self.names, &mut self.host) {
            let mut bytes = vec![0; (code.end - code.start) as usize];
            self.arenas.containing(code.start).expect("code of ours").read(code.start, &mut bytes);
            host.name_code(code.start, &bytes, name);
            names.insert(code.start, name.into());
        }
    }

    /// The routine at `old` has been rewritten as `code`.
    pub fn name_again(&mut self, old: ExecAddr, code: Range<ExecAddr>) {
        if let Some(name) = self.forget_name(old) {
            self.name(code, &name);
        }
    }

    /// The routine at `start` is gone.
    pub(super) fn forget_name(&mut self, start: ExecAddr) -> Option<Box<str>> {
        let name = self.names.as_mut()?.remove(&start)?;
        self.host.as_mut()?.forget_code(start);
        Some(name)
    }
}
