//! Kinds of action that the VM defines, and carrying out an action with no machine code.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use picache::{Action, Ending, Operand, Register, Role};

use crate::action::{PICACHE_ACTION_NONE, picache_action};
use crate::family::picache_family;
use crate::pointer::{array, array_mut, produce, required};
use crate::program::*;
use crate::status::*;

/// No processor that has a backend has more.
const MAX_REGISTERS: usize = 32;

/// Stores the `kind`, 32 or more, of actions that run `ops`. It lasts as long as the family, and
/// is for no other. The same ops give the same kind again, and a family has room for 1,024. A new
/// one takes a little code memory for good, and waits for a barrier.
///
/// A handler has at most 32 distinct values and 4 stores, and sets at most 4 registers. The values
/// that it holds at once must fit the scratch registers, and on x86-64 four words of stack.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_handler(
    family: Option<&picache_family>,
    ops: *const picache_op,
    ops_len: usize,
    out: Option<&mut MaybeUninit<u32>>,
) -> picache_status {
    produce(out, || {
        let family = required("family", family)?;
        at_most("ops_len", ops_len, PICACHE_MAX_OPS)?;
        // SAFETY: the contract.
        let ops = unsafe { array("ops", ops, ops_len) }?;
        Ok(family.0.handler(&program(ops)?)?.number())
    })
}

/// For a collector: stores the PICACHE_ROLE_* of each operand of a `kind` from
/// picache_family_handler.
#[unsafe(no_mangle)]
pub extern "C" fn picache_family_handler_roles(
    family: Option<&picache_family>,
    kind: u32,
    first: Option<&mut MaybeUninit<u32>>,
    second: Option<&mut MaybeUninit<u32>>,
) -> picache_status {
    guard(|| {
        let handler = required("family", family)?.0.find_handler(kind);
        let handler = handler.ok_or_else(|| unknown("handler in this family", kind))?;
        let (first, second) = (required("first", first)?, required("second", second)?);
        let role = |operand| match handler.role(operand) {
            Role::Reference => PICACHE_ROLE_REFERENCE,
            Role::Code => PICACHE_ROLE_CODE,
            Role::Key => PICACHE_ROLE_KEY,
            _ => PICACHE_ROLE_PLAIN,
        };
        first.write(role(Operand::First));
        second.write(role(Operand::Second));
        Ok(())
    })
}

/// Carries out any action as a stub would, for an interpreter: it makes the loads and stores, which
/// must be valid, and sets in `arguments` those that the handler sets. `pinned` has the values of up
/// to 32 other registers, indexed by number. Either array may be null if its length is zero.
///
/// `out`, which may be `action`, gets what is left to do: PICACHE_ACTION_CALL or _CALL_WITH to call
/// code, _CONSTANT to return a value, or _NONE. On an error nothing has been stored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_run(
    family: Option<&picache_family>,
    action: *const picache_action,
    arguments: *mut u64,
    arguments_len: usize,
    pinned: *const u64,
    pinned_len: usize,
    out: *mut picache_action,
) -> picache_status {
    guard(|| {
        let (family, out) = (required("family", family)?, required("out", NonNull::new(out))?);
        at_most("pinned_len", pinned_len, MAX_REGISTERS)?;
        // SAFETY: the contract. Both are copied before anything is written, so they may overlap it.
        let (action, values) = unsafe {
            (family.action("action", action.as_ref())?, array("pinned", pinned, pinned_len)?)
        };
        let numbered: [_; MAX_REGISTERS];
        let pinned = if values.is_empty() {
            &[][..]
        } else {
            numbered = std::array::from_fn(|number| {
                (Register::new(number as u8), values.get(number).copied().unwrap_or(0))
            });
            &numbered[..pinned_len]
        };
        // SAFETY: the contract.
        unsafe {
            let arguments = array_mut("arguments", arguments, arguments_len)?;
            out.write(what_is_left(family.0.run(action, arguments, pinned)?));
        }
        Ok(())
    })
}

fn what_is_left(ending: Ending) -> picache_action {
    match ending {
        Ending::Return(Some(value)) => Action::constant(value).into(),
        Ending::Jump(code, None) => Action::call(code).into(),
        Ending::Jump(code, Some(data)) => Action::call_with(code, data).into(),
        _ => picache_action { kind: PICACHE_ACTION_NONE, ..Default::default() },
    }
}

fn at_most(name: &str, len: usize, most: usize) -> Result<()> {
    if len > most {
        let message = format_args!("`{name}` is {len}, but must be at most {most}");
        return Err(fail(PICACHE_ERROR_OUT_OF_RANGE, message));
    }
    Ok(())
}
