//! The host of a platform with no machine code. `open` fails, so only lookups run.
//!
//! Its types have no values, so the compiler knows that their methods are never called.

use std::ops::Range;
pub use std::sync;
use std::sync::atomic::AtomicU8;

use super::dual_mapping::{DualMapping, TwoViews};
use super::{DataMapping, HostOptions, Os, Placement};
use crate::address::{ExecAddr, WritableAddr};
use crate::arch::Abi;
use crate::error::Error;

const NOT_OPEN: &str = "only called once a host is open";

pub enum Host {}
pub enum Views {}
pub enum Data {}

impl Os for Host {
    type Mapping = DualMapping<Views>;
    type Data = Data;
    type Forking = super::NeverForks;

    #[cfg(not(backend = "none"))]
    const ABI: &'static Abi = &crate::arch::host::abi::LINUX;
    #[cfg(backend = "none")]
    const ABI: &'static Abi = &crate::arch::host::abi::NUMBERED;

    fn open(_: HostOptions) -> Result<Host, Error> {
        Err(Error::UnsupportedPlatform)
    }

    fn page_size(&self) -> u64 {
        match *self {}
    }

    fn map(&self, _: u64, _: u64, _: Placement) -> Result<Self::Mapping, Error> {
        match *self {}
    }

    fn barrier(_: HostOptions) -> Result<(), Error> {
        unreachable!("{NOT_OPEN}")
    }

    unsafe fn flush(_: Range<ExecAddr>) {
        unreachable!("{NOT_OPEN}")
    }
}

impl TwoViews for Views {
    fn range(&self) -> Range<ExecAddr> {
        match *self {}
    }

    fn writable_start(&self) -> Option<WritableAddr> {
        match *self {}
    }

    fn prepare(&self, _: u64) -> Result<(), Error> {
        match *self {}
    }

    unsafe fn discard(&self, _: Range<u64>) -> bool {
        match *self {}
    }
}

impl DataMapping for Data {
    fn zeroed(_: usize) -> Result<Data, Error> {
        unreachable!("{NOT_OPEN}")
    }

    fn bytes(&self) -> &[AtomicU8] {
        match *self {}
    }

    unsafe fn release(&self, _: Range<usize>) {}
}
