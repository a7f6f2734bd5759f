//! Which registers carry a call, and which a stub may destroy.

use super::register::Register;
use crate::arch::Abi;
use crate::error::Error;
use crate::os::{Host, Os};
use crate::stubs::plan::Registers;

const ABI: &Abi = Host::ABI;

/// A family's calling convention.
///
/// Scratch registers, the flags and memory below the stack pointer are destroyed. On Windows so is
/// the *home space*, the 32 bytes above the return address, which every convention must provide.
/// Everything else reaches the callee untouched, hit or miss, but for the data register of an
/// [`Action::call_with`](crate::Action::call_with).
///
/// | | Linux x86-64 | Windows x64 | Linux aarch64 |
/// |---|---|---|---|
/// | arguments | `rdi rsi rdx rcx r8 r9` | `rcx rdx r8 r9` | `x0` to `x7` |
/// | scratch | `r10 r11` | `r10 r11` | `x9` to `x17` |
/// | data word | `r10` | `r10` | `x9` |
/// | result | `rax` | `rax` | `x0` |
/// | no role possible | `rsp` | `rsp` | `x18 x29 x30` |
///
/// On Windows a family may also name arguments 4 and 5, which are on the stack. It then has lookups
/// only, and whatever would make machine code for it fails.
#[derive(Clone, Debug)]
#[must_use]
pub struct Convention {
    arguments: Vec<u8>,
    /// The number of further arguments, on the stack, that a family with only lookups may name.
    stack_arguments: u8,
    scratch: Vec<u8>,
    data: DataPlace,
    result: u8,
    /// Each register that always holds a constant, with that constant.
    tags: Vec<(u8, u64)>,
    /// The register that always holds an address, with that address.
    base: Option<(u8, u64)>,
}

/// Where the data word of an action goes.
#[derive(Clone, Copy, Debug)]
enum DataPlace {
    Argument(usize),
    Register(u8),
}

impl Default for Convention {
    fn default() -> Convention {
        Convention::c()
    }
}

impl Convention {
    /// The platform's C convention, as in the table above.
    pub fn c() -> Convention {
        Convention {
            arguments: ABI.arguments.to_vec(),
            stack_arguments: ABI.stack_arguments,
            scratch: ABI.scratch.to_vec(),
            data: DataPlace::Register(ABI.data),
            result: ABI.result,
            tags: Vec::new(),
            base: None,
        }
    }

    /// The registers that carry integer arguments, in order.
    pub fn arguments(self, registers: &[Register]) -> Convention {
        Convention { arguments: numbers(registers), stack_arguments: 0, ..self }
    }

    /// The registers that stubs may destroy: any two or more on x86-64; on aarch64 `x16`, `x17`
    /// and three or more others. On x86-64 a third makes a probe shorter and quicker.
    pub fn scratch(self, registers: &[Register]) -> Convention {
        Convention { scratch: numbers(registers), ..self }
    }

    /// The data word replaces the integer argument at `index`.
    pub fn data_in_arg(self, index: usize) -> Convention {
        Convention { data: DataPlace::Argument(index), ..self }
    }

    /// The data word goes in `register`.
    pub fn data_in(self, register: Register) -> Convention {
        Convention { data: DataPlace::Register(register.0), ..self }
    }

    /// Constants and fields are returned in `register`.
    pub fn result_in(self, register: Register) -> Convention {
        Convention { result: register.0, ..self }
    }

    /// Every caller has `value` in `register`, which has no other role. A key's tests for
    /// immediates use it in place of that constant: a mask, a tag, or the first word past a range.
    /// So does a handler, if the constant has more than 32 bits.
    pub fn tag_in(mut self, register: Register, value: u64) -> Convention {
        self.tags.push((register.0, value));
        self
    }

    /// Every caller has `address` in `register`, which has no other role: the base of compressed
    /// pointers, say. Code adds the register where it would build a constant within 2 GiB of that
    /// address: the [offset](crate::Key::offset) in a key or a field base, the base of
    /// [compressed classes](crate::Tables), or the address of a callee or of a hashed table.
    pub fn base_in(self, register: Register, address: u64) -> Convention {
        Convention { base: Some((register.0, address)), ..self }
    }

    /// Checks the convention, and gives it in the form that stubs are made from.
    pub(super) fn registers(&self) -> Result<Registers, Error> {
        let mut arguments = self.arguments.clone();
        // An argument on the stack gets a number that no register has, so the evaluator can tell it
        // apart.
        arguments.extend((ABI.names.len() as u8..).take(self.stack_arguments.into()));
        let data = match self.data {
            DataPlace::Register(register) => register,
            DataPlace::Argument(index) => {
                let why = "the data word's argument is not passed in a register";
                *arguments.get(index).ok_or(Error::InvalidConvention { why })?
            }
        };
        if let Some(why) = self.fault(&arguments, data) {
            return Err(Error::InvalidConvention { why });
        }
        let scratch = self.scratch.clone();
        Ok(Registers {
            arguments,
            scratch,
            data,
            result: self.result,
            tags: self.tags.clone(),
            base: self.base,
            spill_area: ABI.spill_area,
        })
    }

    /// Why no stub could follow the convention, if none could. `arguments` includes those on the
    /// stack.
    fn fault(&self, arguments: &[u8], data: u8) -> Option<&'static str> {
        let Convention { scratch, result, .. } = self;
        let pinned =
            Vec::from_iter(self.tags.iter().chain(&self.base).map(|&(register, _)| register));
        // Each of these has one role only. The data word and the result may share a register with
        // another.
        let listed = [&self.arguments[..], scratch, &pinned].concat();
        let is_usable = |&register: &u8| Register(register).is_usable();
        let is_data_usable = matches!(self.data, DataPlace::Argument(_)) || is_usable(&data);

        if pinned.contains(&data) || pinned.contains(result) {
            Some("a register that holds a tag or the base cannot carry the data word or the result")
        } else if !(listed.iter().all(is_usable) && is_data_usable && is_usable(result)) {
            Some("it names a register that is reserved or does not exist")
        } else if scratch.iter().any(|register| arguments.contains(register)) {
            Some("a register is both an argument and scratch")
        } else if has_duplicates(&listed) {
            Some("it lists a register twice")
        } else {
            ABI.fault(scratch, &[data, *result])
        }
    }
}

/// Whether a short list of registers has one twice.
pub(super) fn has_duplicates(registers: &[u8]) -> bool {
    (1..registers.len()).any(|index| registers[..index].contains(&registers[index]))
}

pub(super) fn numbers(registers: &[Register]) -> Vec<u8> {
    registers.iter().map(|register| register.0).collect()
}
