//! The machine under loom. Nothing is mapped and no machine code runs: `memory` keeps what was
//! written, `cpu` evaluates it, and `explore` tries every stale fetch.

mod cpu;
mod explore;
mod memory;

use std::ops::Range;
use std::sync::Arc;

use cpu::Program;
pub use cpu::execute;
pub use explore::{explore, spawn};
use explore::{is_exploring, order_table, peek, step};
use memory::Content;

use super::{Options, Placement};
use crate::Error;
use crate::arch::host::site::{REACH, THUNK_ORIGIN};
use crate::runtime::engine::Shared;
use crate::stubs::plan::Routine;
use crate::sync::Ordering;

pub const RUNS_CODE: bool = false;

/// Model addresses are the same in every run, and out of branch range of any real one.
const TRAMPOLINE: u64 = 1 << 54;
const RETURNER: u64 = TRAMPOLINE + 16;
const FIRST_MAPPING: u64 = TRAMPOLINE + PAGE_BYTES;
const PAGE_BYTES: u64 = 4096;
/// Small, since every run makes a new engine.
const MAPPING_BYTES: u64 = 1 << 18;

#[derive(Clone, Copy)]
pub struct Host(());

impl Host {
    /// No option changes the model: on a single thread a flush does what the barrier would.
    pub fn open(_: Options) -> Result<Host, Error> {
        let outside =
            Error::WrongOwner { why: "the engine was not made inside `picache::model::check`" };
        is_exploring().then_some(Host(())).ok_or(outside)
    }

    pub fn page_size(&self) -> u64 {
        PAGE_BYTES
    }

    pub fn map(&self, needed: u64, _: u64, placement: Placement) -> Result<Mapping, Error> {
        peek(|memory| {
            let range = memory.mapped.end..memory.mapped.end + needed.max(MAPPING_BYTES);
            match placement {
                // Every call in the VM's own memory ends here.
                Placement::Near(at) if at.abs_diff(range.end) > REACH => {
                    Err(Error::OutOfReach { address: at as usize })
                }
                _ => {
                    memory.mapped.end = range.end;
                    Ok(Mapping { range })
                }
            }
        })
    }

    pub fn barrier(&self) -> Result<(), Error> {
        step(|memory| memory.barrier());
        Ok(())
    }
}

/// A write is not a step. Its flush is, and until then a fetch can find either version anyway.
pub struct Mapping {
    range: Range<u64>,
}

impl Mapping {
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        peek(|memory| memory.read(address, bytes));
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        peek(|memory| memory.write(address, bytes, Content::VmCode));
    }

    pub fn install(&mut self, address: u64, bytes: &[u8], entry: u64, routine: Routine<'_>) {
        if let Routine::Stub { plan, .. } = routine {
            order_table(plan.otherwise, Ordering::Release);
        }
        peek(|memory| {
            let program = Program::new(routine, memory).into();
            memory.write(address, bytes, Content::Routine { entry, program });
            if let Routine::Thunk { .. } = routine {
                let word = bytes[..THUNK_ORIGIN].last_chunk().expect("a thunk has a word");
                memory.store_word(address + THUNK_ORIGIN as u64 - 4, u32::from_le_bytes(*word));
            }
        });
    }

    pub fn fill(&mut self, address: u64, len: u64, byte: u8) {
        peek(|memory| memory.write(address, &vec![byte; len as usize], Content::Trap));
    }

    /// The model has no pages to give back.
    pub fn discard(&mut self, _: u64, _: u64) -> bool {
        false
    }

    pub fn store_word(&mut self, address: u64, word: u32) {
        peek(|memory| memory.store_word(address, word));
    }

    pub fn flush(&self, address: u64, len: u64) {
        step(|memory| memory.flush(address..address + len));
    }
}

pub enum PerfMap {}

impl PerfMap {
    pub fn open() -> Result<PerfMap, Error> {
        Err(Error::UnsupportedPlatform)
    }

    pub fn add(&mut self, _: u64, _: usize, _: &str) {
        match *self {}
    }
}

/// A model cannot fork.
pub fn fork_safe(build: impl FnOnce() -> Arc<Shared>) -> Result<Arc<Shared>, Error> {
    Ok(build())
}

/// The VM's own memory is never fetched from.
pub unsafe fn flush(_: u64, _: usize) {}

pub unsafe fn store_word(_: *mut u8, _: u32) {
    unreachable!("no call in the VM's own memory is in reach of a mapping")
}

pub fn trampoline() -> u64 {
    TRAMPOLINE
}

pub fn returner() -> u64 {
    RETURNER
}

pub unsafe fn caller(_: u64, _: u64) -> (u64, u64) {
    unreachable!("no thread can be stopped at a model address")
}
