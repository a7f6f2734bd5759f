//! The profilers and debuggers that an engine tells of its routines.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{UnwindInfo, platform};
use crate::address::ExecAddr;
use crate::error::Error;

/// A profiler or a debugger that is told the names of routines. Its methods report no errors: a
/// failure loses names, which is no reason to fail a call.
pub trait Tool: Send {
    /// Announces that `code` is at `start`, perhaps in place of what was added there before.
    fn add(&mut self, start: u64, code: &[u8], name: &str);

    /// Announces that the code at `start` has been freed.
    fn remove(&mut self, _start: u64) {}

    /// Returns whatever a forked child will need and cannot get for itself.
    fn before_fork(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Starts the child's own output. `_carried` is what [`before_fork`](Self::before_fork)
    /// returned.
    fn after_fork_in_child(&mut self, _carried: &[u8]) {}
}

/// A function that joins a debugger's interface.
pub type OpenDebugger = fn() -> Box<dyn Tool>;

/// The tools that the VM has asked for. A platform ignores those that it does not have, so a
/// portable VM still gets its engine.
#[derive(Default)]
pub struct ToolOptions {
    pub perf_map: bool,
    /// The directory to put a jitdump under.
    pub jitdump: Option<PathBuf>,
    /// The way to open GDB's interface. It is a pointer that only [`set_gdb`](Self::set_gdb) sets,
    /// so that only a program which asks for GDB links GDB's symbols.
    gdb: Option<OpenDebugger>,
    pub unwind_info: UnwindInfo,
}

impl ToolOptions {
    pub fn set_gdb(&mut self, on: bool) {
        self.gdb = if on { platform::OPEN_GDB } else { None };
    }

    /// Whether any tool wants to know of each routine.
    pub fn want_names(&self) -> bool {
        self.perf_map || self.jitdump.is_some() || self.gdb.is_some()
    }
}

/// The tools that one engine has opened. By default there are none.
#[derive(Default)]
pub struct Tools {
    open: Vec<Box<dyn Tool>>,
    /// The name of each routine that the tools know, by its start.
    names: BTreeMap<ExecAddr, Box<str>>,
}

/// What each open tool carries across a fork.
#[derive(Default)]
pub struct ToolsForking(Vec<Vec<u8>>);

impl Tools {
    pub fn open(options: &ToolOptions) -> Result<Tools, Error> {
        let mut open = platform::open_profilers(options)?;
        if let Some(open_gdb) = options.gdb {
            open.push(open_gdb());
        }
        Ok(Tools { open, names: BTreeMap::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Tells each tool that a routine with this `code` and `name` is at `start`.
    pub fn add(&mut self, start: ExecAddr, code: &[u8], name: &str) {
        for tool in &mut self.open {
            tool.add(start.get(), code, name);
        }
        self.names.insert(start, name.into());
    }

    /// Tells each tool that the routine at `start` is gone. Returns its name, if it had one.
    pub fn remove(&mut self, start: ExecAddr) -> Option<Box<str>> {
        let name = self.names.remove(&start)?;
        for tool in &mut self.open {
            tool.remove(start.get());
        }
        Some(name)
    }

    pub fn before_fork(&self) -> ToolsForking {
        ToolsForking(self.open.iter().map(|tool| tool.before_fork()).collect())
    }

    pub fn after_fork_in_child(&mut self, carried: ToolsForking) {
        for (tool, carried) in self.open.iter_mut().zip(carried.0) {
            tool.after_fork_in_child(&carried);
        }
    }
}
