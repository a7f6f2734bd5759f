//! Handlers, the kinds of action that a VM defines: adding one to a family, and running an action with
//! no machine code.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use picache::{Action, Ending, Operand, Register, Role};

use crate::action::{PICACHE_ACTION_NONE, action_of_vm, picache_action};
use crate::boundary::{catch_panics, produce};
use crate::family::picache_family;
use crate::number::check_at_most;
use crate::op::*;
use crate::pointer::{array, array_mut, required};
use crate::program::convert_program;
use crate::status::*;

/// The most pinned registers that picache_family_run takes. No processor with a backend has more
/// integer registers.
const MAX_REGISTERS: usize = 32;

/// Stores the `kind`, 32 or more, of actions that run `ops`. It lasts as long as the family, and
/// is for no other. The same ops give the same kind again, and a family has room for 1,024. A new
/// one takes a little code memory for good, and waits for a barrier.
///
/// A handler has at most 32 distinct values, 8 comparisons and 4 stores, and sets at most 4
/// registers. The values that it holds at once must fit the scratch registers, and on x86-64 32 bytes
/// of stack. If it has exits, its code may have about 60 instructions, counting theirs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_handler(
    family: Option<&picache_family>,
    ops: *const picache_op,
    ops_len: usize,
    out: Option<&mut MaybeUninit<u32>>,
) -> picache_status {
    produce(out, || {
        let family = required("family", family)?;
        check_at_most("ops_len", ops_len, PICACHE_MAX_OPS)?;
        // SAFETY: the C caller's `ops` is null or has `ops_len` items.
        let ops = unsafe { array("ops", ops, ops_len) }?;
        let handler = family.0.handler(&convert_program(ops)?)?;
        Ok(handler.number())
    })
}

/// For a collector: stores the PICACHE_ROLE_* of each operand of a `kind` that is a tagged action's, or
/// is from picache_family_handler.
#[unsafe(no_mangle)]
pub extern "C" fn picache_family_handler_roles(
    family: Option<&picache_family>,
    kind: u32,
    first: Option<&mut MaybeUninit<u32>>,
    second: Option<&mut MaybeUninit<u32>>,
) -> picache_status {
    catch_panics(|| {
        let family = required("family", family)?;
        let Some(action) = action_of_vm(kind, |kind| family.0.find_handler(kind)) else {
            return Err(unknown("handler in this family", kind));
        };
        let first = required("first", first)?;
        let second = required("second", second)?;
        first.write(role_constant(action.role(Operand::First)));
        second.write(role_constant(action.role(Operand::Second)));
        Ok(())
    })
}

/// The PICACHE_ROLE_* for an operand's role.
fn role_constant(role: Role) -> u32 {
    match role {
        Role::Reference => PICACHE_ROLE_REFERENCE,
        Role::Code => PICACHE_ROLE_CODE,
        Role::Key => PICACHE_ROLE_KEY,
        _ => PICACHE_ROLE_PLAIN,
    }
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
    catch_panics(|| {
        let family = required("family", family)?;
        let out = required("out", NonNull::new(out))?;
        check_at_most("pinned_len", pinned_len, MAX_REGISTERS)?;
        // The action and the pinned values are copied before anything is written, so they may overlap
        // `arguments` or `out`.
        // SAFETY: the C caller's `action` is null or points to an action.
        let action = family.convert_action("action", unsafe { action.as_ref() })?;
        // SAFETY: the C caller's `pinned` is null or has `pinned_len` items.
        let values = unsafe { array("pinned", pinned, pinned_len) }?;
        // Most calls have no pinned values, and skip the work of filling the array.
        let registers;
        let pinned: &[(Register, u64)] = if values.is_empty() {
            &[]
        } else {
            registers = pair_with_registers(values);
            &registers[..pinned_len]
        };
        // SAFETY: the C caller's `arguments` is null or has `arguments_len` writable items, and nothing
        // else that it passed is borrowed any longer.
        let arguments = unsafe { array_mut("arguments", arguments, arguments_len) }?;
        // SAFETY: the C caller passes an action whose loads and stores are valid for these arguments.
        let ending = unsafe { family.0.run(action, arguments, pinned) }?;
        // SAFETY: the C caller's `out` is writable, since it is not null.
        unsafe { out.write(what_is_left(ending)) };
        Ok(())
    })
}

/// Pairs each value with the register whose number is the value's index. The result is an array, padded
/// with zeros, so that running an action allocates nothing.
#[inline]
fn pair_with_registers(values: &[u64]) -> [(Register, u64); MAX_REGISTERS] {
    std::array::from_fn(|number| {
        let value = values.get(number).copied().unwrap_or(0);
        (Register::new(number as u8), value)
    })
}

/// Describes how a handler ended, as the action that the interpreter has still to carry out.
fn what_is_left(ending: Ending) -> picache_action {
    match ending {
        Ending::Return(Some(value)) => Action::constant(value).into(),
        Ending::Jump(code, None) => Action::call(code).into(),
        Ending::Jump(code, Some(data)) => Action::call_with(code, data).into(),
        _ => picache_action { kind: PICACHE_ACTION_NONE, ..Default::default() },
    }
}
