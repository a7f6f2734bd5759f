//! A platform with no backend. `Host::open` fails, so lookup is all that runs.

use std::sync::Arc;

use super::{Options, Placement};
use crate::Error;
use crate::runtime::engine::Shared;
use crate::stubs::plan::Routine;

#[derive(Clone, Copy)]
pub enum Host {}

impl Host {
    pub fn open(_: Options) -> Result<Host, Error> {
        Err(Error::UnsupportedPlatform)
    }

    pub fn page_size(&self) -> u64 {
        match *self {}
    }

    pub fn map(&self, _: u64, _: u64, _: Placement) -> Result<Mapping, Error> {
        match *self {}
    }

    pub fn barrier(&self) -> Result<(), Error> {
        match *self {}
    }
}

pub enum Mapping {}

impl Mapping {
    pub fn range(&self) -> std::ops::Range<u64> {
        match *self {}
    }

    pub fn read(&self, _: u64, _: &mut [u8]) {
        match *self {}
    }

    pub fn write(&mut self, _: u64, _: &[u8]) {
        match *self {}
    }

    pub fn install(&mut self, _: u64, _: &[u8], _: u64, _: Routine<'_>) {
        match *self {}
    }

    pub fn fill(&mut self, _: u64, _: u64, _: u8) {
        match *self {}
    }

    pub fn discard(&mut self, _: u64, _: u64) -> bool {
        match *self {}
    }

    pub fn store_word(&mut self, _: u64, _: u32) {
        match *self {}
    }

    pub fn flush(&self, _: u64, _: u64) {
        match *self {}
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

/// Nothing is mapped, and forking with threads is not supported here.
pub fn fork_safe(build: impl FnOnce() -> Arc<Shared>) -> Result<Arc<Shared>, Error> {
    Ok(build())
}

const NO_HOST: &str = "only called once a host is open";

pub unsafe fn flush(_: u64, _: usize) {
    unreachable!("{NO_HOST}")
}

pub unsafe fn store_word(_: *mut u8, _: u32) {
    unreachable!("{NO_HOST}")
}

pub fn trampoline() -> u64 {
    unreachable!("{NO_HOST}")
}

pub fn returner() -> u64 {
    unreachable!("{NO_HOST}")
}

pub unsafe fn caller(_: u64, _: u64) -> (u64, u64) {
    unreachable!("{NO_HOST}")
}

pub const RUNS_CODE: bool = false;
