//! What one inline slot may do, and which registers it uses.

use super::convention::{has_duplicates, numbers};
use super::register::Register;
use crate::address::CodePtr;
use crate::error::Error;
use crate::os::{Host, Os};
use crate::stubs::action::Action;
use crate::stubs::plan::{Layout, Registers};
use crate::stubs::slot::SlotForm;

/// Options for an [`InlineSlot`](crate::InlineSlot). If you attach it yourself, give the same ones
/// when you ask for its length.
///
/// By default a slot makes no call, and uses the registers of its family's
/// [`Convention`](crate::Convention). It can make calls, or have registers of its own, but not
/// both, since a callee expects the family's.
///
/// A slot with registers of its own holds only handlers that set no register but the result. Its
/// fallback finds the arguments in the slot's registers. It moves them to the family's, saves what
/// the call destroys, makes the call, moves the result back, and jumps to the slot's end. The slot
/// may still use the stack that a call would: below the stack pointer, or on Windows the 32 bytes
/// of home space above it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct SlotOptions {
    pub(crate) may_call: bool,
    arguments: Option<Vec<u8>>,
    result: Option<u8>,
    scratch: Option<Vec<u8>>,
    pub(crate) near: Option<CodePtr>,
    pub(crate) expected: Option<Action>,
    pub(crate) spare_bytes: u8,
}

impl SlotOptions {
    /// A slot that makes no call, and has its family's registers.
    pub fn new() -> SlotOptions {
        SlotOptions::default()
    }

    /// Whether the slot may end in a call, and so hold methods. Its fallback must then be out of
    /// line.
    ///
    /// The callee returns to the slot's end. So that is a second
    /// [return address](crate::Site::return_addresses) of the site, which needs the same stack map
    /// and exception handler as the fallback's call. The stack must be ready for a call.
    pub fn may_call(self, on: bool) -> SlotOptions {
        SlotOptions { may_call: on, ..self }
    }

    /// The registers in which the slot finds its arguments, in the family's order. Two may be the
    /// same. A handler that reads a later argument than these is left to the fallback.
    pub fn arguments(self, registers: &[Register]) -> SlotOptions {
        SlotOptions { arguments: Some(numbers(registers)), ..self }
    }

    /// The register in which the slot leaves a result. It may be an argument's, or scratch.
    pub fn result_in(self, register: Register) -> SlotOptions {
        SlotOptions { result: Some(register.0), ..self }
    }

    /// The registers that the slot may destroy, as for
    /// [`Convention::scratch`](crate::Convention::scratch).
    pub fn scratch(self, registers: &[Register]) -> SlotOptions {
        SlotOptions { scratch: Some(numbers(registers)), ..self }
    }

    /// About where the slot will be, if that is not in the engine's memory. Only its length depends
    /// on this, since a call of code that is out of branch range takes more bytes.
    pub fn near(self, address: impl Into<CodePtr>) -> SlotOptions {
        SlotOptions { near: Some(address.into()), ..self }
    }

    /// What a site that has not run yet is likely to do, for a
    /// [`CodeBuilder`](crate::CodeBuilder) to size its slot by: actions with this one's handler, and
    /// operands of about its size. By default there is room for the longest of a field, a call and
    /// the family's handlers.
    pub fn expects(self, action: Action) -> SlotOptions {
        SlotOptions { expected: Some(action), ..self }
    }

    /// Has a [`CodeBuilder`](crate::CodeBuilder) make the slot this much longer than it needs to be
    /// now: for keys that a collection will renumber, say.
    pub fn spare_bytes(self, bytes: u8) -> SlotOptions {
        SlotOptions { spare_bytes: bytes, ..self }
    }

    /// Whether the slot names any register of its own.
    pub(crate) fn has_own_registers(&self) -> bool {
        self.arguments.is_some() || self.result.is_some() || self.scratch.is_some()
    }

    /// Checks the options for a family with this layout.
    pub(crate) fn form(&self, layout: &Layout) -> Result<SlotForm, Error> {
        let SlotOptions { may_call, arguments, result, scratch, .. } = self;
        if !self.has_own_registers() {
            return Ok(SlotForm {
                may_call: *may_call,
                registers: None,
                needs_call_out_of_line: *may_call,
            });
        }
        let family = &layout.registers;
        let in_registers = || family.arguments.iter().copied().filter(|&n| Register(n).is_usable());
        let own = Registers {
            arguments: arguments.clone().unwrap_or_else(|| in_registers().collect()),
            result: result.unwrap_or(family.result),
            scratch: scratch.clone().unwrap_or_else(|| family.scratch.clone()),
            ..family.clone()
        };
        if let Some(why) = self.fault(&own, layout) {
            return Err(Error::InvalidConvention { why });
        }
        let needs_call_out_of_line = !family.arguments.starts_with(&own.arguments)
            || own.result != family.result
            || own.scratch.iter().any(|register| family.arguments.contains(register));
        Ok(SlotForm { may_call: false, needs_call_out_of_line, registers: Some(Box::new(own)) })
    }

    /// Why no slot could use the registers `own`, if none could.
    fn fault(&self, own: &Registers, layout: &Layout) -> Option<&'static str> {
        let Registers { arguments, scratch, result, .. } = own;
        let named = [&arguments[..], scratch, &[*result]].concat();
        let mut paths = layout.second_key.iter().chain([&layout.key]).map(|key| &key.path);
        let is_missing = |argument| argument >= arguments.len();

        if self.may_call {
            Some("a slot that may call uses its family's registers")
        } else if !named.iter().all(|&number| Register(number).is_usable()) {
            Some("the slot names a register that is reserved or does not exist")
        } else if own.pinned().any(|register| named.contains(&register)) {
            Some("the slot names a register that holds a tag or the base")
        } else if scratch.iter().any(|register| arguments.contains(register)) {
            Some("a register of the slot's is both an argument and scratch")
        } else if has_duplicates(scratch) {
            Some("the slot lists a scratch register twice")
        } else if paths.any(|path| is_missing(path.argument))
            || is_missing(layout.field_base.argument)
        {
            Some("the slot names no register for the argument of a key or of the field base")
        } else {
            Host::ABI.fault(scratch, &[*result])
        }
    }
}
