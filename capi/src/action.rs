//! Converts actions between the C struct and the Rust type.

use picache::{Action, Handler, Operands, Role};

use crate::Address;
use crate::pointer::{code_at, required};
use crate::status::*;

/// Returns with no value. Only picache_family_run gives it, and nothing takes it.
pub const PICACHE_ACTION_NONE: u32 = 0;
/// Jumps to `code` with the call's arguments.
pub const PICACHE_ACTION_CALL: u32 = 1;
/// Jumps to `code` with `word` in the convention's data register.
pub const PICACHE_ACTION_CALL_WITH: u32 = 2;
/// Returns `word` from the stub, in the integer result register.
pub const PICACHE_ACTION_CONSTANT: u32 = 3;
/// Returns the 64 bits at `offset` from the family's field base.
pub const PICACHE_ACTION_FIELD64: u32 = 4;
/// Returns the 32 bits at `offset` from the family's field base, zero-extended.
pub const PICACHE_ACTION_FIELD32: u32 = 5;

/// What a site does for one key. Its layout is final. Fields that a PICACHE_ACTION_* does not use
/// are ignored in an argument, and zero in a result. A tagged action or a VM's handler keeps all three,
/// used or not.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct picache_action {
    /// One of PICACHE_ACTION_*, such as PICACHE_ACTION_TAGGED(tag), or a number from
    /// picache_family_handler for the same family.
    pub kind: u32,
    pub offset: i32,
    /// For a tagged action or a VM's handler, the first operand, which may be zero. It is as wide as a
    /// pointer, so has only 32 bits on wasm32.
    pub code: Address,
    /// For a tagged action or a VM's handler, the second operand.
    pub word: u64,
}

/// Converts a caller's action, and refuses one that is null, has null code or is of an unknown kind.
///
/// `name` is the action's parameter, for the message. `find_handler` looks up a kind that the VM has
/// defined, in the family that the action is for.
#[inline]
pub(crate) fn convert_action(
    name: &str,
    given: Option<&picache_action>,
    find_handler: impl FnOnce(u32) -> Option<Handler>,
) -> Result<Action> {
    let &picache_action { kind, offset, code, word } = required(name, given)?;
    match kind {
        PICACHE_ACTION_CALL => Ok(Action::call(code_at("code", code)?)),
        PICACHE_ACTION_CALL_WITH => Ok(Action::call_with(code_at("code", code)?, word)),
        PICACHE_ACTION_CONSTANT => Ok(Action::constant(word)),
        PICACHE_ACTION_FIELD64 => Ok(Action::field64(offset)),
        PICACHE_ACTION_FIELD32 => Ok(Action::field32(offset)),
        _ => match action_of_vm(kind, find_handler) {
            Some(action) => Ok(action.first(code as u64).second(word).offset(offset)),
            None => Err(unknown("kind of action in this family", kind)),
        },
    }
}

/// The action with operands of zero, if `kind` is that of a tagged action or of a handler that
/// `find_handler` finds.
#[inline]
pub(crate) fn action_of_vm(
    kind: u32,
    find_handler: impl FnOnce(u32) -> Option<Handler>,
) -> Option<Action> {
    tagged_action(kind).or_else(|| find_handler(kind).map(Action::handler))
}

/// The action with operands of zero, if `kind` is from PICACHE_ACTION_TAGGED_WITH_ROLES. This undoes
/// that macro, which is in `macros.h`.
#[inline]
fn tagged_action(kind: u32) -> Option<Action> {
    const FIRST_TAGGED: u32 = 0x800;
    const ROLE_BITS: u32 = 0xf000;
    /// The role for each PICACHE_ROLE_*, in the order of their numbers.
    const ROLES: [Role; 4] = [Role::Plain, Role::Reference, Role::Code, Role::Key];

    let tag = u8::try_from((kind & !ROLE_BITS).checked_sub(FIRST_TAGGED)?).ok()?;
    let first = ROLES[(kind >> 12 & 3) as usize];
    let second = ROLES[(kind >> 14 & 3) as usize];
    Some(Action::tagged_with_roles(tag, first, second))
}

impl From<Action> for picache_action {
    #[inline]
    fn from(action: Action) -> picache_action {
        let (kind, Operands { first, second, offset }) = action.to_c_parts();
        // The cast loses nothing, even with 32-bit pointers: the operand came from a C caller's `code`.
        picache_action { kind, offset, code: first as Address, word: second }
    }
}
