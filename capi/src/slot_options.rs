//! Converts the options of an inline slot: whether it may call, and which registers it uses.

use picache::{Family, SlotOptions};

use crate::Address;
use crate::action::{convert_action, picache_action};
use crate::describe::{optional_register, registers};
use crate::number::{Flags, check_reserved, narrow};
use crate::pointer::array;
use crate::sized::{self, Growable};
use crate::status::*;

/// The slot may end in a call, and so hold methods. Its fallback must then be out of line.
///
/// The callee returns to the slot's end. So that is a second return address of the site, which needs
/// the same stack map and exception handler as the fallback's call. The stack must be ready for a call.
pub const PICACHE_SLOT_MAY_CALL: u32 = 1;

const SLOT_FLAGS: u32 = PICACHE_SLOT_MAY_CALL;

/// The options of an inline slot. If you attach it yourself, give the same ones when you ask for its
/// length. All that they point to is copied.
///
/// By default a slot makes no call, and uses the registers of its family's convention. It can make
/// calls, or have registers of its own, but not both, since a callee expects the family's. Registers
/// are numbered as in picache_convention.
///
/// A slot with registers of its own holds only handlers that set no register but the result. Its
/// fallback finds the arguments in the slot's registers. It moves them to the family's, saves what the
/// call destroys, makes the call, moves the result back, and jumps to the slot's end. The slot may still
/// use the stack that a call would: below the stack pointer, or on Windows the 32 bytes of home space
/// above it.
#[repr(C)]
pub struct picache_slot_options {
    pub size: usize,
    /// Any of PICACHE_SLOT_*.
    pub flags: u32,
    /// Zero.
    pub reserved: u32,
    /// The registers in which the slot finds its arguments, in the family's order. None for the
    /// family's own. Two may be the same. A handler that reads a later argument than these is left to
    /// the fallback.
    pub arguments: *const u8,
    pub arguments_len: usize,
    /// The registers that the slot may destroy. None for the family's own. Otherwise two or more on
    /// x86-64, and on aarch64 x16, x17 and three or more others.
    pub scratch: *const u8,
    pub scratch_len: usize,
    /// Where the slot leaves a result: PICACHE_IN_DEFAULT, or PICACHE_IN_REGISTER and its number. The
    /// register may be an argument's, or scratch.
    pub result_in: u32,
    pub result: u32,
    /// About where the slot will be, or zero if it is in the engine's memory. Only its length depends on
    /// this, since a call of code that is out of branch range takes more bytes.
    // It cannot be called `near`, which <windows.h> defines as a macro.
    pub near_address: Address,
    /// What a site that has not run yet is likely to do, for a builder to size its slot by: actions of
    /// this one's kind, with operands of about its size. Null leaves room for the longest of a field, a
    /// call and the family's handlers.
    pub expects: *const picache_action,
    /// Has a builder make the slot this much longer than it needs to be now, up to 255: for keys that a
    /// collection will renumber, say.
    pub spare_bytes: usize,
}

// SAFETY: `size` comes first, and the other fields are integers and raw pointers.
unsafe impl Growable for picache_slot_options {}

/// Copies in a caller's options, and converts them to those of the Rust API. Null gives the defaults.
/// `family` is that of the slot's site.
///
/// # Safety
/// `given` is null or as long as its `size` says. Each of its arrays is null or has as many items as
/// its length field says, and `expects` is null or points to an action.
pub(crate) unsafe fn read_slot_options(
    given: *const picache_slot_options,
    family: &Family,
) -> Result<SlotOptions> {
    // SAFETY: `given` is null or as long as its `size` says.
    let given = unsafe { sized::read_or_default("options", given) }?;
    // SAFETY: `arguments` is null or has `arguments_len` items.
    let arguments = unsafe { array("arguments", given.arguments, given.arguments_len) }?;
    // SAFETY: `scratch` is null or has `scratch_len` items.
    let scratch = unsafe { array("scratch", given.scratch, given.scratch_len) }?;
    // SAFETY: `expects` is null or points to an action.
    let expects = unsafe { given.expects.as_ref() };
    let result = optional_register("place for the result", given.result_in, given.result)?;
    let flags = Flags::new("slot", given.flags, SLOT_FLAGS)?;
    check_reserved("`options->reserved`", given.reserved)?;

    let mut options = SlotOptions::new().may_call(flags.has(PICACHE_SLOT_MAY_CALL));
    if !arguments.is_empty() {
        options = options.arguments(&registers(arguments));
    }
    if !scratch.is_empty() {
        options = options.scratch(&registers(scratch));
    }
    if let Some(result) = result {
        options = options.result_in(result);
    }
    if given.near_address != 0 {
        options = options.near(given.near_address as *const u8);
    }
    if expects.is_some() {
        let action = convert_action("expects", expects, |kind| family.find_handler(kind))?;
        options = options.expects(action);
    }
    Ok(options.spare_bytes(narrow("`spare_bytes`", given.spare_bytes)?))
}
