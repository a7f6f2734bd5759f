//! Machine code: the backends that *lower* a [`Routine`](crate::stubs::plan::Routine) to
//! instructions.
//!
//! The two backends have the same files and the same functions, but share no trait. `host` is the
//! one that this build runs. Both compile on every host, so that each is tested everywhere. Only
//! `trampoline`, `thread` and `flush` need their own processor.
//!
//! ```text
//! x86_64/, aarch64/
//!   abi          the C convention, and the roles of registers
//!   site         patch points: the branches that the engine rewrites
//!   encode/      a small assembler
//!   lower/       from a routine to instructions; start with mod.rs and guards.rs
//!   trampoline   from a miss entry into Rust and back
//!   flush        making written code visible to instruction fetch
//!   thread       the floating-point state that a miss must keep
//!   snapshots/   the disassembly of every kind of routine
//! none           the stand-in for any other ISA
//! ```
//!
//! The other files make the decisions that are the same on every ISA:
//!
//! ```text
//! outcome        where a stub's branches lead
//! chain          which compares tell a stub's keys apart
//! tags           which tests recognise immediates
//! handler/       the compiler of handlers' programs
//! slot_len       how long an inline slot must be, with the help of `interval`
//! ```

#[cfg_attr(not(all(machine_code, target_arch = "aarch64")), allow(dead_code))]
pub mod aarch64;
mod chain;
pub mod handler;
mod interval;
#[cfg(backend = "none")]
pub mod none;
mod outcome;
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

/// The C calling convention of one OS on one ISA, and the limits within which a VM may define its
/// own convention. Registers are given by hardware number.
#[derive(Debug)]
pub struct Abi {
    /// The names of the integer registers, indexed by hardware number.
    pub names: &'static [&'static str],
    pub arguments: &'static [u8],
    /// How many more arguments a family may name for lookups, although they are on the stack here.
    /// It lets a family have as many as on the ISA's other systems.
    pub stack_arguments: u8,
    /// The registers that a stub may overwrite.
    pub scratch: &'static [u8],
    /// The register in which a callee gets an action's data word.
    pub data: u8,
    pub result: u8,
    /// The registers to which no convention can give a role.
    pub reserved: &'static [u8],
    /// The registers that cannot be the data or the result register, because the trampoline leaves
    /// through them.
    pub never_data: &'static [u8],
    /// The registers that every convention must have among its scratch registers.
    pub required_scratch: &'static [u8],
    /// The fewest scratch registers with which the backend can work.
    pub min_scratch: usize,
    pub spill_area: SpillArea,
}

impl Abi {
    /// Whether `number` stands for an argument on the stack. Such numbers follow the registers'.
    pub fn is_on_stack(&self, number: u8) -> bool {
        usize::from(number) >= self.names.len()
    }

    /// Why the backend cannot work with these `scratch` registers, and these `outputs` for the data
    /// word and the result, if it cannot.
    pub fn fault(&self, scratch: &[u8], outputs: &[u8]) -> Option<&'static str> {
        if scratch.len() < self.min_scratch {
            Some("it leaves stubs too few scratch registers")
        } else if !self.required_scratch.iter().all(|register| scratch.contains(register)) {
            Some("the registers that veneers use must be scratch")
        } else if outputs.iter().any(|register| self.never_data.contains(register)) {
            Some("a register that veneers use cannot carry the data word or the result")
        } else {
            None
        }
    }

    /// The C convention itself, as a family's registers.
    pub fn registers(&self) -> Registers {
        Registers {
            arguments: self.arguments.into(),
            scratch: self.scratch.into(),
            data: self.data,
            result: self.result,
            tags: Vec::new(),
            base: None,
            spill_area: self.spill_area,
        }
    }
}

/// Where a miss must leave an action's operands, for the standalone code of its handler to find.
pub struct Handover {
    /// The registers to set, each with its value.
    pub registers: [Option<(u8, u64)>; 3],
    /// The value for [`Frame::key`], which the trampoline spills as it leaves. It carries the
    /// operand that x86-64 has no scratch register for.
    pub spilled: u64,
}

/// The two instructions that can be a patch point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Call,
    Jump,
}

/// The code of a prefix: a guard that ends just before its callee, and falls through into it.
#[derive(Debug)]
pub struct PrefixCode<'a> {
    pub bytes: &'a [u8],
    /// The offset in `bytes` at which execution starts.
    pub entry: usize,
}

/// The state of a call that has missed, as the trampoline saves it. The vector registers are saved
/// too, but outside this struct.
#[derive(Debug)]
#[repr(C)]
pub struct Frame {
    /// The integer registers, by hardware number. The trampoline reloads them from here, except for
    /// the stack pointer, and on aarch64 `x29` and `x30`.
    pub registers: [u64; 32],
    /// The miss entry's context. It points to a [`MissCallback`], which the trampoline calls with
    /// this frame.
    pub context: u64,
    /// The address just past the patch point that the call came through.
    pub origin: u64,
    /// The first key. On x86-64 the trampoline writes this back to the key's word of the spill area
    /// as it leaves, so the callback can pass a value out: see [`Handover`].
    pub key: u64,
    pub return_address: u64,
    /// The stack pointer as it will be after the call returns: the first stack argument.
    pub caller_stack: u64,
    /// Where the trampoline jumps once it has restored the registers. The callback sets this.
    pub resume: u64,
}

/// The Rust function that serves a miss. It may unwind, or never return.
pub type MissCallback = unsafe extern "C-unwind" fn(*mut Frame);
