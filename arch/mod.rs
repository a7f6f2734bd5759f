//! Machine code for each ISA. Both backends compile on every host; only `trampoline`, `thread`
//! and `flush` need their own.

#[cfg_attr(not(all(machine_code, target_arch = "aarch64")), allow(dead_code))]
pub mod aarch64;
mod chain;
mod handler;
mod interval;
#[cfg(backend = "none")]
pub mod none;
mod slot_len;
mod tags;
#[cfg(test)]
mod tests;
#[cfg_attr(not(all(machine_code, target_arch = "x86_64")), allow(dead_code))]
pub mod x86_64;

#[cfg(backend = "aarch64")]
pub use aarch64 as host;
#[cfg(backend = "none")]
pub use none as host;
#[cfg(backend = "x86_64")]
pub use x86_64 as host;

use crate::stubs::plan::{Registers, SpillArea};

/// What the C convention of one OS on one ISA is, and what a custom one must leave to stubs.
#[derive(Debug)]
pub struct Abi {
    /// Integer registers by hardware number.
    pub names: &'static [&'static str],
    pub arguments: &'static [u8],
    /// How many arguments past those a family may name for lookups, as it may on the ISA's other systems.
    pub stack_arguments: u8,
    pub scratch: &'static [u8],
    pub data: u8,
    pub result: u8,
    /// No convention can give these a role.
    pub reserved: &'static [u8],
    /// These cannot be the data or the result register: the trampoline leaves through them.
    pub never_data: &'static [u8],
    /// Every convention has these among its scratch registers.
    pub required_scratch: &'static [u8],
    pub min_scratch: usize,
    pub parking: SpillArea,
}

impl Abi {
    /// Whether `number` is no register's, and so stands for an argument on the stack.
    pub fn is_on_stack(&self, number: u8) -> bool {
        usize::from(number) >= self.names.len()
    }

    pub fn registers(&self) -> Registers {
        let Abi { arguments, scratch, data, result, parking, .. } = *self;
        let (arguments, scratch, tags) = (arguments.into(), scratch.into(), Vec::new());
        Registers { arguments, scratch, data, result, tags, parking }
    }
}

/// What a miss must leave for a handler's code: registers with their values, and a word to park.
pub struct Handover {
    pub registers: [Option<(u8, u64)>; 3],
    pub parked: u64,
}

/// The two instructions that can be attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Call,
    Jump,
}

/// A guard whose last byte is just before its callee.
#[derive(Debug)]
pub struct PrefixCode<'a> {
    pub bytes: &'a [u8],
    /// Where in `bytes` execution starts.
    pub entry: usize,
}

/// What a trampoline saves of a call that missed. Vector registers are saved beyond it.
#[derive(Debug)]
#[repr(C)]
pub struct Frame {
    /// Integer registers by hardware number. All but the stack pointer, and on aarch64 `x29` and
    /// `x30`, are reloaded from here.
    pub registers: [u64; 32],
    /// Points to a [`MissCallback`], which the trampoline calls with this frame.
    pub context: u64,
    pub origin: u64,
    /// The first key. On the way out it is parked again, where the ABI has a place for it.
    pub key: u64,
    pub return_address: u64,
    /// The stack pointer as it will be after the call returns: the first stack argument.
    pub caller_stack: u64,
    /// Set by the callback: where the trampoline jumps once it has restored the registers.
    pub resume: u64,
}

/// It may unwind, or never return.
pub type MissCallback = unsafe extern "C-unwind" fn(*mut Frame);
